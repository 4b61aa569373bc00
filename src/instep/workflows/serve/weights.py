"""--accept-weights: vLLM's routes for replacing the served weights, which `--rollout-url` calls.

A request only names a folder. Tensors are read from its safetensors files, so nothing is ever unpickled.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from safetensors import SafetensorError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.schema.records import quoted
from instep.devices.contract import DTYPES
from instep.errors import InputError
from instep.lm.building import ModelSpec, build_model
from instep.lm.hf.deferred import source_of
from instep.lm.hf.loading import load_skeleton, read_headers
from instep.lm.hf.stored_tensors import tensors_in
from instep.lm.hf.tensor_names import conversions
from instep.model_source import adapter_on
from instep.text import describe_error, printable
from instep.workflows.serve.errors import ApiError, worded
from instep.workflows.serve.guard import json_response
from instep.workflows.serve.parameters import Body, Strict
from instep.workflows.serve.served_model import ServedModel
from instep.workflows.serve.worker import DEFAULT_VERSION, Worker


class _Path(Strict):
    weights_path: str


class _Reload(Body):
    plural = "Calls of a worker"
    method: Literal["reload_weights"]
    kwargs: _Path


class _Version(Body):
    plural = "Versions of weights"
    new_version: str


class _Unload(Body):
    plural = "Adapters"
    lora_name: str = Field(min_length=1)


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


def weight_routes(model: ServedModel, worker: Worker) -> list[Route]:
    weights = _Weights(model, worker)

    def endpoint(reads: type[Body], act: Callable[[Any], Any]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            try:
                body = reads.read(await request.body())
                return json_response(await asyncio.wrap_future(worker.call(partial(act, body))))
            except Exception as error:
                raise worded(error) from error

        return answer

    async def reset_prefix_cache(_: Request) -> Response:
        return json_response({"success": True})  # no KV cache outlasts a change of weights

    endpoints = {
        "/collective_rpc": endpoint(_Reload, weights.reload),
        "/reset_prefix_cache": reset_prefix_cache,
        "/update_weight_version": endpoint(_Version, weights.label),
        "/v1/load_lora_adapter": endpoint(_Load, weights.load_adapter),
        "/v1/unload_lora_adapter": endpoint(_Unload, weights.unload_adapter),
    }
    return [Route(path, each, methods=["POST"]) for path, each in endpoints.items()]


class _Weights:
    """The server holds one set of weights. So an adapter is merged, into the model that it started with.

    Its methods run on the worker's thread. All tensors are read before any is replaced, so a refusal changes nothing.
    """

    def __init__(self, model: ServedModel, worker: Worker) -> None:
        self._model, self._worker, self._spec = model, worker, model.chat.spec

    def reload(self, request: _Reload) -> dict[str, Any]:
        folder = self._accepted(request.kwargs.weights_path)
        try:
            stored = tensors_in(map(str, sorted(folder.glob("*.safetensors"))))
            made, unloaded = conversions(self._skeleton, stored)
            if unloaded and (extra := set(unloaded).difference(read_headers(self._spec.source.whole))):
                raise ApiError(f"The files in {folder} are of another model: the served one has no {min(extra)}.")
            tensors = {name: each.apply(name, lambda key: stored[key].read()) for name, each in made.items()}
        except (OSError, SafetensorError, RuntimeError) as error:
            raise ApiError(f"Can't read the weights in {folder}: {describe_error(error)}") from None
        self._replace(tensors, f"The safetensors files in {folder}", adapter=None)
        return {"results": [None]}

    def label(self, request: _Version) -> dict[str, Any]:
        self._worker.weight_version = request.new_version
        return {"success": True, "new_version": request.new_version}

    def load_adapter(self, request: _Load) -> str:
        name, model = request.lora_name, self._model
        if name == model.name or (name == model.adapter and not request.load_inplace):
            raise ApiError(f"There already is a model {quoted(name, 200)}. Only an adapter can be loaded in place.")
        folder = self._accepted(request.lora_path)
        self._replace(self._built(ModelSpec(adapter_on(self._spec.source.whole, folder))), str(folder), adapter=name)
        return f"Loaded the adapter {name}."

    def unload_adapter(self, request: _Unload) -> str:
        if request.lora_name != self._model.adapter:
            raise ApiError(f"No adapter {quoted(request.lora_name, 200)} is loaded.", HTTPStatus.NOT_FOUND)
        self._replace(self._built(self._spec), self._spec.source.name, adapter=None)
        return f"Removed the adapter {request.lora_name}."

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        return load_skeleton(self._spec.source.whole)

    def _accepted(self, path: str) -> Path:
        root = self._model.weights_root
        assert root is not None
        if printable(path) != path or not (folder := Path(os.path.realpath(path))).is_relative_to(root):
            problem = f"{quoted(path, 200)} is outside this server's --accept-weights {root}."
            raise ApiError(problem, HTTPStatus.FORBIDDEN)
        if not os.path.isdir(folder):
            raise ApiError(f"This server sees no folder {quoted(path, 200)}.")
        return folder

    def _built(self, spec: ModelSpec) -> dict[str, Tensor]:
        model = build_model(spec, "auto", merged=DTYPES[self._worker.policy.engine.precision], deferred=True)
        return {name: source_of(each).read() for name, each in model.named_parameters()} | dict(model.named_buffers())

    def _replace(self, tensors: Mapping[str, Tensor], origin: str, *, adapter: str | None) -> None:
        engine = self._worker.policy.engine
        state = engine.own_state()
        for kind in ("weights", "buffers"):
            for name, own in state[kind].items():
                if name not in tensors or tensors[name].shape != own.shape:
                    raise InputError(f"{origin} must hold {name} in the served model's shape, {list(own.shape)}.")
            state[kind] = {name: tensors[name] for name in state[kind]}
        engine.load_state_dict(state)
        if vision := self._worker.policy.forward.vision:
            vision.tower.forget()
        self._model.adapter, self._worker.weight_version = adapter, DEFAULT_VERSION

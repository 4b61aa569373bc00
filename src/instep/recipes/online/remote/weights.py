"""The policy's weights as safetensors files for the server: all of them, an adapter, or the model with that merged."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from instep.devices.contract import DTYPES
from instep.distributed.rank_zero import on_every_rank, on_rank_zero
from instep.distributed.world import World
from instep.engine.parallel.placement import compute_dtype
from instep.engine.parallel.shards import Shard, unshard
from instep.lm.building import ModelSpec, build_model
from instep.lm.hf.saving import layer_of, save_model, write_errors
from instep.lm.hf.tensor_names import as_stored
from instep.lm.model import LanguageModel
from instep.notices import notice
from instep.recipes.export.trained_model import plain_parameters
from instep.recipes.export.vllm import vllm_obstacle

_FILE_BYTES = 10**9


class WeightWriter:
    """Every rank makes one, and calls `write`."""

    def __init__(self, policy: LanguageModel, spec: ModelSpec, *, merged: bool) -> None:
        self._policy, self._spec, self._world = policy, spec, policy.engine.world
        self._dtype = DTYPES[policy.engine.precision]
        self.writes_adapter = bool(spec.lora) and not merged
        """It becomes False at the first `write` if vLLM can't take the adapter."""

    def write(self, folder: Path) -> None:
        if not self._spec.lora:
            self._write_whole(folder)
            return
        state = self._policy.engine.own_state(frozen=False)
        trained = {name: t.cpu() for name, t in (unshard(state["weights"], self._world) | state["buffers"]).items()}
        if self.writes_adapter and (obstacle := on_rank_zero(self._world, partial(self._adapter, folder, trained))):
            notice(f"{obstacle} The server gets the whole merged model instead, which is slower.")
            self.writes_adapter = False
        if not self.writes_adapter:
            model = _holding(build_model(self._spec, "auto", deferred=True), trained)
            parameters = plain_parameters(model, self._spec, {}, self._world)
            save_model(folder, model, parameters, self._spec.source.whole, self._dtype, self._world)

    def _write_whole(self, folder: Path) -> None:
        """In rounds, in each of which a rank gathers and writes one file. So it never holds more than that."""
        world, state = self._world, self._policy.engine.own_state()
        files = list(_in_files(state["weights"], self._dtype))
        for start in range(0, len(files), world.size):
            own: dict[str, Tensor] = dict(state["buffers"]) if start == world.rank == 0 else {}
            for writer, names in enumerate(files[start : start + world.size]):
                for name in names:
                    if (whole := _gather(state["weights"][name], self._dtype, writer, world)) is not None:
                        own[name] = whole
            on_every_rank(world, partial(self._save, folder / f"model-{start + world.rank:05d}.safetensors", own))

    @write_errors()
    def _save(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            stored = as_stored(self._policy.model, {name: tensor.cpu() for name, tensor in tensors.items()})
            save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path, {"format": "pt"})

    @cached_property
    def _adapted_model(self) -> PreTrainedModel:
        """The model as peft saves from it. Its blocks' own weights are never read."""
        return build_model(replace(self._spec, quantize=None), "auto", deferred=True)

    @write_errors()
    def _adapter(self, folder: Path, trained: Mapping[str, Tensor]) -> str | None:
        """Write it, or else say why vLLM can't take it."""
        from instep.lm.lora.inject import ADAPTER_NAME
        from instep.lm.lora.saving import write_adapter

        write_adapter(folder, _holding(self._adapted_model, trained), self._spec.source)
        obstacle = vllm_obstacle(folder)
        if self._adapted_model.peft_config[ADAPTER_NAME].target_parameters:
            obstacle = "This adapter is on stacked experts, which vLLM takes only for some families."
        if obstacle:
            del self._adapted_model
            for path in folder.iterdir():
                path.unlink()
        return obstacle


def _holding(model: PreTrainedModel, trained: Mapping[str, Tensor]) -> PreTrainedModel:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, values in trained.items():
        tensors[name].data = values.clone()
    return model


def _in_files(weights: Mapping[str, Tensor | Shard], dtype: torch.dtype) -> Iterator[list[str]]:
    """The names for each file. A layer is never split, since several of its weights may be stored as one."""
    names: list[str] = []
    for _, layer in groupby(weights, layer_of):
        if sum(math.prod(weights[name].shape) for name in names) * dtype.itemsize >= _FILE_BYTES:
            yield names
            names = []
        names += layer
    yield names


def _gather(weight: Tensor | Shard, dtype: torch.dtype, writer: int, world: World) -> Tensor | None:
    """The whole weight as the model computes with it, on the host of that one rank. The others get None."""

    def on_host(tensor: Tensor) -> Tensor:
        return tensor.to(compute_dtype(tensor, dtype)).cpu()

    if not isinstance(weight, Shard):
        return on_host(weight) if world.rank == writer else None
    parts = weight.parts or world.size
    holders = range(writer - writer % parts, writer - writer % parts + parts)
    if world.rank != writer:
        if world.rank in holders and len(weight.local):
            world.send(on_host(weight.local).contiguous(), writer)
        return None
    own = on_host(weight.local)
    whole = own.new_empty(weight.shape)
    for rank, rows in zip(holders, whole.split(math.ceil(len(whole) / parts)), strict=False):
        rows.copy_(own) if rank == writer else world.recv(rows, rank)
    return whole

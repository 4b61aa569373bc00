"""The routes of vLLM that rollouts use, as they are in the source of release 0.36.0."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from instep.data.schema.records import quoted
from instep.endpoint import KEY_VARIABLE, Endpoint
from instep.errors import InputError, StoppedError
from instep.lm.sampling import Sampling
from instep.text import describe_error, printable

_SECONDS, _SECONDS_FOR_HEALTH = 3600, 60
_CACHE_RESETS = 20
_GATEWAY_ERRORS = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_FOR_WEIGHTS = "Start vLLM with VLLM_SERVER_DEV_MODE=1, or instep serve with --accept-weights."
_FOR_ADAPTERS = (
    "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or instep serve with --accept-weights. Or "
    "pass --rollout-merged."
)
_SAME_MODEL = "It must serve the model that the run began with, and see --rollout-folder under the same path."


class ServerLostError(StoppedError):
    """The server does not answer, or no longer has the weights that it was given. It may come back."""


class ServerBusyError(ServerLostError):
    """The server has no room for the request now."""


@dataclass(frozen=True)
class ServedPolicy:
    """The policy as the server knows it."""

    name: str
    """The server's model, or an adapter on it."""
    version: str | None = None
    """The label of whole weights, which every reply must carry. An adapter has a name of its own instead."""


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    log_probs: list[float]


class RolloutClient:
    """Each call blocks, and any thread may make it. What the server refuses is an `InputError`."""

    def __init__(self, url: str, vocabulary: int) -> None:
        self._endpoint = Endpoint(url, "--rollout-url", os.environ.get(KEY_VARIABLE, "").strip() or None)
        self._vocabulary = vocabulary
        self.subject = f"The rollout server at {url}"
        """How a message begins."""

    def hang_up(self) -> None:
        self._endpoint.hang_up()

    def require_health(self) -> None:
        status, _ = self._exchange("/health", None, _SECONDS_FOR_HEALTH)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ServerLostError(f"{self.subject} answers /health with status {status}.")

    def base_model(self) -> tuple[str, float]:
        """Its name, and the most tokens that it takes in a prompt and a reply."""
        with self._reading("/v1/models", None, "Check --rollout-url.") as listing:
            model = next(each for each in listing["data"] if not each.get("parent"))
            return str(model["id"]), float(model.get("max_model_len") or math.inf)

    def load_weights(self, folder: Path, version: str) -> ServedPolicy:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._send("/collective_rpc", call, _FOR_WEIGHTS, _SAME_MODEL)
        self._reset_prefix_cache()
        self._send("/update_weight_version", {"new_version": version}, "Rollouts need vLLM 0.36 or later.")
        return ServedPolicy(self.base_model()[0], version)

    def load_adapter(self, folder: Path, name: str) -> ServedPolicy:
        """The folder must be a new one each time, since vLLM's prefix cache tells adapters apart by their paths."""
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        self._send("/v1/load_lora_adapter", request, _FOR_ADAPTERS, _SAME_MODEL)
        return ServedPolicy(name)

    def unload_adapter(self, name: str) -> None:
        with suppress(ServerLostError):  # a server that is gone holds no adapter
            self._exchange("/v1/unload_lora_adapter", {"lora_name": name}, _SECONDS_FOR_HEALTH)

    def complete(self, policy: ServedPolicy, prompt: Sequence[int], settings: Sampling, seed: int) -> Tokens:
        """One reply. Every sampling setting is sent, or vLLM would take it from the model's generation config."""
        request = {
            "model": policy.name,
            "prompt": list(prompt),
            "max_tokens": settings.max_new_tokens,
            "seed": seed,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "min_p": 0,
            "repetition_penalty": settings.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "ignore_eos": True,
            "stop_token_ids": list(settings.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        with self._reading("/v1/completions", request) as response:
            [choice] = response["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise ServerLostError(f"{self.subject} cut a reply short ({quoted(choice['finish_reason'])}).")
            if "weight_versions" not in choice:
                raise InputError(
                    f"{self.subject} does not say which weights wrote a reply. Rollouts need vLLM 0.36 or later: an "
                    "older one may go on with the KV cache of an adapter that has been replaced."
                )
            if policy.version and {span["version"] for span in choice["weight_versions"]} != {policy.version}:
                raise ServerLostError(f"{self.subject} has restarted, or something else has replaced its weights.")
            ids = [range(self._vocabulary).index(token) for token in choice["token_ids"]]
            log_probs = _numbers(choice["logprobs"]["token_logprobs"], len(ids))
            return Tokens(list(map(int, ids)), log_probs)

    def score(self, policy: ServedPolicy, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability at temperature 1 of each token but a sequence's first."""
        request = {"model": policy.name, "prompt": sequences, "max_tokens": 0, "echo": True, "logprobs": 0}
        with self._reading("/v1/completions", request) as response:
            pairs = zip(sorted(response["choices"], key=lambda choice: choice["index"]), sequences, strict=True)
            return [_numbers(choice["logprobs"]["token_logprobs"][1:], len(ids) - 1) for choice, ids in pairs]

    def _reset_prefix_cache(self) -> None:
        """vLLM keeps the KV cache of the old weights until told, and declines while any request holds a part of it."""
        for _ in range(_CACHE_RESETS):
            with self._reading("/reset_prefix_cache", {}, _FOR_WEIGHTS) as response:
                if response["success"]:
                    return
            time.sleep(0.5)
        raise InputError(f"{self.subject} can't reset its prefix cache, as other requests are running. End those.")

    @contextmanager
    def _reading(self, path: str, body: Any, if_missing: str | None = None) -> Iterator[Any]:
        """The response's JSON. A look-up that fails inside means that the server is not what it should be."""
        text = self._send(path, body, if_missing)
        try:
            yield json.loads(text)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration, RecursionError, OverflowError):
            raise InputError(
                f"{self.subject} does not answer {path} as vLLM 0.36 does for this model: {_shown(text)}"
            ) from None

    def _send(self, path: str, body: Any, if_missing: str | None, if_refused: str = "") -> str:
        """`if_missing` is the advice for status 404. Without any, it is the model that has gone and not the route."""
        status, text = self._exchange(path, body, _SECONDS)
        if status == HTTPStatus.OK:
            return text
        problem = f"{self.subject} answered {path} with status {status}: {_shown(text)}."
        if status == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"{self.subject} wants an API key, or another one. Put it in {KEY_VARIABLE}.")
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            raise ServerBusyError(problem)
        is_missing, has_failed = status == HTTPStatus.NOT_FOUND, status >= HTTPStatus.INTERNAL_SERVER_ERROR
        if status in _GATEWAY_ERRORS or (if_missing is None and (is_missing or has_failed)):
            raise ServerLostError(problem)
        if has_failed:  # which is how vLLM refuses weights, but also how it dies
            self.require_health()
        # vLLM also answers 404 for an adapter's folder that it can't see.
        advice = if_missing if is_missing and "adapter" not in text.replace(path, "") else if_refused
        raise InputError(f"{problem} {advice}".strip())

    def _exchange(self, path: str, body: Any, seconds: float) -> tuple[int, str]:
        try:
            return self._endpoint.send(path, body, seconds=seconds)
        except (OSError, HTTPException) as error:
            raise ServerLostError(f"{self.subject} does not answer ({describe_error(error)}).") from None


def _numbers(values: Sequence[Any], count: int) -> list[float]:
    numbers = list(map(float, values))
    if not 0 < len(numbers) == count or not all(map(math.isfinite, numbers)):
        raise ValueError(values)
    return numbers


def _shown(text: str) -> str:
    """A response for a message: its error's own words, if it has OpenAI's form."""
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        text = json.loads(text)["error"]["message"]
    return printable(quoted(text, 300))

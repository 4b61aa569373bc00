"""A client for any OpenAI-compatible server, which gets as much evidence as that server gives.

Only the standard routes are needed. Token ids come from vLLM's `return_token_ids`, or from llama.cpp's own routes.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from http.client import HTTPException
from typing import Any

from instep.data.schema.records import listed, quoted
from instep.endpoint import KEY_VARIABLE, Endpoint
from instep.errors import InputError

ALTERNATIVES = 5
_SECONDS = 600
_WRONG_SHAPE = (LookupError, TypeError, ValueError, AttributeError)

Json = dict[str, Any]


class RefusalError(Exception):
    """The server answered with an error, or with something that is no completion."""


@dataclass(frozen=True)
class Answer:
    """A server's greedy reply. What the server does not tell is None or empty."""

    ended: bool
    """By itself, and not at the length limit."""
    message: Json | None = None
    prompt_length: int | None = None
    prompt_ids: list[int] | None = None
    length: int | None = None
    ids: list[int] | None = None
    texts: list[str] = field(default_factory=list)
    log_probs: list[list[float]] = field(default_factory=list)
    """For each token its own, and then those of the likeliest tokens in its place, the highest first."""


class Client:
    def __init__(self, url: str, name: str | None, key: str | None) -> None:
        self._url, self._endpoint = url, Endpoint(url, "--url", key)
        self.name = self._served_name(name)

    def chat(self, request: Json, max_tokens: int) -> Answer:
        """A strict server refuses what it does not know, so it is then asked for less."""
        request = request | {"model": self.name, "temperature": 0, "max_tokens": max_tokens}
        scored = request | {"logprobs": True, "top_logprobs": ALTERNATIVES}
        answer = self._first_answer("/v1/chat/completions", scored | {"return_token_ids": True}, scored, request)
        return answer if answer.prompt_ids else replace(answer, prompt_ids=self._llama_cpp_prompt(request, answer))

    def complete(self, prompt_ids: list[int], max_tokens: int) -> Answer:
        """The reply to these very tokens, which no template or tokenizer of the server's touches."""
        request = {"model": self.name, "prompt": prompt_ids, "temperature": 0, "max_tokens": max_tokens}
        request["logprobs"] = ALTERNATIVES
        return self._first_answer("/v1/completions", request | {"return_token_ids": True}, request)

    def _served_name(self, name: str | None) -> str:
        try:
            names = [str(model["id"]) for model in self._send("/v1/models")["data"]]
        except (RefusalError, LookupError, TypeError):
            names = []
        if name is None and len(names) == 1:
            return names[0]
        if name is None:
            found = f"the models {listed(names)}" if names else "no models"
            raise InputError(f"{self._url} lists {found}. Check the URL, or say which to verify with --name.")
        if names and name not in names and f"{name}:latest" not in names:  # Ollama's default tag
            raise InputError(f"--name is {quoted(name, 200)}, but {self._url} serves {listed(names)}.")
        return name

    def _llama_cpp_prompt(self, request: Json, answer: Answer) -> list[int] | None:
        with suppress(RefusalError, *_WRONG_SHAPE):
            text = self._send("/apply-template", request)["prompt"]
            ids = _integers(self._send("/tokenize", {"content": text, "add_special": True})["tokens"])
            return ids if ids and len(ids) == answer.prompt_length else None
        return None

    def _first_answer(self, path: str, request: Json, *plainer: Json) -> Answer:
        try:
            return _read_answer(self._send(path, request))
        except RefusalError:
            if not plainer:
                raise
        return self._first_answer(path, *plainer)

    def _send(self, path: str, body: Json | None = None) -> Any:
        try:
            status, text = self._endpoint.send(path, body, seconds=_SECONDS)
        except (OSError, HTTPException) as error:
            raise InputError(f"No answer from {self._url} ({error}). Start the server, or correct --url.") from None
        if status == HTTPStatus.UNAUTHORIZED and path.startswith("/v1/"):
            raise InputError(f"{self._url} wants an API key, or another one. Put it in {KEY_VARIABLE}.")
        if status == HTTPStatus.OK:
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        raise RefusalError(f"status {status}, {quoted(text, 300)}")


def _read_answer(response: Any) -> Answer:
    try:
        choice, usage = response["choices"][0], response.get("usage") or {}
        entries = _entries(choice.get("logprobs") or {})
        message = choice.get("message")
        return Answer(
            ended=choice["finish_reason"] != "length",
            message=None if message is None else dict(message),
            prompt_length=int(usage.get("prompt_tokens") or 0) or None,
            prompt_ids=_integers(response.get("prompt_token_ids")),
            length=usage.get("completion_tokens"),
            ids=_integers(choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]),
            texts=[str(entry["token"]) for entry in entries],
            log_probs=list(map(_log_probs, entries)),
        )
    except _WRONG_SHAPE:
        raise RefusalError(f"a response that is no completion, {quoted(response, 300)}") from None


def _entries(log_probs: Json) -> list[Json]:
    """The tokens' log-probabilities in the chat route's form, from that or the completions route's."""
    if "tokens" not in log_probs:
        return log_probs.get("content") or []
    columns = zip(log_probs["tokens"], log_probs["token_logprobs"], log_probs["top_logprobs"], strict=True)
    return [
        {"token": token, "logprob": own, "top_logprobs": [{"logprob": value} for value in (top or {}).values()]}
        for token, own, top in columns
    ]


def _log_probs(entry: Json) -> list[float]:
    # llama.cpp writes null for a probability of 0.
    likeliest = [float(each["logprob"]) for each in entry.get("top_logprobs") or () if each["logprob"] is not None]
    return [float(entry["logprob"]), *sorted(likeliest, reverse=True)[:ALTERNATIVES]]


def _integers(values: Any) -> list[int] | None:
    return list(map(int, values)) if values else None

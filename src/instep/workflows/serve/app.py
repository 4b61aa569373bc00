"""The ASGI application: its routes, and a request's way from its body to its response."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from instep.errors import InstepError
from instep.lm import sampling
from instep.lm.sampling.scores import ScoredToken, score_sequence
from instep.lm.sampling.state import initial_states
from instep.lm.sampling.text import Detokenizer
from instep.workflows.serve.errors import ApiError, worded
from instep.workflows.serve.guard import error_response, json_response
from instep.workflows.serve.parameters import Parameters
from instep.workflows.serve.routes import ChatExchange, CompletionExchange, Exchange, Json
from instep.workflows.serve.served_model import ServedModel
from instep.workflows.serve.weights import weight_routes
from instep.workflows.serve.worker import Choice, Piece, Worker


def make_app(model: ServedModel, worker: Worker) -> Starlette:
    """A route that needs the model to itself, such as one that replaces its weights, goes through `Worker.call`."""
    service = _Service(model, worker)
    entry = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "instep"}
    entry["max_model_len"] = model.max_length

    def listing() -> list[Json]:
        return [entry, entry | {"id": model.adapter, "parent": model.name}] if model.adapter else [entry]

    async def health(_: Request) -> Response:
        return json_response({"status": "ok", "replies": service.replies})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": listing()})

    async def one_model(request: Request) -> Response:
        model.require_name(request.path_params["name"])
        return json_response(listing()[-1])

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/v1/chat/completions", _Endpoint(service, ChatExchange), methods=["POST"]),
        Route("/v1/completions", _Endpoint(service, CompletionExchange), methods=["POST"]),
        *(weight_routes(model, worker) if model.weights_root else ()),
    ]
    errors = (ApiError, HTTPException, InstepError)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _on_error))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    return error_response(worded(error))


class _Service:
    """What all requests share. Only the event loop's thread uses it."""

    def __init__(self, model: ServedModel, worker: Worker) -> None:
        self.model, self.worker = model, worker
        self.replies = 0
        """Those of all open requests."""
        self._text_thread = ThreadPoolExecutor(1, "instep-text")

    @contextmanager
    def holding(self, replies: int) -> Iterator[None]:
        most = self.worker.batch_size
        if replies > most:
            raise ApiError(f"The request is for {replies:,} replies, and this server's --max-replies is {most:,}.")
        if self.replies + replies > most:
            problem = f"The server is writing {self.replies:,} replies and has room for {most:,}. Try again shortly."
            raise ApiError(problem, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
        self.replies += replies
        try:
            yield
        finally:
            self.replies -= replies

    async def on_text_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Templates and tokenizers would hold up the event loop, and their caches allow one thread at a time."""
        return await asyncio.get_running_loop().run_in_executor(self._text_thread, function, *arguments)


class _Endpoint:
    """A route that samples. It is an ASGI application itself, so that its `with` blocks span a streamed response."""

    def __init__(self, service: _Service, exchange: type[Exchange]) -> None:
        self._service, self._exchange = service, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            parameters = self._exchange.reads.read(await Request(scope, receive).body())
            service.model.require_name(parameters.model)
            with service.holding(parameters.replies):
                exchange = await service.on_text_thread(self._exchange, parameters, service.model)
                generation = _Generation(service, parameters, exchange)
                try:
                    await (await generation.response())(scope, receive, send)
                finally:
                    generation.abandon()
        except Exception as error:
            raise worded(error) from error


class _Generation:
    """The replies of one request."""

    def __init__(self, service: _Service, parameters: Parameters, exchange: Exchange) -> None:
        self._service, self._parameters, self._exchange = service, parameters, exchange
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        self._prompt_scores: list[list[ScoredToken]] = []
        self._sampled_tokens = 0
        self._heading = {
            "id": f"{exchange.id_prefix}-{secrets.token_hex(12)}",
            "object": exchange.kind,
            "created": int(time.time()),
            "model": service.model.served_name,
        }
        self._choices = self._make_choices()

    def _make_choices(self) -> list[Choice]:
        parameters, exchange, model = self._parameters, self._exchange, self._service.model
        rooms = [model.room_after(prompt, exchange.max_tokens) for prompt in exchange.prompts]
        if exchange.max_tokens == 0:
            return []
        settings = sampling.Sampling(
            temperature=parameters.temperature if parameters.temperature >= 1e-5 else 0,  # or logits would overflow
            top_p=parameters.top_p,
            repetition_penalty=parameters.repetition_penalty,
            top_k=max(0, parameters.top_k),
            max_new_tokens=max(rooms),
            stop_ids=(*(() if parameters.ignore_eos else model.tokenizer.stop_ids), *parameters.stop_token_ids),
            detokenizer=partial(Detokenizer, exchange.decode, parameters.stop_strings),
        )
        seed = secrets.randbits(63) if parameters.seed is None else parameters.seed
        asked = zip(exchange.prompts, rooms, strict=True)
        states = initial_states([sampling.Request(ids, parameters.n, (seed,), room) for ids, room in asked], settings)
        temperature = (model.weights_root and settings.temperature) or 1.0
        return [
            Choice(at, state, exchange.top, parameters.stream, self._deliver, temperature)
            for at, state in enumerate(states)
        ]

    async def response(self) -> Response:
        worker, exchange = self._service.worker, self._exchange
        if exchange.echo and exchange.top is not None:
            scores = (partial(score_sequence, worker.policy, ids, 1, exchange.top) for ids in exchange.prompts)
            self._prompt_scores = await asyncio.gather(*(asyncio.wrap_future(worker.call(each)) for each in scores))
        worker.add(self._choices)
        for index in range(len(self._choices), self._parameters.replies):  # no tokens were asked for
            self._deliver(Piece(index, finish_reason="length"))
        if self._parameters.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
        choices = sorted([choice async for choice in self._written()], key=lambda choice: choice["index"])
        return json_response(self._heading | {"choices": choices, "usage": self._usage()} | exchange.extras())

    def abandon(self) -> None:
        for choice in self._choices:
            choice.abandoned = True

    def _deliver(self, piece: Piece | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)

    async def _written(self) -> AsyncIterator[Json]:
        unfinished = self._parameters.replies
        while unfinished:
            if isinstance(piece := await self._pieces.get(), Exception):
                raise piece
            self._service.model.require_name(self._parameters.model)  # another adapter may have written a part of it
            unfinished -= piece.finish_reason is not None
            self._sampled_tokens += len(piece.ids)
            yield await self._service.on_text_thread(self._exchange.choice, piece, self._prompt_scores)

    async def _events(self) -> AsyncIterator[str]:
        extras = self._exchange.extras()
        try:
            async for choice in self._written():
                yield _event(self._heading | {"choices": [choice]} | extras)
                extras = {}
        except Exception as error:  # the status has been sent already
            yield _event(worded(error).body())
            return
        if self._parameters.stream_options.include_usage:
            yield _event(self._heading | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        prompt, sampled = sum(map(len, self._exchange.prompts)), self._sampled_tokens
        return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"

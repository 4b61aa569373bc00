"""One rank's requests to the rollout server while they are under way, and the `Batch` that is made of them."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from instep.lm.sampling.state import ReplyState
from instep.recipes.online.remote.client import RolloutClient, ServedPolicy, ServerBusyError, Tokens
from instep.seeds import derive_seed

Result = TypeVar("Result")

_POLL_SECONDS = 0.005
_SILENT_SECONDS = 10
"""After so long without a response, /health tells a long reply from a server that hangs."""
_BUSY_SECONDS = 0.1
_TOKENS_PER_REQUEST = 1024
"""Closing a batch loses the tokens of its open requests, so a long reply is asked for in pieces."""


class Requests:
    """Calls of the client, each on a thread, so that the caller can still hear a stop signal. Leaving ends them all."""

    def __init__(self, client: RolloutClient, concurrency: int, patience: float, on_wait: Callable[[], None]) -> None:
        """`patience` is the seconds for which a busy server may finish nothing. `on_wait` may raise."""
        self.client, self._patience, self._on_wait = client, patience, on_wait
        self._threads = ThreadPoolExecutor(concurrency, "instep-rollout")
        self._open: set[Future[Any]] = set()
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()
        self._closing = threading.Event()
        self._heard_at = self._finished_at = time.monotonic()

    def start(self, call: Callable[[], Result]) -> Future[Result]:
        if not self._open:
            self._heard_at = self._finished_at = time.monotonic()
        self._open.add(future := self._threads.submit(self._once_there_is_room, call))
        future.add_done_callback(self._finished.put)
        return future

    def poll(self) -> list[Future[Any]]:
        """Those that have finished since the last time, after a short wait if there is none."""
        self._on_wait()
        finished = []
        with suppress(Empty):
            finished.append(self._finished.get(timeout=_POLL_SECONDS))
            while True:
                finished.append(self._finished.get_nowait())
        self._open.difference_update(finished)
        if finished:
            self._heard_at = self._finished_at = time.monotonic()
        elif self._open and time.monotonic() - self._heard_at > _SILENT_SECONDS:
            self.client.require_health()
            self._heard_at = time.monotonic()
        return finished

    def result(self, call: Callable[[], Result]) -> Result:
        future = self.start(call)
        while future not in self.poll():
            pass
        return future.result()

    def _once_there_is_room(self, call: Callable[[], Result]) -> Result:
        while True:
            try:
                return call()
            except ServerBusyError:
                if self._closing.wait(_BUSY_SECONDS) or time.monotonic() - self._finished_at > self._patience:
                    raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in self._open):  # again and again, since one may be connecting
            self.client.hang_up()
            time.sleep(_POLL_SECONDS)


class RemoteBatch:
    """A `Batch` in which each reply is a request of its own, with its own seed.

    It keeps no KV cache for a next turn, nor shares a group's prompt: the server's prefix cache does both.
    """

    def __init__(self, requests: Requests, policy: ServedPolicy) -> None:
        self._requests, self._policy = requests, policy
        self._states: dict[Future[Tokens], ReplyState] = {}

    def __len__(self) -> int:
        return len(self._states)

    def add(self, states: Sequence[ReplyState]) -> None:
        for state in states:
            wanted = min(_TOKENS_PER_REQUEST, state.max_new_tokens - len(state.ids))
            settings = replace(state.settings, max_new_tokens=wanted)
            seed = derive_seed(state.seed, len(state.ids)) if state.ids else state.seed
            call = partial(self._requests.client.complete, self._policy, state.tokens(), settings, seed)
            self._states[self._requests.start(call)] = state

    def step(self) -> list[ReplyState]:
        """After an error, the replies that had not arrived are as they were, and can join another batch."""
        arrived = [(self._states.pop(each), each.result()) for each in self._requests.poll() if each in self._states]
        for state, tokens in arrived:
            for token, log_prob in zip(tokens.ids, tokens.log_probs, strict=True):
                if not state.done:
                    state.append(token, log_prob)
        self.add([state for state, _ in arrived if not state.done])  # also after a stop token of the server's own
        return [state for state, _ in arrived if state.done]

    def abort(self, state: ReplyState) -> None:
        for future in [future for future, other in self._states.items() if other is state]:
            del self._states[future]
            future.cancel()

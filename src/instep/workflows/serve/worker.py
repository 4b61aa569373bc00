"""The one thread that runs the model. Other threads hand it replies to write and functions to call."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from torch import Tensor

from instep.lm.model import LanguageModel
from instep.lm.sampling import make_sampler
from instep.lm.sampling.scores import ScoredToken, score_logits
from instep.lm.sampling.state import Batch, ReplyState
from instep.notices import notice
from instep.text import describe_error

Result = TypeVar("Result")

DEFAULT_VERSION = "default"
_STEPS_BETWEEN_CALLS = 32
"""A call closes the batch, whose replies are then prefilled again. So they first get this many steps."""


@dataclass
class Piece:
    """A stretch of one reply."""

    index: int
    """The reply's number in its request."""
    text: str = ""
    ids: list[int] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None
    """Only the last piece has one."""
    versions: list[str] = field(default_factory=list)
    """In the last piece, for each token of the whole reply, the label of the weights that sampled it."""


@dataclass(eq=False)
class Choice:
    """One reply of a request. The worker delivers it whole or a token at a time, or else the error that ended it."""

    index: int
    state: ReplyState
    top: int | None
    """The alternatives to give for each token. With None, tokens are not scored."""
    streams: bool
    deliver: Callable[[Piece | Exception], None]
    temperature: float = 1.0
    """That at which tokens are scored."""
    abandoned: bool = False
    """Any thread may set it."""


class Worker:
    """Decodes all requests' replies in one batch, of which it is the `Feed`. `run` does the work."""

    def __init__(self, policy: LanguageModel, batch_size: int) -> None:
        self.policy, self.batch_size = policy, batch_size
        self.states: list[ReplyState] = []
        self.weight_version = DEFAULT_VERSION
        self._sampler = make_sampler(policy)
        self._inbox: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self._choices: dict[ReplyState, Choice] = {}
        self._calls: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._steps, self._stopped = 0, False

    def add(self, choices: Sequence[Choice]) -> None:
        self._inbox.put(partial(self._admit, choices))

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Have the function called while no batch is open, so that it may use the model or change its weights."""
        future: Future[Result] = Future()
        self._inbox.put(lambda: self._calls.append((function, future)))
        return future

    def stop(self) -> None:
        self._inbox.put(partial(setattr, self, "_stopped", True))

    def run(self) -> None:
        """Work until `stop`. An error ends the replies that were being written, and nothing else."""
        while not self._stopped:
            self._read_inbox(wait=not self.states and not self._calls)
            self._make_calls()
            self._drop_unwanted()
            self._steps = 0
            try:
                if self.states:
                    self._sampler.follow(self)
            except Exception as error:
                notice(f"Sampling failed, and its requests were told so: {describe_error(error)}")
                for choice in self._choices.values():
                    choice.abandoned = True
                    choice.deliver(error)

    def after_step(self, batch: Batch) -> bool:
        for state in self._drop_unwanted():
            batch.abort(state)
        known = len(self.states)
        self._read_inbox(wait=False)
        batch.add(self.states[known:])
        self._steps += 1
        return not (self._stopped or (self._calls and self._steps >= _STEPS_BETWEEN_CALLS))

    def _read_inbox(self, *, wait: bool) -> None:
        with suppress(Empty):
            self._inbox.get(block=wait)()
            while True:
                self._inbox.get_nowait()()

    def _admit(self, choices: Sequence[Choice]) -> None:
        prompts = {state.prompt: state.prompt for state in self.states}
        for choice in choices:
            # Replies with the same tuple share its KV cache, and a trainer asks for each of a group separately.
            choice.state.prompt = prompts.get(choice.state.prompt, choice.state.prompt)
            writer = _PieceWriter(choice, self)
            choice.state.on_token = writer.on_token
            choice.state.on_logits = None if choice.top is None else writer.on_logits
            self._choices[choice.state] = choice
            self.states.append(choice.state)

    def _drop_unwanted(self) -> list[ReplyState]:
        """Forget the replies that are done or abandoned, and give the latter."""
        abandoned = [state for state, choice in self._choices.items() if choice.abandoned]
        self._choices = {state: each for state, each in self._choices.items() if not (state.done or each.abandoned)}
        self.states[:] = self._choices
        return abandoned

    def _make_calls(self) -> None:
        calls, self._calls = self._calls, []
        for function, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)


class _PieceWriter:
    """Makes pieces of a reply's tokens as they are sampled."""

    def __init__(self, choice: Choice, worker: Worker) -> None:
        self._choice, self._worker, self._policy = choice, worker, worker.policy
        self._versions: list[str] = []
        self._piece, self._delivered = Piece(choice.index), 0
        self._logits: dict[int, Tensor] = {}
        """By the token's index. On an accelerator, tokens arrive some steps after their logits."""

    def on_logits(self, index: int, logits: Tensor) -> None:
        self._logits[index] = logits.float() / self._choice.temperature

    def on_token(self, token: int) -> None:
        choice, state, piece = self._choice, self._choice.state, self._piece
        assert state.detokenizer is not None
        state.ended |= choice.abandoned  # the fallback decoder's step is a whole reply, which this cuts short
        piece.ids.append(token)
        self._versions.append(self._worker.weight_version)
        if choice.top is not None:
            piece.scored += score_logits(self._policy, self._logits.pop(len(state.ids) - 1)[None], [token], choice.top)
        if state.done:
            state.detokenizer.finish()
            piece.finish_reason = "stop" if state.ended or state.detokenizer.stopped else "length"
            piece.versions = self._versions
            self._logits.clear()
        if state.done or choice.streams:
            piece.text = state.detokenizer.text[self._delivered :]
            self._piece, self._delivered = Piece(choice.index), len(state.detokenizer.text)
            choice.deliver(piece)

"""A call's callbacks. They run in the caller's own process, however many ranks do the training."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from threading import Thread
from typing import Any, Literal

from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.training.events import LoggedEvent
from instep.training.run.metrics import BEFORE_TRAINING, Line

Decision = Literal["continue", "stop", "fail"]
Decide = Callable[[Line], Decision]


@dataclass
class Callbacks:
    """The user's functions. Calling this with a step's line calls them, and says how the run goes on."""

    on_log: Callable[[Line], object] | None = None
    on_evaluate: Callable[[Line], object] | None = None
    stop_when: Callable[[Line], object] | None = None
    _error: BaseException | None = None

    def __post_init__(self) -> None:
        for name in ("on_log", "on_evaluate", "stop_when"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise InputError(f"{name} takes a function of a step's metrics, not a {type(given).__name__}.")

    def __bool__(self) -> bool:
        return any(each is not None for each in (self.on_log, self.on_evaluate, self.stop_when))

    def __call__(self, line: Line) -> Decision:
        try:
            if self.on_log is not None:
                self.on_log(dict(line))
            if self.on_evaluate is not None:
                for evaluation in _evaluations(line):
                    self.on_evaluate(evaluation)
            return "stop" if self.stop_when is not None and self.stop_when(dict(line)) else "continue"
        except BaseException as error:
            error.add_note(f"The run is saved at step {line['step']}, and the same call continues it.")
            self._error = error
            return "fail"

    @contextmanager
    def raising_own_error(self) -> Iterator[None]:
        """Once the run has saved, give the caller the very exception that its callback raised."""
        try:
            yield
        except InputError:
            if self._error is None:
                raise
        if self._error is not None:
            raise self._error


def _evaluations(line: Line) -> Iterator[Line]:
    """The evaluations in a line, each with its step. The first line also has the one from before training."""
    before = {
        name.replace(BEFORE_TRAINING, "eval_", 1): line[name] for name in line if name.startswith(BEFORE_TRAINING)
    }
    after = {name: line[name] for name in line if name.startswith("eval_") and not name.startswith(BEFORE_TRAINING)}
    stage = {"stage": line["stage"]} if "stage" in line else {}
    return ({**stage, "step": step, **found} for step, found in ((0, before), (line["step"], after)) if found)


@contextmanager
def heeding(decide: Decide | None, world: World, *, with_stage: bool) -> Iterator[None]:
    """Inside, rank 0 asks `decide` after each step, and all ranks do as it says. The other ranks' is not used."""

    def ask(event: LoggedEvent) -> None:
        line = {**({"stage": event.folder.name} if with_stage else {}), **event.line}
        decision = on_rank_zero(world, lambda: decide(line) if decide else "continue")
        if decision == "fail":
            raise InputError(f"A callback raised an exception at step {event.step}, where the run is saved.")
        if decision == "stop":
            event.stop()

    if world.broadcast_object(decide is not None):
        with world.hooks.listening(LoggedEvent, ask):
            yield
    else:
        yield


@contextmanager
def relayed(decide: Decide) -> Iterator[Decide]:
    """A stand-in for `decide` that can be sent to a rank, and has it called here, on a thread."""
    key = secrets.token_bytes(32)
    with Listener(family="AF_UNIX", authkey=key) as listener:
        thread = Thread(target=_answer, args=(listener, decide), name="instep-callbacks", daemon=True)
        thread.start()
        try:
            yield partial(_ask, listener.address, key)
        finally:
            _ask(listener.address, key, None)
            thread.join()


def _ask(address: Any, key: bytes, line: Line | None) -> Decision:
    with Client(address, authkey=key) as connection:  # one for each line, so that a restarted rank needs nothing more
        connection.send(line)
        return connection.recv()


def _answer(listener: Listener, decide: Decide) -> None:
    """Answer each line that comes, until None does."""
    line: Line | None = {}
    while line is not None:
        with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:  # a rank may be killed
            line = connection.recv()
            connection.send("stop" if line is None else decide(line))

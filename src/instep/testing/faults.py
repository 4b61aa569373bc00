"""Fault injection at a chosen rank, step and phase.

In a program: `with inject(world, Fault("oom", rank=1, step=5, phase="backward")): ...`
In a command: `INSTEP_FAULTS="oom rank=1 step=5 phase=backward; nan step=7" instep sft ...`
"""

import errno
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from instep.distributed.hooks import Event
from instep.distributed.launch.supervisor import restart_count
from instep.distributed.transport.progress import Progress
from instep.engine.events import EngineEvent, EnginePhase
from instep.errors import InputError
from instep.training.checkpoint.events import SavePhase

if TYPE_CHECKING:
    from instep.distributed.world import World


def _out_of_memory(world: "World", event: Event) -> None:
    raise world.accelerator.out_of_memory_error()


def _error(world: "World", event: Event) -> None:
    raise RuntimeError("an injected error")


def _full_disk(world: "World", event: Event) -> None:
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _not_a_number(world: "World", event: Event) -> None:
    assert isinstance(event, EngineEvent), "a gradient can be spoiled only in a phase of the engine"
    gradient = next(iter(event.engine.parameters().values())).grad
    assert gradient is not None, "there is no gradient yet in this phase"
    gradient.fill_(float("nan"))


def _hang(world: "World", event: Event) -> None:
    while True:
        time.sleep(1)


def _signal(number: int) -> Callable[["World", Event], None]:
    return lambda world, event: os.kill(os.getpid(), number)


def _in_next_collective(strike: Callable[["World", Event], None]) -> Callable[["World", Event], None]:
    """Strike after the ranks have agreed on a collective, so that the others' devices are left waiting in it."""
    return lambda world, event: setattr(Progress, "start", lambda *_: strike(world, event))


_PHASES = (*get_args(EnginePhase), *get_args(SavePhase), "error", "wait")
_KINDS = {
    "oom": _out_of_memory,
    "error": _error,
    "full-disk": _full_disk,
    "nan": _not_a_number,
    "hang": _hang,
    "slow": lambda world, event: time.sleep(3),
    "kill": _signal(signal.SIGKILL),
    "sigterm": _signal(signal.SIGTERM),
    "kill-in-collective": _in_next_collective(_signal(signal.SIGKILL)),
    "hang-in-collective": _in_next_collective(_hang),
}


@dataclass(frozen=True)
class Fault:
    """A fault to inject: its kind, and the rank, step and phase at which it fires."""

    kind: str
    """oom, error, full-disk, nan (in a gradient), hang, slow (three seconds), kill or sigterm.
    On a device with its own backend, also kill-in-collective and hang-in-collective."""
    rank: int | None = None
    """None for every rank."""
    step: int | None = None
    """From 1. None for any step."""
    phase: str = "forward"
    times: int = 1
    """How often it fires on a rank. It never fires after the launcher has restarted the job."""

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise InputError(f"There is no fault {self.kind!r}. The faults are {', '.join(_KINDS)}.")
        if self.phase not in _PHASES:
            raise InputError(f"There is no phase {self.phase!r}. The phases are {', '.join(_PHASES)}.")


@contextmanager
def inject(world: "World", *faults: Fault) -> Iterator[Counter[Fault]]:
    """Inject the faults inside this block. Gives how often each has fired on this rank."""
    fired: Counter[Fault] = Counter()

    def fire(event: Event) -> None:
        for fault in faults:
            due = fault.phase == event.phase and fault.step in (None, event.step) and fault.rank in (None, world.rank)
            if due and fired[fault] < fault.times and restart_count() == 0:
                fired[fault] += 1
                _KINDS[fault.kind](world, event)

    with world.hooks.listening(Event, fire):
        yield fired


def from_environment(world: "World") -> AbstractContextManager[Counter[Fault]]:
    """Inject the faults that INSTEP_FAULTS lists."""
    return inject(world, *(_parse(text) for text in os.environ.get("INSTEP_FAULTS", "").split(";") if text.strip()))


def _parse(text: str) -> Fault:
    kind, *words = text.split()
    try:
        pairs = (word.split("=") for word in words)
        settings: dict[str, Any] = {name: value if name == "phase" else int(value) for name, value in pairs}
        return Fault(kind, **settings)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"INSTEP_FAULTS: write {text.strip()!r} like 'oom rank=1 step=5 phase=backward'.") from error

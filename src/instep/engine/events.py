"""The events that an engine emits on its world's hooks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from instep.distributed.hooks import Event

if TYPE_CHECKING:
    from instep.engine.engine import Engine

EnginePhase = Literal[
    "forward",  # before each training micro-batch
    "backward",  # between a micro-batch's loss and its backward
    "accumulate",  # after a micro-batch's backward
    "reduce",  # before the ranks' gradients are added up, as far as backward has not done that
    "update",  # before the optimizer's step
    "map",  # before each micro-batch without gradients, as in evaluation
    "swap",  # before a snapshot takes the place of the weights
]


@dataclass(frozen=True)
class EngineEvent(Event):
    """An engine enters a phase of `step`, `map` or `using`."""

    phase: EnginePhase
    engine: "Engine"


@dataclass(frozen=True)
class WaitEvent(Event):
    """A step is waiting for work outside its engines, such as a reward function. It recurs while that lasts."""

    phase: Literal["wait"]


@dataclass(frozen=True)
class ErrorEvent(Event):
    """A micro-batch raised something other than out-of-memory, and the other ranks don't know yet."""

    phase: Literal["error"]
    error: Exception

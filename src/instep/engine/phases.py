"""The one hook that the engine and the loop call as they work. Fault injection and stop requests listen to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PHASES = {
    "forward": "before each training pass",
    "backward": "between a pass's loss and its backward",
    "accumulate": "after a pass's backward",
    "reduce": "before the ranks' gradients are added up",
    "update": "before the optimizer's step",
    "map": "before each pass without gradients, as in evaluation",
    "swap": "before a snapshot takes the place of the weights",
    "save": "between a checkpoint's tensors and its manifest",
    "commit": "between a checkpoint's rename and the pruning of old ones",
    "error": "a pass raised something other than out-of-memory, and the other ranks don't know yet",
}

Listener = Callable[[str, int, Any], None]
"""Takes the phase, the step (from 1), and the engine, the checkpoint's folder or the error. It may raise."""

_listeners: list[Listener] = []


def enter(phase: str, step: int, subject: Any) -> None:
    for listener in tuple(_listeners):
        listener(phase, step, subject)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)

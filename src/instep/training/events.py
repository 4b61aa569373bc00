"""The event that the training loop emits on its world's hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from instep.distributed.hooks import Event


@dataclass(frozen=True)
class LoggedEvent(Event):
    """A step has trained, evaluated if that was due, and written its line. Every rank hears it."""

    phase: Literal["logged"]
    line: Mapping[str, Any]
    folder: Path
    """The run's."""
    stop: Callable[[], None]
    """Ends the loop after this step, with the run saved and unfinished. All ranks must call it, or none."""

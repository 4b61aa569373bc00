"""The events that a checkpoint's save emits on its world's hooks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from instep.distributed.hooks import Event

SavePhase = Literal[
    "save",  # between a checkpoint's tensors and its manifest
    "commit",  # between a checkpoint's rename and the pruning of old ones
]


@dataclass(frozen=True)
class SaveEvent(Event):
    """A save enters a phase, on the thread that writes."""

    phase: SavePhase
    folder: Path

"""Spare the start of a command Python's searches for garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instep.engine import phases

# Importing torch and transformers makes about a million objects that stay, and each full search visits them all.
_OBJECTS_BETWEEN_SEARCHES = 100_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Until the first pass of a model. From then on, garbage may hold large tensors."""
    usual = gc.get_threshold()

    def as_usual(*_: Any) -> None:
        gc.set_threshold(*usual)

    gc.set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    try:
        with phases.listening(as_usual):
            yield
    finally:
        as_usual()

"""Garbage collector settings: fewer collections while a command starts."""

import gc
from contextlib import AbstractContextManager

from instep.distributed.hooks import Event, Hooks

# Importing torch and transformers makes about a million objects that stay, and each full collection visits them all.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_USUAL = gc.get_threshold()


def collect_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def forget_imports() -> None:
    """Spare later collections the objects that exist by now. Call it after the imports, before a model is loaded."""
    if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # the process is instep's own
        gc.freeze()


def restoring_gc_at_first_event(hooks: Hooks) -> AbstractContextManager[None]:
    """End `collect_rarely` at a model's first micro-batch. From then on, garbage may hold large tensors."""
    return hooks.listening(Event, lambda event: gc.set_threshold(*_USUAL))

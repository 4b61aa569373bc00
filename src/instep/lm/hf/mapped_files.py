"""A watch on the files that a model's weights are memory-mapped from.

Whatever is written to such a file shows in the weights, and reading past its new end is a SIGBUS. Trained weights are
copies, but frozen ones on the host stay mapped, which lets the kernel share and drop their pages.
"""

import ctypes
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch
from torch import nn

from instep.distributed.hooks import Event, Hooks
from instep.engine.events import EngineEvent
from instep.engine.parallel.placement import is_borrowed
from instep.errors import EXIT_BAD_INPUT, InputError
from instep.model_source import file_samples
from instep.text import printable
from instep.training.checkpoint.events import SaveEvent

_FIRST_RANK_SECONDS = 3


class OpenFile:
    """A file as it was when opened. Deleting it, or renaming another over it, changes neither it nor its mappings."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        finalize(self, os.close, self._descriptor)
        self.alias = f"/dev/fd/{self._descriptor}"
        """A path that leads to this file whatever has become of its name."""
        self._status = os.fstat(self._descriptor)
        self._samples = hash(file_samples(self._descriptor))

    def has_changed(self) -> bool:
        before, now = self._status, os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        # `cp -p` sets the time of writing back. It leaves a new ctime, but so does a harmless chmod or link.
        if now.st_ctime_ns != before.st_ctime_ns and hash(file_samples(self._descriptor)) != self._samples:
            return True
        self._status = now
        return False


@dataclass(frozen=True)
class _Mapping:
    """The files that one model was loaded from, and what is left of the memory that it got from them."""

    files: list[OpenFile]
    storages: WeakSet[torch.UntypedStorage]


_mappings: WeakKeyDictionary[nn.Module, _Mapping] = WeakKeyDictionary()


def open_files(paths: Iterable[str]) -> list[OpenFile]:
    """Open a model's files before it is loaded from them, to be given to `watch`."""
    _explain_bus_errors()
    return [OpenFile(path) for path in paths]


def watch(model: nn.Module, files: list[OpenFile]) -> None:
    """Note that the model was just loaded from these files."""
    tensors = chain(model.parameters(), model.buffers())
    _mappings[model] = _Mapping(files, WeakSet(tensor.untyped_storage() for tensor in tensors if is_borrowed(tensor)))


def require_unchanged_files(model: nn.Module) -> None:
    """Refuse a model whose files were written to while it read from them. Once it has let them go, they are free."""
    if (mapping := _mappings.get(model)) is None:
        return
    require_unchanged(mapping.files)
    if not mapping.storages:
        _mappings.pop(model, None)


def require_unchanged(files: Iterable[OpenFile]) -> None:
    if changed := next((file for file in files if file.has_changed()), None):
        raise InputError(_explanation(changed))


def _explanation(file: OpenFile) -> str:
    return (
        f"{file.path} was overwritten while a model's weights were being read from it. Nothing was saved since. "
        "Put the file back as it was and run the command again; a run resumes from its last checkpoint."
    )


@contextmanager
def watching_mapped_files(hooks: Hooks) -> Iterator[None]:
    """Inside, a write to the files of any model that an engine has run stops the work, before an update or a save."""
    models: WeakSet[nn.Module] = WeakSet()

    def check(event: Event) -> None:
        nonlocal models
        if isinstance(event, EngineEvent) and event.engine.model not in models:
            models = models | {event.engine.model}  # a new set, since a save reads it on another thread
        if event.phase in ("forward", "accumulate", "map", "save"):  # where one rank's error reaches all
            for model in models:
                require_unchanged_files(model)

    with hooks.listening(EngineEvent, check), hooks.listening(SaveEvent, check):
        yield


@cache
def _explain_bus_errors() -> object:
    """Make a SIGBUS from a shortened file end the process with its cause. The cache keeps the handler alive.

    A handler from Python's `signal` would never run: it waits for the faulting instruction, which faults again.
    """
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes, set_handler.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    threads: list[object] = []

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(number: int) -> None:
        files = [file for mapping in list(_mappings.values()) for file in mapping.files]
        if changed := next((file for file in files if file.has_changed()), None):
            threads.append(own := object())
            if threads[0] is not own or os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(_FIRST_RANK_SECONDS)  # every thread of every rank may fault, and one message is enough
            os.write(2, f"error: {printable(_explanation(changed))}\n".encode(errors="replace"))
            os._exit(EXIT_BAD_INPUT)
        set_handler(number, previous)
        signal.raise_signal(number)

    previous = set_handler(signal.SIGBUS, ctypes.cast(handler, ctypes.c_void_p))
    return handler

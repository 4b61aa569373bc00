"""One file of a token store, checked against its checksum when it is opened and whenever it has been touched since."""

import os
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.errors import InstepError

_BLOCK_BYTES = 1 << 20


class DamagedStoreError(Exception):
    """A store's file is missing, or does not hold what was written. The message is the file's name."""


class Table:
    """Rows of numbers in a file, which may be deleted or replaced once it is open.

    It is read and not memory-mapped: a map shows another program's writes, and a file that is cut ends in SIGBUS.
    """

    def __init__(self, path: Path, code: str, width: int, size: int, checksum: int) -> None:
        self._path = path
        self._dtype, self._width = np.dtype(code), width
        self._row_bytes = self._dtype.itemsize * width
        self._size, self._checksum = size, checksum
        self._verified: tuple[int, int] | None = None
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        if not self._is_intact():
            raise DamagedStoreError(path.name)

    def __len__(self) -> int:
        return self._size // self._row_bytes

    def read(self, start: int, end: int) -> NDArray[Any]:
        size, offset = (end - start) * self._row_bytes, start * self._row_bytes
        try:
            verified = self._verified
            content = os.pread(self._descriptor, size, offset)
            if self._is_intact():
                if self._verified != verified:  # The read may have met the file half rewritten.
                    return self.read(start, end)
                return np.frombuffer(content, self._dtype).reshape(end - start, self._width)
            cause = "was changed"
        except OSError as error:
            cause = f"became unreadable ({error.strerror})"
        raise InstepError(
            f"The token cache's file {self._path} {cause} while this job was using it. "
            "Run the same command again: it rebuilds the cache, and a run continues from its last checkpoint."
        )

    def column(self, index: int) -> NDArray[Any]:
        values = np.empty(len(self), self._dtype)
        step = _BLOCK_BYTES // self._row_bytes
        for start in range(0, len(self), step):
            values[start : start + step] = self.read(start, min(start + step, len(self)))[:, index]
        return values

    def _is_intact(self) -> bool:
        status = os.fstat(self._descriptor)
        stamp = status.st_size, status.st_mtime_ns
        if stamp != self._verified and status.st_size == self._size:
            checksum = 0
            for offset in range(0, self._size, _BLOCK_BYTES):
                checksum = zlib.crc32(os.pread(self._descriptor, _BLOCK_BYTES, offset), checksum)
            if checksum == self._checksum:
                self._verified = stamp
        return stamp == self._verified

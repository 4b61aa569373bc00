"""A Zstandard file as a stream that can seek, as gzip.open gives. Python has one of its own only from 3.14."""

import io
import sys
from types import SimpleNamespace
from typing import IO, Any


def open_zstd(packed: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Unpacker(packed))


class _Unpacker(io.RawIOBase):
    """Seeks by reading on, or else by starting again."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        self._rewind()

    def _rewind(self) -> None:
        import pyarrow as pa

        self._packed.seek(0)
        borrowed = SimpleNamespace(read=self._packed.read, closed=False, close=lambda: None)  # pyarrow would close it.
        self._stream = pa.CompressedInputStream(pa.PythonFile(borrowed, "r"), "zstd")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self.seek(sys.maxsize)
        target = offset if whence == io.SEEK_SET else self._position + offset
        if target < self._position:
            self._rewind()
        while self._position < target and self.read(min(1 << 20, target - self._position)):
            pass
        return self._position

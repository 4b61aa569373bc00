"""Text files as people save them: UTF-8 with or without a mark, UTF-16, Windows-1252, any line ends."""

import codecs
import io
import re
from os import PathLike
from pathlib import Path
from typing import IO

from instep.errors import InputError

WINDOWS = "cp1252"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# What Western text never holds: a UTF-8 sequence, a run of accents (another alphabet), or an unassigned byte.
_NOT_WINDOWS = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d\xfe\xff]"
)
_UNDECODED = re.compile("[\ud800-\udfff]")


def detect_encoding(stream: IO[bytes]) -> str:
    """Name the encoding of a stream, which is left at its start."""
    head = stream.read(4096)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if encoding is None and head.count(0) > len(head) // 8:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    stream.seek(0)
    if encoding is None:
        encoding = WINDOWS if _is_windows_text(stream) else "utf-8"
        stream.seek(0)
    return encoding


def _is_windows_text(stream: IO[bytes]) -> bool:
    accents = False
    while chunk := stream.read(1 << 20):
        if not chunk.isascii():
            chunk += stream.readline(1 << 20)
            if _NOT_WINDOWS.search(chunk) or not _UNDECODED.search(chunk.decode(errors="surrogateescape")):
                return False
            accents = True
    return accents


def decode(stream: IO[bytes], encoding: str) -> IO[str]:
    """Bytes that don't decode become lone surrogates, so that the row that holds them can be named."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(stream, encoding=encoding, errors=errors)


def read_text(path: str | PathLike[str]) -> str:
    """The whole of a small text file, with "\\n" for its line ends."""
    try:
        stream = io.BytesIO(Path(path).expanduser().read_bytes())
        text = decode(stream, detect_encoding(stream)).read()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or is not text ({error}).") from error
    if undecoded := _UNDECODED.search(text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise InputError(f"{path}, line {line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.")
    return text

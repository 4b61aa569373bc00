"""Bytes to text, in the encoding that the user names or else the one that chardet finds."""

import codecs
import io
import re
from os import PathLike
from pathlib import Path
from typing import IO

from instep.errors import InputError

WINDOWS_1252 = "cp1252"

# Given more code pages to choose from, chardet takes Western text with few accents for one of the others.
_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WINDOWS_1252)
# What Western text never holds: a UTF-8 sequence, a run of accents (another alphabet), or an unassigned byte.
_MOJIBAKE = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d\xfe\xff]"
)
_BLOCK_BYTES = 1 << 18


def open_text(stream: IO[bytes], encoding: str | None = None) -> io.TextIOWrapper:
    """A seekable stream as text, with "\\n" for its line ends.

    Bytes that don't decode become lone surrogates, so that the row that holds them can be named.
    """
    codec = codecs.lookup(encoding or _find_encoding(stream)).name
    errors = "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    stream.seek(0)
    return io.TextIOWrapper(stream, "utf-8-sig" if codec == "utf-8" else codec, errors)


def _find_encoding(stream: IO[bytes]) -> str:
    """chardet's answer for the first block, which has any BOM, and the first block that is not ASCII.

    Almost any bytes decode as Windows-1252, so that answer is checked against the whole file. A file that it would
    garble stays UTF-8, in which each row with a wrong byte is refused.
    """
    import chardet

    beyond_ascii = (block for block in iter(lambda: stream.read(_BLOCK_BYTES), b"") if not block.isascii())
    sample = stream.read(_BLOCK_BYTES)
    if sample.isascii():
        sample += next(beyond_ascii, b"")
    sample += stream.read(4)  # The rest of a character that the block's end cut.
    found = chardet.detect(sample, max_bytes=len(sample) or 1, include_encodings=_CANDIDATES, compat_names=False)
    if found["encoding"] == WINDOWS_1252 and (_MOJIBAKE.search(sample) or any(map(_MOJIBAKE.search, beyond_ascii))):
        return "utf-8"
    return found["encoding"] or "utf-8"


def read_text(path: str | PathLike[str], most_megabytes: int = 64) -> str:
    """The whole of a small text file, such as a config or a chat template."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(most_megabytes * 10**6 + 1)
        if len(content) > most_megabytes * 10**6:
            raise InputError(f"{path} is larger than the limit of {most_megabytes} MB. Is it the file that you meant?")
        text = open_text(io.BytesIO(content)).read()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or is not text ({error}).") from error
    if undecoded := re.search("[\ud800-\udfff]", text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise InputError(f"{path}, line {line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.")
    return text

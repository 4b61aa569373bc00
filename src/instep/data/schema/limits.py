"""Limits on the size and depth of a row, and on how far a compressed file may expand."""

from collections.abc import Iterator
from typing import IO, Any

from instep.data.schema.records import BadRowError, UnreadableFileError

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
MAX_EXPANSION = 250
"""How many times its size a compressed file may unpack to, once it is past 32 MB. Text gives about 3 to 30."""

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


def too_large(line: int) -> UnreadableFileError:
    """The error for a row whose end was not reached. Looking for it could take for ever."""
    return UnreadableFileError(f"{TOO_LARGE}. Split it, or remove it.", line)


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(32_000_000, MAX_EXPANSION * packed):
        raise UnreadableFileError(
            f"the file unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If it really is data, unpack it yourself."
        )


def lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(number)
        yield line


def within_limits(value: Any) -> Any:
    """The value, or a BadRowError in its place. Stops at the limit, so shared references can't blow it up."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict | list | tuple):
                below += item.values() if isinstance(item, dict) else item
                size += 4 * len(item)
            elif isinstance(item, str):
                size += len(item)
            if size > MAX_ROW_CHARACTERS:
                return BadRowError(TOO_LARGE)
        if not below:
            return value
        level = below
    return BadRowError(TOO_DEEP)

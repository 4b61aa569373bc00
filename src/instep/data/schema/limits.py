"""Limits on the size and depth of a row, and on how far a file may expand by compression or by repeating itself."""

from collections.abc import Iterator
from typing import IO, Any

from instep.data.schema.records import BadRowError, UnreadableFileError

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
MAX_COLUMNS = 20_000
"""A sheet in Excel has 16,384."""
MAX_HOLDER_CHARACTERS = 200_000_000
"""The size of a JSON or YAML file that is one object with the rows inside it, and so is read whole."""
MAX_EXPANSION = 250
"""How many times its size a compressed file may unpack to, once it is past 32 MB. Text gives about 3 to 30."""
MAX_REPEATS = 2_500
"""The characters that a file's rows may have for each of its bytes. A long system prompt stored once gives hundreds."""

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


def too_large(line: int) -> UnreadableFileError:
    """The error for a row whose end was not reached. Looking for it could take for ever."""
    return UnreadableFileError(f"{TOO_LARGE}. Split it, or remove it.", line)


def check_expansion(unpacked: int, packed: int, always_allowed: int = 32_000_000) -> None:
    if unpacked > max(always_allowed, MAX_EXPANSION * packed):
        raise UnreadableFileError(
            f"the file unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If it really is data, unpack it yourself."
        )


def check_columns(count: int, line: int = 0) -> None:
    if count > MAX_COLUMNS:
        raise UnreadableFileError(
            f"the table has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Keep the ones to train on.", line
        )


def check_holder(text: IO[str]) -> None:
    """Refuse a file that is too large to be read whole, before any of it is parsed."""
    position, size = text.tell(), 0
    text.seek(0)
    while block := text.read(1 << 20):
        size += len(block)
        if size > MAX_HOLDER_CHARACTERS:
            raise UnreadableFileError(
                f"one object that holds all the rows is larger than the limit of {MAX_HOLDER_CHARACTERS:,} characters. "
                "Save the rows as JSON Lines, which has no such limit."
            )
    text.seek(position)


class Repeats:
    """A count of what a file's rows come to, in a format that can store something once and refer to it often."""

    def __init__(self, file_bytes: int) -> None:
        self._most_values = max(4_000_000, MAX_EXPANSION * file_bytes)
        self._most_characters = max(100_000_000, MAX_REPEATS * file_bytes)
        self.values = self.characters = 0

    def add(self, values: int, characters: int, line: int = 0) -> None:
        self.values += values
        self.characters += characters
        if self.values > self._most_values:
            limit = f"{self._most_values:,} values"
        elif self.characters > self._most_characters:
            limit = f"{self._most_characters:,} characters"
        else:
            return
        raise UnreadableFileError(
            f"with all that it repeats written out, the file passes the limit for its size, {limit}. "
            "If it really is data, save it as JSON Lines.",
            line,
        )


def lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(number)
        yield line


def within_limits(value: Any, repeats: Repeats | None = None) -> Any:
    """The value, or a BadRowError in its place. Stops at the limit, so shared references can't blow it up."""
    values, characters, fault = _measure(value)
    if repeats:
        repeats.add(values, characters)
    return BadRowError(fault) if fault else value


def _measure(value: Any) -> tuple[int, int, str]:
    """How many values and characters a row has, and the limit at which counting stopped."""
    values, characters, level = 0, 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, dict):
                below += item.values()
                values += len(item)
                characters += sum(map(len, map(str, item)))
            elif isinstance(item, list | tuple):
                below += item
                values += len(item)
            if characters + 4 * values > MAX_ROW_CHARACTERS:
                return values, characters, TOO_LARGE
        if not below:
            return values, characters, ""
        level = below
    return values, characters, TOO_DEEP

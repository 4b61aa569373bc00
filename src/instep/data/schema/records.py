"""Records, which the readers yield: values with their place in the file. Also the errors of rows and files."""

import json
from typing import Any, NamedTuple, Self


class Place(NamedTuple):
    """Where a row starts. Zero stands for a number that the format lacks, or that adds nothing."""

    line: int = 0
    row: int = 0

    def within(self, file: str) -> str:
        return file + (f", line {self.line}" if self.line else "") + (f", row {self.row}" if self.row else "")


Record = tuple[Place, Any]
"""A row as it was read. In place of a row that could not be read stands a BadRowError."""


class BadRowError(Exception):
    """A malformed row. It stops the run unless --skip-bad-rows is given."""

    def __init__(self, reason: str, advice: str = "Fix the row, or pass --skip-bad-rows.") -> None:
        super().__init__(reason, advice)
        self.reason = reason

    def __str__(self) -> str:
        return ". ".join(self.args)


class UnusableRowError(Exception):
    """A well-formed row with nothing to learn from. The message completes "Skipped 3 rows ..."."""


class UnreadableFileError(Exception):
    """A fault past which no row can be found, so that skipping is no help."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.place = Place(line)


class SpelledNumber(float):
    """A JSON number that keeps its spelling, so that a reply of 1.10 is not trained as 1.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                raise ValueError(f"the key {quoted(key)} has two values")
    return value


# pandas writes NaN for an empty cell, and people leave raw tabs and line breaks in strings.
JSON = json.JSONDecoder(
    parse_float=SpelledNumber, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def quoted(text: object, limit: int = 40) -> str:
    """A short piece of the user's data for a message."""
    text = str(text)
    return json.dumps(text if len(text) <= limit else text[:limit] + "...", ensure_ascii=False)


def listed(names: Any, limit: int = 20) -> str:
    names = list(names)
    return ", ".join(map(quoted, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")

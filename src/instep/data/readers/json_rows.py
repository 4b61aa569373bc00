"""The streaming reader of JSON Lines, JSON arrays, and objects written one after another."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from instep.data.schema.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, too_large, within_limits
from instep.data.schema.messages import is_message
from instep.data.schema.records import JSON, BadRowError, Place, Record, UnreadableFileError

_CHUNK = 1 << 18
_MAX_WRAPPER_CHARACTERS = 200_000_000
_OPENS_A_LIST = re.compile(r"\{[^\[]{0,4000}\[\s*\{")
# Between rows: white space, commas, the marks of files that were joined, comments and code fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?://|#|```)[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_COMMENT = r"//[^\n]*+|/\*.*?\*/"
_LIBERTIES = re.compile(rf"({_STRING})|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[\]}}])", re.DOTALL)
_BRACKETS = re.compile(rf"{_STRING}|{_COMMENT}|([\[{{])|([\]}}])|\"", re.DOTALL)


def read_json(stream: IO[str]) -> Iterator[Record]:
    scanner = _Scanner(stream)
    while first := scanner.peek():
        if first == "[" and not scanner.at_conversation():
            yield from _array(scanner)
        else:
            place = Place(scanner.line)
            value = scanner.value()
            yield place, value
            if isinstance(value, _SyntaxError):
                scanner.skip_to_next_row(scanner.indent() or "", in_list=False)


def _array(scanner: "_Scanner") -> Iterator[Record]:
    opened = previous = scanner.line
    scanner.advance(1)
    number = 0
    while (first := scanner.peek()) != "]":
        if not first:
            raise UnreadableFileError("the list that opens here is never closed. Is the file cut short?", opened)
        number += 1
        line = scanner.line
        value = scanner.value()
        yield Place(line, number if line == previous else 0), value
        previous = line
        if not isinstance(value, _SyntaxError):
            continue
        if (indent := scanner.indent()) is None or not scanner.skip_to_next_row(indent, in_list=True):
            raise UnreadableFileError(f"{value.reason}, and the rows after it can't be found. Fix the file.", line)
    scanner.advance(1)


class _SyntaxError(BadRowError):
    """A row that is not valid JSON. Its end is unknown, so the scanner is still at its start."""


class _Scanner:
    """A window on the text that holds little more than one row."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text, self._at = "", 0
        self.line = 1
        self._values_read = 0

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def _extend(self) -> bool:
        """Read on, and say whether there was more."""
        held = len(self._text) - self._at
        limit = _MAX_WRAPPER_CHARACTERS if self._may_hold_all_rows() else MAX_ROW_CHARACTERS
        if held > limit:
            raise too_large(self.line)
        more = self._stream.read(min(max(_CHUNK, held), limit + 1 - held))
        kept = max(0, self._at - 256)  # Enough to see the row's indentation.
        self._text = self._text[kept:] + more
        self._at -= kept
        return bool(more)

    def _may_hold_all_rows(self) -> bool:
        return not self._values_read and bool(_OPENS_A_LIST.match(self._text, self._at))

    def peek(self) -> str:
        """Go to the next value and return its first character, or "" at the end."""
        while True:
            end = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if end + 1 < len(self._text) or not self._extend():
                self.advance(_GAP.match(self._text, self._at).end() - self._at)  # type: ignore[union-attr]
                return self._text[self._at : self._at + 1]

    def indent(self) -> str | None:
        """The white space before this value, or None if something else precedes it on its line."""
        _, newline, before = self._text[max(0, self._at - 256) : self._at].rpartition("\n")
        return before if (newline or self.line == 1) and not before.strip() else None

    def at_conversation(self) -> bool:
        """Whether the list that opens here is one row's turns, and not a list of rows."""
        first = self._decode(1) if re.compile(r"\[\s*\{").match(self._text, self._at) else None
        return first is not None and is_message(first[0])

    def value(self) -> Any:
        value, length = self._decode(0)
        if length > 2 * MAX_DEPTH and not self._may_hold_all_rows():
            end = self._at + length
            if self._text.count("{", self._at, end) + self._text.count("[", self._at, end) > MAX_DEPTH:
                value = within_limits(value)
        self.advance(length)
        self._values_read += 1
        return value

    def _decode(self, offset: int) -> tuple[Any, int]:
        """The value that starts `offset` characters on, and how far its end is."""
        while True:
            start = self._text.index("{", self._at) if offset else self._at
            try:
                value, end = JSON.raw_decode(self._text, start)
                return value, end - self._at
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                line = self.line + self._text.count("\n", self._at, error.pos)
                problem = f"{error.msg.removesuffix(' at').removesuffix(' starting')} at line {line}"
                start -= self._at
                if not (cut_off and self._extend()):
                    return self._decode_liberally(start) or (_SyntaxError(f"this is not valid JSON ({problem})"), 0)
            except RecursionError:
                return _SyntaxError(TOO_DEEP), 0
            except ValueError as error:
                return _SyntaxError(f"this JSON can't be used: {str(error).partition(':')[0]}"), 0

    def _decode_liberally(self, offset: int) -> tuple[Any, int] | None:
        """Allow the comments and trailing commas of JSON that people edit."""
        if len(self._text) - self._at < _CHUNK // 2:
            self._extend()
        start, depth = self._at + offset, 0
        for match in _BRACKETS.finditer(self._text, start):
            depth += bool(match[1]) - bool(match[2])
            if depth > MAX_DEPTH or match[0] == '"':
                break
            if depth <= 0:
                text = _LIBERTIES.sub(lambda found: found[1] or " ", self._text[start : match.end()])
                try:
                    return JSON.decode(text), match.end() - self._at
                except ValueError:
                    break
        return None

    def skip_to_next_row(self, indent: str, *, in_list: bool) -> bool:
        """After a syntax error, go to the next line that opens a row at the same depth, or that closes the list."""
        pattern = re.compile(rf"\n(?:{indent}\{{|\])" if in_list else rf"\n(?:{indent})?(?![\s\]}}]|\Z)")
        while not (found := pattern.search(self._text, self._at)):
            self.advance(max(0, len(self._text) - self._at - len(indent) - 2))
            if not self._extend():
                self.advance(len(self._text) - self._at)
                return False
        self.advance(found.start() + 1 - self._at)
        return True

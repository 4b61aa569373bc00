"""The streaming reader of JSON Lines, JSON arrays, and objects written one after another."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

from instep.data.readers.wrapped import may_list_rows
from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, check_holder, too_large, within_limits
from instep.data.schema.messages import is_message
from instep.data.schema.records import JSON, BadRowError, Place, Record, UnreadableFileError, quoted

_CHUNK = 1 << 18
# Between rows: white space, commas, the marks of files that were joined, comments and code fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?://|#|```)[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_COMMENT = r"//[^\n]*+|/\*.*?(?:\*/|\Z)"
_LIBERTIES = re.compile(rf"({_STRING})|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[\]}}])", re.DOTALL)
_BRACKETS = re.compile(rf"{_STRING}|{_COMMENT}|([\[{{])|([\]}}])|\"", re.DOTALL)


def read_json(stream: IO[str]) -> Iterator[Record]:
    scanner = _Scanner(stream)
    if scanner.peek() == "{" and not scanner.fits_a_row():
        yield Place(scanner.line), _holder(scanner, stream)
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


def _holder(scanner: "_Scanner", stream: IO[str]) -> dict[str, Any]:
    """A first object that is too large for a row. It is read in pieces, none of which may be that large."""
    opened = scanner.line

    def member(key: str) -> Any:
        opening = scanner.peek()
        first = scanner.first_inside() if opening in ("[", "{") else None
        if opening == "[" and may_list_rows(key, first):
            check_size()
            return [scanner.piece() for _ in scanner.items("]")]
        if opening == "{" and isinstance(first, str) and first.isdecimal():  # A column, as pandas writes one.
            check_size()
            return scanner.members(lambda _: scanner.piece())
        if plain_name(key) in FIELDS and (opening == '"' or is_message(first)):
            raise too_large(opened)
        value = scanner.piece()
        check_size()
        return value

    check_size = cache(lambda: check_holder(stream))
    return scanner.members(member)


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
        if held > MAX_ROW_CHARACTERS:
            raise too_large(self.line)
        more = self._stream.read(min(max(_CHUNK, held), MAX_ROW_CHARACTERS + 1 - held))
        kept = max(0, self._at - 256)  # Enough to see the row's indentation.
        self._text = self._text[kept:] + more
        self._at -= kept
        return bool(more)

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
        return bool(re.compile(r"\[\s*\{").match(self._text, self._at)) and is_message(self.first_inside())

    def first_inside(self) -> Any:
        """The first item or key of the list or object that opens here."""
        return self._decode(inside=True)[0]

    def fits_a_row(self) -> bool:
        try:
            self._decode()
        except UnreadableFileError:
            return False
        return True

    def value(self) -> Any:
        value, length = self._decode()
        if length > 2 * MAX_DEPTH and self._values_read:  # The first may hold all the rows. `unwrapped` checks it.
            end = self._at + length
            if self._text.count("{", self._at, end) + self._text.count("[", self._at, end) > MAX_DEPTH:
                value = within_limits(value)
        self.advance(length)
        self._values_read += 1
        return value

    def piece(self) -> Any:
        """A value within a larger one, which an error in it spoils."""
        value, length = self._decode()
        if isinstance(value, _SyntaxError):
            raise self._spoiled(value.reason)
        self.advance(length)
        return value

    def items(self, closing: str) -> Iterator[None]:
        """Go to each item of the list or object that opens here, and then past its end."""
        self.advance(1)
        while self.peek() != closing:
            yield
        self.advance(1)

    def members(self, read_value: Callable[[str], Any]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for _ in self.items("}"):
            key = self.piece()
            if not isinstance(key, str) or key in members or self.peek() != ":":
                raise self._spoiled(f"{quoted(key)} is not a new key with a colon after it")
            self.advance(1)
            self.peek()
            members[key] = read_value(key)
        return members

    def _spoiled(self, reason: str) -> UnreadableFileError:
        return UnreadableFileError(f"{reason}, within the object that holds all the rows. Fix the file.", self.line)

    def _decode(self, *, inside: bool = False) -> tuple[Any, int]:
        """The value that starts here, or the first one inside it, and how far its end is."""
        while True:
            start = _GAP.match(self._text, self._at + 1).end() if inside else self._at  # type: ignore[union-attr]
            try:
                value, end = JSON.raw_decode(self._text, start)
                length = end - self._at
                may_be_cut = isinstance(value, int | float) and end > len(self._text) - 3
                if not (may_be_cut and self._extend()):
                    return value, length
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

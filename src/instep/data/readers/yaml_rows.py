"""The reader of YAML: a list of rows, or one row in each document.

Rows are built from the parser's events, so no tag is ever acted on.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

import yaml

from instep.data.readers.wrapped import may_list_rows
from instep.data.schema.limits import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    Repeats,
    check_holder,
    too_large,
    within_limits,
)
from instep.data.schema.records import JSON, BadRowError, Place, Record, UnreadableFileError, quoted

# Only what JSON would also read as a number or a switch is one. So 007, no and 12:30 stay text.
_LITERAL = re.compile(r"true|false|(0|-?[1-9][0-9]{0,17})|-?(0|[1-9][0-9]*)\.[0-9]+")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_yaml(text: IO[str], file_bytes: int) -> Iterator[Record]:
    window = _Window(text)
    events = yaml.parse(window, _LOADER)  # type: ignore[arg-type]
    builder = _ValueBuilder(events, window, cache(lambda: _check_aliases(text, Repeats(file_bytes))))
    first = True
    try:
        for event in events:
            if isinstance(event, yaml.SequenceStartEvent):
                yield from map(builder.row, builder.until_end())
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                yield builder.row(event, may_hold_rows=first)
            first = first and not isinstance(event, yaml.DocumentEndEvent)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UnreadableFileError(
            f"this is not valid YAML ({problem}). Look for a tab, a no-break space, a code fence, "
            'or text with ": " that needs quotes.',
            mark.line + 1 if mark else 0,
        ) from error


def _check_aliases(text: IO[str], repeats: Repeats) -> None:
    """Count what the whole file comes to, in a pass that builds nothing, so that no row precedes a refusal."""
    position = text.tell()
    text.seek(0)
    window = _Window(text)
    sizes: dict[str, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(window, _LOADER):  # type: ignore[arg-type]
        window.start_row(event)
        if isinstance(event, yaml.AliasEvent):
            repeats.add(*sizes.get(event.anchor or "", (1, 0)), window.line)
        elif isinstance(event, yaml.NodeEvent):
            opened.append((event.anchor, repeats.values, repeats.characters))
            repeats.add(1, len(getattr(event, "value", "")), window.line)
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            if anchor:
                sizes[anchor] = repeats.values - values, repeats.characters - characters
        if len(opened) > MAX_DEPTH + 2:
            break  # The builder stops here too.
    text.seek(position)


class _Window:
    """The text as the parser reads it, which ends where one row has grown too large."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._read = self._row_start = 0
        self.line = 1
        self.is_read_whole = False

    def start_row(self, event: Any) -> None:
        self._row_start, self.line = self._read, event.start_mark.line + 1

    def read(self, size: int) -> str:
        if self._read - self._row_start > MAX_ROW_CHARACTERS:
            raise too_large(self.line)
        if self.is_read_whole and self._read > MAX_ROW_CHARACTERS:
            self.is_read_whole = False  # One check is enough.
            check_holder(self._text)
        block = self._text.read(size)
        self._read += len(block)
        return block


class _ValueBuilder:
    def __init__(self, events: Iterator[Any], window: _Window, check_aliases: Callable[[], None]) -> None:
        self._events = events
        self._window = window
        self._check_aliases = check_aliases
        self._anchors: dict[str | None, Any] = {}
        self._fault = ""

    def row(self, event: Any, may_hold_rows: bool = False) -> Record:
        self._fault = ""
        self._window.start_row(event)
        self._window.is_read_whole = may_hold_rows
        value = self._value(event, 0, self._holders_items if may_hold_rows else None)
        value = value if may_hold_rows else within_limits(value)
        return Place(event.start_mark.line + 1), BadRowError(self._fault) if self._fault else value

    def _holders_items(self) -> list[Any]:
        """The keys and values of a first object, in which each item of a list of rows may be as large as a row."""
        items: list[Any] = []
        for event in self.until_end():
            self._window.start_row(event)
            items.append(
                self._value(
                    event, 1, lambda: self._members_items(items[-1] if items and isinstance(items[-1], str) else "")
                )
            )
        return items

    def _members_items(self, key: str) -> list[Any]:
        items: list[Any] = []
        lists_rows = False
        for event in self.until_end():
            if len(items) == 1:
                lists_rows = may_list_rows(key, items[0]) or items[0] in (0, "0")  # The last is a column by pandas.
            if lists_rows:
                self._window.start_row(event)
            items.append(self._value(event, 2))
        return items

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _value(self, event: Any, depth: int, read_items: Callable[[], list[Any]] | None = None) -> Any:
        if depth > MAX_DEPTH:
            raise UnreadableFileError(f"{TOO_DEEP}. Remove it.", event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            self._check_aliases()
            if event.anchor not in self._anchors:
                self._fault = f"YAML reads *{event.anchor} as a reference to nothing; put the text in quotes"
            return self._anchors.get(event.anchor)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain(event.value)
        else:
            value = read_items() if read_items else [self._value(item, depth + 1) for item in self.until_end()]
            if isinstance(event, yaml.MappingStartEvent):
                value = self._mapping(value[::2], value[1::2])
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            self._fault = f"YAML reads {quoted(event.tag)} as a tag; put the text in quotes"
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, keys: list[Any], values: list[Any]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in zip(keys, values, strict=True):
            if key == "<<":
                for other in value if isinstance(value, list) else [value]:
                    if isinstance(other, dict):
                        merged |= {name: item for name, item in other.items() if name not in merged}
            elif isinstance(key, dict | list):
                self._fault = "YAML reads text in {braces} as an object; put the text in quotes"
            elif str(key) in own:
                self._fault = f'the key {quoted(key)} comes twice; is a "-" missing before a row?'
            else:
                own[str(key)] = value
        return merged | own


def _plain(text: str) -> Any:
    if text in ("", "~", "null"):
        return None
    return JSON.decode(text) if _LITERAL.fullmatch(text) else text

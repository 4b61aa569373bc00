"""The reader of YAML: a list of rows, or one row in each document.

Rows are built from the parser's events, so no tag is ever acted on.
"""

import re
from collections.abc import Iterator
from typing import IO, Any

import yaml

from instep.data.schema.limits import MAX_DEPTH, TOO_DEEP, within_limits
from instep.data.schema.records import JSON, BadRowError, Place, Record, UnreadableFileError, quoted

# Only what JSON would also read as a number or a switch is one. So 007, no and 12:30 stay text.
_LITERAL = re.compile(r"true|false|(0|-?[1-9][0-9]{0,17})|-?(0|[1-9][0-9]*)\.[0-9]+")


def read_yaml(text: IO[str]) -> Iterator[Record]:
    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    builder = _ValueBuilder(events)
    first = True
    try:
        for event in events:
            if isinstance(event, yaml.SequenceStartEvent):
                yield from map(builder.row, builder.until_end())
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                yield builder.row(event, checked=not first)
            first = first and not isinstance(event, yaml.DocumentEndEvent)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UnreadableFileError(
            f"this is not valid YAML ({problem}). Look for a tab, a no-break space, a code fence, "
            'or text with ": " that needs quotes.',
            mark.line + 1 if mark else 0,
        ) from error


class _ValueBuilder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str | None, Any] = {}
        self._fault = ""

    def row(self, event: Any, checked: bool = True) -> Record:
        self._fault = ""
        value = self._value(event, 0)
        value = within_limits(value) if checked else value
        return Place(event.start_mark.line + 1), BadRowError(self._fault) if self._fault else value

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UnreadableFileError(f"{TOO_DEEP}. Remove it.", event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._fault = f"YAML reads *{event.anchor} as a reference to nothing; put the text in quotes"
            return self._anchors.get(event.anchor)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain(event.value)
        else:
            value = [self._value(item, depth + 1) for item in self.until_end()]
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
                    merged = (other if isinstance(other, dict) else {}) | merged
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

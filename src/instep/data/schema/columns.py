"""The mapping of columns to fields: recognised by name, or given by --columns."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.messages import as_structure
from instep.data.schema.records import BadRowError, listed, quoted
from instep.errors import InputError

_WITHIN_TURNS = ("role", "content", "user", "assistant")
_DATASET_FORMATS = {
    "rejected": "preference pair",
    "chosen": "preference pair",
    "messages": "conversation",
    "completion": "prompt and completion",
    "prompt": "prompt only",
    "text": "text",
}
_STEP = re.compile(r"[^.\[\]]+")


@dataclass(frozen=True)
class ColumnMap:
    """The parsed --columns."""

    fields: Mapping[str, str]
    turn_names: Mapping[str, str]

    @classmethod
    def parse(cls, settings: Mapping[str, str]) -> "ColumnMap":
        fields: dict[str, str] = {}
        turn_names: dict[str, str] = {}
        # "prompt=a,completion=b" arrives as one setting.
        joined = " ".join(map("=".join, settings.items()))
        pairs = re.split(r"[,\s]+(?=\w+=)", joined) if settings else []
        for setting in pairs:
            given, _, column = (part.strip() for part in setting.partition("="))
            name = plain_name(given)
            if name not in FIELDS and name not in _WITHIN_TURNS:
                swapped = f" Did you mean {column}={given}?" if plain_name(column) in FIELDS else ""
                raise InputError(
                    f"--columns takes FIELD=COLUMN, as in prompt=dialogue, not {setting!r}.{swapped} "
                    f"The fields are {', '.join(dict.fromkeys([*FIELDS.values(), *_WITHIN_TURNS]))}."
                )
            target = turn_names if name in _WITHIN_TURNS else fields
            name = name if name in _WITHIN_TURNS else FIELDS[name]
            if target.setdefault(name, column) != column:
                raise InputError(
                    f"--columns gives {name} twice. To join columns, write {name}={target[name]}+{column}."
                )
        return cls(fields, turn_names)

    @property
    def names(self) -> set[str]:
        """The plain names of the columns that the map refers to by name."""
        specs = {spec for column in self.fields.values() for spec in (column, *column.split("+"))}
        names = {plain_name(name) for spec in specs for name in (spec, *_STEP.findall(spec)[:1])}
        return {name for name in names if name and not name.isdecimal()}

    @property
    def numbered(self) -> bool:
        """Whether it refers to columns by number alone, as for a table with no header."""
        return bool(self.fields) and all(re.fullmatch(r"[\d+]*", column) for column in self.fields.values())


FieldPath = tuple[Any, ...]
"""A column's name, then the steps into its value."""


@dataclass(frozen=True)
class RowSchema:
    """Where each field is in rows with one set of columns. Several paths to a field are joined."""

    paths: Mapping[str, tuple[FieldPath, ...]]
    unread: str
    """The other columns, listed."""

    @cached_property
    def dataset_format(self) -> str:
        """The format's name and the columns read, as in "prompt and completion (instruction, context, response)"."""
        name = next(name for field, name in _DATASET_FORMATS.items() if field in self.paths)
        return f"{name} ({', '.join(map(self.name, self.paths))})"

    def name(self, field: str) -> str:
        return "+".join(".".join(map(str, path)) for path in self.paths[field])

    def values(self, row: Mapping[Any, Any], field: str) -> list[Any]:
        return [row[path[0]] if len(path) == 1 else _follow(row, path) for path in self.paths.get(field, ())]


def find_schema(columns: tuple[Any, ...], told: Mapping[str, str]) -> RowSchema:
    """The schema of rows with these columns. `told` is what --columns says, and wins over the names."""
    paths = {field: _paths(spec, columns) for field, spec in told.items() if spec}
    taken = {path[0] for several in paths.values() for path in several}
    rivals: dict[str, list[Any]] = {}
    for column in columns:
        field = FIELDS.get(plain_name(column))
        if field and field not in told and column not in taken:
            rivals.setdefault(field, []).append(column)
    if "prompt" not in rivals and "prompt" not in told:
        # Beside an instruction, "input" is its context. Alone, it is the prompt.
        inputs = [column for column in rivals.get("context", ()) if plain_name(column) in ("input", "inputs")]
        if inputs:
            rivals["prompt"] = inputs
            rivals["context"] = [column for column in rivals["context"] if column not in inputs]

    wanted = _wanted({*paths, *(field for field, found in rivals.items() if found)}, set(paths), columns)
    for field, found in rivals.items():
        if field not in wanted:
            continue
        if len(found) > 1 and field != "context":
            raise BadRowError(
                f"{listed(found)} could each be the {field}. The columns are {listed(columns)}",
                f"Choose with --columns {field}={found[0]}, or join them with {field}={found[0]}+{found[1]}.",
            )
        paths[field] = tuple((column,) for column in found)
    paths = {field: several for field, several in paths.items() if field in wanted}
    read = {path[0] for several in paths.values() for path in several}
    return RowSchema(paths, listed(column for column in columns if column not in read))


def _wanted(present: set[str], told: set[str], columns: tuple[Any, ...]) -> set[str]:
    """Of the fields present, those that make one dataset format together."""
    if "text" in told:
        return {"text"}
    if "completion" in told and not told & {"chosen", "rejected"}:
        present = present - {"chosen", "rejected"}
    if "messages" in told:
        present = present - ({"prompt", "context", "completion"} - told)
    elif "prompt" in told:
        present = present - {"messages"}

    if present & {"chosen", "rejected"}:
        return present - {"text"} - ({"prompt", "context"} if "messages" in present else set())
    found = f"The columns are {listed(columns) or 'none'}"
    if {"messages", "prompt", "completion"} <= present:
        advice = "Choose with --columns messages=COLUMN, or --columns prompt=COLUMN completion=COLUMN."
        raise BadRowError(f"the row holds both a conversation and a prompt with its completion. {found}", advice)
    if "messages" in present:
        return present - {"text", "prompt", "context"}
    if {"prompt", "completion"} <= present or ("prompt" in present and ("text" not in present or "prompt" in told)):
        return present - {"text"}
    if "text" in present and not present & {"prompt", "completion"}:
        return {"text"}
    advice = (
        "Say which to read: --columns prompt=COLUMN completion=COLUMN, or messages=COLUMN, or text=COLUMN; "
        "for a table with no header, --columns prompt=1 completion=2. "
        "If only this row is odd, fix it or pass --skip-bad-rows."
    )
    raise BadRowError(f"can't tell what to train on. {found}", advice)


def _paths(spec: str, columns: tuple[Any, ...]) -> tuple[FieldPath, ...]:
    if (whole := _key(spec, columns)) is not None:
        return ((whole,),)
    if "+" in spec:
        return tuple(path for piece in spec.split("+") for path in _paths(piece.strip(), columns))
    first, *steps = _STEP.findall(spec) or [spec]
    column = _key(first, columns)
    if column is None and first.isdecimal() and 0 < int(first) <= len(columns):
        column = columns[int(first) - 1]
    if column is None:
        advice = "Correct --columns. If only this row lacks it, fix the row or pass --skip-bad-rows."
        raise BadRowError(f"there is no column {quoted(first)}, only {listed(columns)}", advice)
    return ((column, *steps),)


def _key(name: str, keys: Iterable[Any]) -> Any:
    return name if name in keys else next((key for key in keys if plain_name(key) == plain_name(name)), None)


def _follow(row: Mapping[Any, Any], path: FieldPath) -> Any:
    value = row[path[0]]
    for depth, step in enumerate(path[1:], 1):
        so_far = quoted(".".join(map(str, path[:depth])))
        value = as_structure(value, so_far)
        if isinstance(value, dict) and (key := _key(step, value)) is not None:
            value = value[key]
        elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        elif value == [] and step in ("0", "-1"):
            return None  # A question with no answer is an empty row, not a malformed one.
        else:
            raise BadRowError(f"{so_far} has no {quoted(step)}, which --columns asks for")
    return value

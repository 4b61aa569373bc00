"""The mapping of columns to fields: recognised by name, or given by --columns."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from instep.data.schema.accounting import KeyAccount, vital_kind
from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.cells import as_structure
from instep.data.schema.labels import LabelRules, is_label, side_of
from instep.data.schema.media import holds_media
from instep.data.schema.records import BadRowError, listed, quoted
from instep.data.schema.token_ids import LAYOUT_NAMES, LOSS_MASK_NAME
from instep.errors import InputError

_WITHIN_TURNS = ("role", "content", "user", "assistant", "weight", "masked")
_ABOUT_LABELS = ("label", "good", "bad")
_IGNORABLE = ("media", "mask", "tool_use")
_DATASET_FORMATS = {
    "rejected": "preference pair",
    "chosen": "preference pair",
    "messages": "conversation",
    "completion": "prompt and completion",
    "prompt": "prompt only",
    "text": "text",
    "input_ids": "token ids",
}
_STEP = re.compile(r"[^.\[\]]+")


@dataclass(frozen=True)
class ColumnMap:
    """The parsed --columns."""

    fields: Mapping[str, str]
    turn_names: Mapping[str, str]
    labels: LabelRules
    ignored: frozenset[str]
    """What to leave unread, of the kinds that a row is otherwise refused for."""
    image: str | None = None
    """The column of images, if its name does not say so."""

    @classmethod
    def parse(cls, settings: Mapping[str, str]) -> "ColumnMap":
        fields: dict[str, str] = {}
        turn_names: dict[str, str] = {}
        labels: dict[str, str] = {}
        ignored, image = set(), None
        # "prompt=a,completion=b" arrives as one setting.
        joined = " ".join(map("=".join, settings.items()))
        pairs = re.split(r"[,\s]+(?=\w+=)", joined) if settings else []
        for setting in pairs:
            given, _, column = (part.strip() for part in setting.partition("="))
            name = plain_name(given)
            if not column and (kind := name if name in _IGNORABLE else vital_kind(name)):
                ignored.add(kind)
                continue
            if name in ("image", "images"):
                image = column
                continue
            if name not in (*FIELDS, *_WITHIN_TURNS, *_ABOUT_LABELS):
                swapped = f" Did you mean {column}={given}?" if plain_name(column) in FIELDS else ""
                raise InputError(
                    f"--columns takes FIELD=COLUMN, as in prompt=dialogue, not {setting!r}.{swapped} "
                    f"The fields are {', '.join(dict.fromkeys([*FIELDS.values(), *_WITHIN_TURNS, *_ABOUT_LABELS]))}. "
                    f"With no column, {'=, '.join(_IGNORABLE)}= leave those unread."
                )
            target = turn_names if name in _WITHIN_TURNS else labels if name in _ABOUT_LABELS else fields
            name = FIELDS[name] if target is fields else name
            if target.setdefault(name, column) != column:
                raise InputError(
                    f"--columns gives {name} twice. To join columns, write {name}={target[name]}+{column}."
                )
        rules = LabelRules(labels.get("label"), labels.get("good", ""), labels.get("bad", ""))
        if (rules.good or rules.bad) and not rules.source:
            raise InputError("--columns good= and bad= take a label's values. Name its column too, with label=COLUMN.")
        return cls(fields, turn_names, rules, frozenset(ignored), image)

    def without_waivers(self) -> "ColumnMap":
        """The map without its `label=`, `media=` and the like, which leave unread what release 0.1.0 never read."""
        labels = LabelRules() if self.labels.source == "" else self.labels
        return replace(self, labels=labels, ignored=frozenset())

    @property
    def names(self) -> set[str]:
        """The plain names of the columns that the map refers to by name."""
        specs = {
            spec
            for column in (*self.fields.values(), self.labels.source or "", self.image or "")
            for spec in (column, *column.split("+"))
        }
        names = {plain_name(name) for spec in specs for name in (spec, *_STEP.findall(spec)[:1])}
        return {name for name in names if name and not name.isdecimal()}

    @property
    def numbered(self) -> bool:
        """Whether it refers to columns by number alone, as for a table with no header."""
        return any(self.fields.values()) and all(re.fullmatch(r"[\d+]*", column) for column in self.fields.values())


FieldPath = tuple[Any, ...]
"""A column's name, then the steps into its value."""


@dataclass(frozen=True)
class RowSchema:
    """Where each field is in rows with one set of columns. Several paths to a field are joined."""

    paths: Mapping[str, tuple[FieldPath, ...]]
    labels: tuple[FieldPath, ...]
    masks: tuple[Any, ...]
    """The columns that may weight the whole row."""
    others: Mapping[Any, bool]
    """The columns that are not read, and whether each has the name of something that a row can't do without."""

    @cached_property
    def unread(self) -> str:
        return listed(self.others)

    @cached_property
    def dataset_format(self) -> str:
        """The format's name and the columns read, as in "prompt and completion (instruction, context, response)"."""
        name = next(name for field, name in _DATASET_FORMATS.items() if field in self.paths)
        return f"{name} ({', '.join(map(self.name, self.paths))})"

    @cached_property
    def quoted_names(self) -> dict[str, str]:
        return {field: quoted(self.name(field)) for field in self.paths}

    def name(self, field: str) -> str:
        return "+".join(map(_spelled, self.paths[field]))

    def values(self, row: Mapping[Any, Any], field: str) -> list[Any]:
        return [row[path[0]] if len(path) == 1 else _follow(row, path) for path in self.paths.get(field, ())]

    def label_values(self, row: Mapping[Any, Any]) -> list[tuple[str, Any]]:
        return [(_spelled(path), _follow(row, path)) for path in self.labels]

    def check_unread(self, row: Mapping[Any, Any], account: KeyAccount) -> None:
        """Account for the other columns, and for the other keys of the objects that --columns reaches into."""
        for column, is_vital in self.others.items():
            if is_vital or holds_media(row[column]):
                account.check(column, row[column], "", "the row")
        for path, steps in self._steps_taken.items():
            if isinstance(value := as_structure(_follow(row, path), name := quoted(_spelled(path))), dict):
                account.open(value, name, name).take_each(steps)

    @cached_property
    def _steps_taken(self) -> dict[FieldPath, set[str]]:
        """For each object that a path leads into, the plain names of the keys that are followed."""
        steps: dict[FieldPath, set[str]] = {}
        for path in chain(self.labels, *self.paths.values()):
            for depth in range(1, len(path)):
                steps.setdefault(path[:depth], set()).add(plain_name(path[depth]))
        return steps


def _spelled(path: FieldPath) -> str:
    return ".".join(map(str, path))


def find_schema(columns: tuple[Any, ...], column_map: ColumnMap, *, for_prompt: bool = False) -> RowSchema:
    """The schema of rows with these columns. What --columns says wins over the names."""
    told = {"completion": "", **column_map.fields} if for_prompt else column_map.fields
    labels: tuple[FieldPath, ...] = ()
    if column_map.labels.source:
        with suppress(BadRowError):  # It may be a key of the turns.
            labels = _paths(column_map.labels.source, columns)
    paths = _field_paths(columns, told, {path[0] for path in labels}, has_image=bool(column_map.image))
    if "input_ids" in paths:
        paths |= _token_paths(columns, reads_masks="mask" not in column_map.ignored)
    read = {path[0] for path in chain(labels, *paths.values())}
    left = [column for column in columns if column not in read]
    if column_map.labels.source is None:
        # Beside the reply label_text, a label is the number of the same class.
        classes = {plain_name(path[0]).rpartition("_")[0] for path in paths.get("completion", ())}
        judging = (column for column in left if plain_name(column) not in classes)
        labels = tuple((column,) for column in judging if is_label(column, of_pair="rejected" in paths))
    weights = {
        plain_name(column_map.turn_names[name]) for name in ("weight", "masked") if name in column_map.turn_names
    }
    masks = tuple(column for column in left if vital_kind(column) == "mask" or plain_name(column) in weights)
    if for_prompt:
        return RowSchema(paths, labels, (), {column: _is_vital(column, ("media",), paths) for column in left})
    used = {*masks, *(path[0] for path in labels)}
    # Beside a whole conversation, a column of calls only repeats them.
    vital = ("media",) if "messages" in paths else ("media", "tool_use")
    others = {column: _is_vital(column, vital, paths) for column in left if column not in used}
    return RowSchema(paths, labels, masks, others)


def _token_paths(columns: tuple[Any, ...], *, reads_masks: bool) -> dict[str, tuple[FieldPath, ...]]:
    """The columns that go with token ids."""
    names = {plain_name(column): ((column,),) for column in columns}
    return {
        name: path
        for name, path in names.items()
        if name in LAYOUT_NAMES or (reads_masks and LOSS_MASK_NAME.fullmatch(name))
    }


def _is_vital(column: Any, kinds: tuple[str, ...], fields: Collection[str]) -> bool:
    """Whether a column's name says that it holds one of these. An article is whole without the link to its picture."""
    return vital_kind(column) in kinds and not ("text" in fields and plain_name(column).endswith(("_url", "_urls")))


def _field_paths(
    columns: tuple[Any, ...], told: Mapping[str, str], labels: set[Any], *, has_image: bool
) -> dict[str, tuple[FieldPath, ...]]:
    paths = {field: _paths(spec, columns) for field, spec in told.items() if spec}
    taken = labels | {path[0] for several in paths.values() for path in several}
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
    if "tools" not in rivals and "tools" not in told:
        # Bedrock keeps its tools there. Gemini's, beside its tools, only says when to call them.
        rivals["tools"] = [column for column in columns if plain_name(column) == "tool_config"]
    if not {"completion", "rejected", "text"} & {*rivals, *told} and "chosen" not in told:
        rivals |= _unranked_sides([column for column in columns if column not in taken], is_labelled=bool(labels))

    present = {*paths, *(field for field, found in rivals.items() if found)}
    if has_image and "completion" in paths and not present & {"prompt", "messages", "chosen", "rejected"}:
        wanted = present & {"completion", "system"}  # A caption, whose prompt is its image.
    else:
        wanted = _wanted(present, set(paths), columns)
    for field, found in rivals.items():
        if field not in wanted:
            continue
        if len(found) > 1 and field != "context":
            raise BadRowError(
                f"{listed(found)} could each be the {field}. The columns are {listed(columns)}",
                f"Choose with --columns {field}={found[0]}, or join them with {field}={found[0]}+{found[1]}.",
            )
        paths[field] = tuple((column,) for column in found)
    return {field: several for field, several in paths.items() if field in wanted}


def _unranked_sides(columns: list[Any], is_labelled: bool) -> dict[str, list[Any]]:
    """Two replies such as response_a and response_b as a pair, if a label says which of them won."""
    sides = {}
    for column in columns:
        name = plain_name(column)
        if (side := side_of(name)) and FIELDS.get(name[:-1].rstrip("_")) in ("completion", "messages"):
            sides[column] = side
    if len(sides) != 2 or not (is_labelled or any(is_label(column, of_pair=True) for column in columns)):
        return {}
    first, second = sorted(sides, key=sides.__getitem__)
    return {"chosen": [first], "rejected": [second]}


def _wanted(present: set[str], told: set[str], columns: tuple[Any, ...]) -> set[str]:
    """Of the fields present, those that make one dataset format together."""
    if "text" in told:
        return {"text"}
    # Text is sure to suit the model's tokenizer, so ids count only where there is none, or if --columns says so.
    has_text = present & {"text", "messages", "completion", "chosen", "rejected", "prompt"}
    if "input_ids" in told or ("input_ids" in present and not has_text):
        return {"input_ids"}
    present = present - {"input_ids"}
    if "completion" in told and not told & {"chosen", "rejected"}:
        present = present - {"chosen", "rejected"}
    if "messages" in told:
        present = present - ({"prompt", "context", "completion"} - told)
    elif "prompt" in told:
        present = present - {"messages"}

    if present & {"chosen", "rejected"}:
        unused = {"prompt"} if "messages" in present else set()
        unused |= {"context"} if "prompt" not in present - unused else set()
        return (
            present
            - unused
            - {"text"}
            - ({"completion"} if "chosen" in present and "completion" not in told else set())
        )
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
        so_far = quoted(_spelled(path[:depth]))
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

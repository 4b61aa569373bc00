"""Unwrapping of JSON and YAML files that are one object with the rows somewhere inside it."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.columns import ColumnMap
from instep.data.schema.limits import Repeats, within_limits
from instep.data.schema.messages import is_message
from instep.data.schema.records import Place, Record, listed

_LISTS_OF_TURNS = ("messages", "history", "chosen", "rejected")


def unwrapped(records: Iterator[Record], columns: ColumnMap, notes: list[str], file_bytes: int) -> Iterator[Record]:
    head = list(islice(records, 2))
    rows = _rows_inside(head[0][1], {*FIELDS, *columns.names}, notes) if len(head) == 1 else None
    if rows is None:
        # The readers let a file's first value be larger than a row, in case it holds all of them.
        return chain([(place, within_limits(value)) for place, value in head], records)
    repeats = Repeats(file_bytes)  # Rows may share their column names, or SQuAD's context.
    return iter([(Place(row=number), within_limits(row, repeats)) for number, row in enumerate(_questions(rows), 1)])


def may_list_rows(key: str, first: Any) -> bool:
    """Whether a list in a file's first object may be rows or a column, judged by its name and its first item.

    Any other list, such as one of turns, is part of a row, and is given up as soon as it is too large for one.
    """
    field = FIELDS.get(plain_name(key))
    if not first or is_message(first):
        return False
    if field in _LISTS_OF_TURNS:
        return _has_turns(first) if isinstance(first, dict) else _lists_rows([first])
    return isinstance(first, dict | list) or (isinstance(first, str) and field is not None)


def _has_turns(row: dict[str, Any]) -> bool:
    return any(FIELDS.get(plain_name(key)) in ("messages", "chosen") for key in row)


def _rows_inside(value: Any, fields: set[str], notes: list[str]) -> list[Any] | None:
    def has_fields(row: Any) -> bool:
        return isinstance(row, dict) and not is_message(row) and any(plain_name(key) in fields for key in row)

    if not isinstance(value, dict) or not value:
        return None
    if value.keys() - {"index"} == {"columns", "data"} and (rows := _split_to_rows(value["columns"], value["data"])):
        return rows
    lists = [key for key, item in value.items() if _lists_rows(item)]
    if named := [key for key in value if plain_name(key) in fields]:
        # The list of rows may itself have a field's name, as in {"questions": [...]}.
        if len(named) == 1 and named == lists and has_fields(first := value[named[0]][0]):
            holds_turns = FIELDS.get(plain_name(named[0]), "messages") in ("messages", "history")
            if not holds_turns or _has_turns(first):
                return list(value[named[0]])
        return _columns_to_rows(value)
    if len(lists) == 1 or "train" in lists:
        key = "train" if "train" in lists else lists[0]
        if len(lists) > 1:
            notes.append(f'Read only the "train" list of {listed(lists)}')
        return [{"messages": value[key]}] if is_message(value[key][0]) else value[key]
    return list(value.values()) if all(map(has_fields, value.values())) else None


def _lists_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) or (isinstance(first, list) and bool(first) and is_message(first[0]))


def _split_to_rows(names: Any, data: Any) -> list[Any] | None:
    """The rows of a table in pandas' orient="split", or None."""
    if not (isinstance(names, list) and isinstance(data, list) and len(set(map(str, names))) == len(names)):
        return None
    if not all(isinstance(cells, list) and len(cells) == len(names) for cells in data):
        return None
    return [dict(zip(map(str, names), cells, strict=True)) for cells in data]


def _questions(rows: list[Any]) -> Iterator[Any]:
    """The rows, with one for each question where SQuAD's files nest those in paragraphs and articles."""
    for row in rows:
        paragraphs = row.get("paragraphs") if isinstance(row, dict) else None
        if _lists_objects(paragraphs) and paragraphs and all(_lists_objects(one.get("qas")) for one in paragraphs):
            yield from ({"context": one.get("context")} | asked for one in paragraphs for asked in one["qas"])
        else:
            yield row


def _lists_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_one_row_of_ids(key: str, value: Any) -> bool:
    is_flat = isinstance(value, list) and not any(isinstance(item, list) for item in value)
    return is_flat and FIELDS.get(plain_name(key)) == "input_ids"


def _columns_to_rows(table: dict[str, Any]) -> list[Any] | None:
    """Rows from columns: a list for each, or as in pandas' default an object keyed by row number."""
    first = next(iter(table.values()))
    if isinstance(first, dict) and first and all(key.isdecimal() for key in first):
        if all(isinstance(column, dict) and column.keys() == first.keys() for column in table.values()):
            return [{name: column[key] for name, column in table.items()} for key in first]
    elif any(map(_is_one_row_of_ids, table, table.values())):
        return None
    elif all(isinstance(column, list) and len(column) == len(first) for column in table.values()):
        rows = [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
        if rows and not any(isinstance(cell, dict) for cell in rows[0].values()):
            return rows
    return None

"""JSON and YAML files that are one object with the rows somewhere inside it."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from instep.data.columns import ColumnMap
from instep.data.messages import is_message
from instep.data.records import Place, Record, listed, within_limits
from instep.data.vocabulary import FIELDS, plain_name


def unwrapped(records: Iterator[Record], columns: ColumnMap, notes: list[str]) -> Iterator[Record]:
    head = list(islice(records, 2))
    rows = _rows_inside(head[0][1], {*FIELDS, *columns.names}, notes) if len(head) == 1 else None
    if rows is None:
        # The readers let a file's first value be larger than a row, in case it holds all of them.
        return chain([(place, within_limits(value)) for place, value in head], records)
    return ((Place(row=number), within_limits(row)) for number, row in enumerate(rows, 1))


def _rows_inside(value: Any, fields: set[str], notes: list[str]) -> list[Any] | None:
    def has_fields(row: Any) -> bool:
        return isinstance(row, dict) and not is_message(row) and any(plain_name(key) in fields for key in row)

    if not isinstance(value, dict) or not value:
        return None
    if has_fields(value):
        return _columns_to_rows(value)
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) == 1 or "train" in lists:
        key = "train" if "train" in lists else lists[0]
        if len(lists) > 1:
            notes.append(f'Read only the "train" list of {listed(lists)}')
        return [{"messages": value[key]}] if is_message(value[key][0]) else value[key]
    return list(value.values()) if all(map(has_fields, value.values())) else None


def _columns_to_rows(table: dict[str, Any]) -> list[Any] | None:
    """A list of text for each column, or pandas' default: an object for each column, keyed by row number."""
    first = next(iter(table.values()))
    if isinstance(first, dict) and first and all(key.isdecimal() for key in first):
        if all(isinstance(column, dict) and column.keys() == first.keys() for column in table.values()):
            return [{name: column[key] for name, column in table.items()} for key in first]
    elif all(isinstance(column, list) and len(column) == len(first) for column in table.values()) and not any(
        isinstance(cell, dict) for column in table.values() for cell in column[:1]
    ):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)] or None
    return None

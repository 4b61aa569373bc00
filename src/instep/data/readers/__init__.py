"""Containers."""

from collections.abc import Iterator
from pathlib import Path

from instep.data.columns import ColumnMap
from instep.data.encoding import decode, detect_encoding
from instep.data.readers.json_rows import read_json
from instep.data.records import Record


def format_hint(path: Path) -> str | None:
    return "JSON" if path.suffix in (".json", ".jsonl") else None


class DataFile:
    def __init__(self, path: Path, columns: ColumnMap) -> None:
        self._path, self.format = path, "JSON"
        self.notes: list[str] = []

    def records(self) -> Iterator[Record]:
        with self._path.open("rb") as stream:
            yield from read_json(decode(stream, detect_encoding(stream)))

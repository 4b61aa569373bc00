"""The tokens of one source on disk: flat arrays that are appended to once and then memory-mapped."""

import json
import os
from array import array
from collections.abc import Sequence as Listing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.data.drafting import Kind
from instep.data.records import Place
from instep.data.rows import Sequence
from instep.data.spans import Span
from instep.text import counted, printable

_ROW_COLUMNS = ("sequences_end", "length", "trained", "uncut", "prompt_hash", "content_hash", "file", "line", "row")
# Each table's type code and width. A sequence is the end of its tokens and the end of its spans.
_TABLES = {"ids": ("i", 1), "spans": ("d", 3), "sequences": ("q", 2), "rows": ("q", len(_ROW_COLUMNS))}

Where = tuple[int, int, int]
"""A file's number within its source, and the place in that file. The cache holds no paths."""


@dataclass
class Summary:
    """What became of a source's rows."""

    kind: Kind | None = None
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    formats: dict[str, int] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)
    """For each note, how many rows it concerns, where the first is, and a detail of that one."""
    refusal: tuple[Where, str] | None = None
    """Kept like a result, so that ranks that waited for it don't each read up to the bad row again."""
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def shape_names(self) -> set[str]:
        return {shape.partition(" (")[0] for shape in self.shapes}

    def count(self, note: str, where: Where, detail: str = "") -> None:
        entry = self.notes.setdefault(note, [0, where, detail])
        entry[0] += 1
        if where < entry[1]:
            entry[1:] = where, detail


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, array[Any]] = {name: array(code) for name, (code, _) in _TABLES.items()}
        self._tokens = self._spans = self._sequences = 0

    def add(self, sequences: list[tuple[list[int], list[Span]]], figures: tuple[int, ...]) -> None:
        """`figures` are the row's columns from "uncut" on."""
        pending, length, trained = self._pending, 0, 0
        for ids, spans in sequences:
            pending["ids"].fromlist(ids)
            for span in spans:
                pending["spans"].extend(span)
                trained += span[1] - span[0]
            length += len(ids)
            self._spans += len(spans)
            pending["sequences"].extend((self._tokens + length, self._spans))
        self._tokens += length
        self._sequences += len(sequences)
        pending["rows"].extend((self._sequences, length, trained, *figures))

    def flush(self, *, sync: bool = False) -> None:
        for name, values in self._pending.items():
            _append(self._folder / name, values.tobytes(), sync)
            del values[:]

    def finish(self, summary: Summary) -> None:
        self.flush(sync=True)
        summary.sizes = {name: (self._folder / name).stat().st_size for name in _TABLES}
        _append(self._folder / "summary.json", json.dumps(asdict(summary)).encode(), sync=True)


def _append(path: Path, content: bytes, sync: bool) -> None:
    with path.open("ab") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())


class Store:
    def __init__(self, folder: Path, file_names: Listing[str]) -> None:
        """Raises OSError or ValueError unless the folder holds a whole store."""
        self._file_names = file_names
        try:
            self.summary = Summary(**json.loads((folder / "summary.json").read_bytes()))
        except TypeError as error:
            raise ValueError("not a store's summary") from error
        self._tables: dict[str, NDArray[Any]] = {}
        for name, (code, width) in _TABLES.items():
            size = (folder / name).stat().st_size
            if size != self.summary.sizes.get(name):
                raise ValueError(f"{name} has the wrong size")
            values = np.memmap(folder / name, dtype=code, mode="r") if size else np.empty(0, code)
            self._tables[name] = np.asarray(values).reshape(-1, width)

    def __len__(self) -> int:
        return len(self._tables["rows"])

    def column(self, name: str) -> NDArray[np.int64]:
        return self._tables["rows"][:, _ROW_COLUMNS.index(name)]

    def sequences(self, row: int) -> tuple[Sequence, ...]:
        ends = self.column("sequences_end")
        return tuple(self._sequence(index) for index in range(ends[row - 1] if row else 0, ends[row]))

    def _sequence(self, index: int) -> Sequence:
        ends = self._tables["sequences"]
        (first_token, first_span), (last_token, last_span) = ends[index - 1] if index else (0, 0), ends[index]
        ids = self._tables["ids"][first_token:last_token, 0].astype(np.int64)
        weights = np.zeros(len(ids), np.float32)
        for start, end, weight in self._tables["spans"][first_span:last_span].tolist():
            weights[int(start) : int(end)] = weight
        return Sequence(ids, weights)

    def origin(self, row: int) -> str:
        return self.name(self._tables["rows"][row, -3:].tolist())

    def name(self, where: Listing[int]) -> str:
        file, line, row = where
        return Place(line, row).within(self._file_names[file])

    def notices(self) -> list[str]:
        notices = []
        for note, (count, where, detail) in sorted(self.summary.notes.items(), key=lambda entry: entry[1][1:]):
            first = f"{'first: ' if count > 1 else ''}{self.name(where)}{detail and ': ' + detail}"
            notices.append(printable(f"{note.replace('{rows}', counted(count, 'row'), 1)} ({first})."))
        return notices

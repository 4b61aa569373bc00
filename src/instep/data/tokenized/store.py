"""The token store of one source: flat arrays on disk, written once and verified when they are read."""

import json
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.data.chat.render import RowFormat
from instep.data.chat.segments import MaskSpan
from instep.data.prompts import Prompt
from instep.data.schema.notes import FURTHER_KEYS, UNREAD, UNREAD_KEY, worded
from instep.data.schema.records import Place
from instep.data.tokenized.images import IMAGE_TABLES, BatchImages, StoredImages, renumber_images
from instep.data.tokenized.sequence import TokenSequence
from instep.data.tokenized.table import DamagedStoreError, Table
from instep.text import counted

# The pieces of a document that was split are rows of their own, counted from 1. In any other row, "piece" is 0.
_ROW_COLUMNS: tuple[str, ...] = ("sequences_end", "length", "trained", "uncut", "prompt_hash", "content_hash", "piece")
_ROW_COLUMNS += ("undesirable", "file", "line", "row")
# Each table's type code and width. A sequence is the end of its tokens and the end of its spans.
_TABLES = {"ids": ("i", 1), "spans": ("d", 3), "sequences": ("q", 2), "rows": ("q", len(_ROW_COLUMNS))}
# These two are empty unless the rows were read for their prompts.
_TABLES |= {"prompts": ("B", 1), "prompt_ends": ("q", 1)}
_TABLES |= IMAGE_TABLES
_SUMMARY, _SEAL = "summary.json", "seal"
STORE_FILES = (*_TABLES, _SUMMARY, _SEAL)

_MOST_LISTED = 8
# The notes that quote the data's own names, by their opening: how many are kept, and the note for the rest.
_NAMING_NOTES = {
    UNREAD + '"': (_MOST_LISTED, UNREAD + "other columns"),
    UNREAD_KEY: (40, FURTHER_KEYS),
}

Encoded = tuple["array[int]", list[MaskSpan]]
"""A sequence's ids, and its loss mask in tokens."""

Where = tuple[int, int, int]
"""A file's number within its source, and the place in that file. The cache holds no paths."""


@dataclass
class Summary:
    """What became of a source's rows."""

    kind: RowFormat | None = None
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    """The number of rows in each dataset format, by its name and columns."""
    formats: list[str] = field(default_factory=list)
    """The file formats."""
    notes: dict[str, list[Any]] = field(default_factory=dict)
    """For each note, how many rows it concerns, where the first is, and a detail of that one."""
    refusal: tuple[Where, str] | None = None
    """The bad row that stopped the build. It is cached, so that ranks that waited don't each read up to it again."""
    lost_tokens: dict[str, int] = field(default_factory=dict)
    """For each note about --max-length, how many tokens were left out."""
    lost_is_estimate: bool = False
    """Whether some row was too long to be tokenised to its end."""
    tables: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The size and CRC-32 of each table, taken from what was written and not from the disk."""

    @property
    def dataset_formats(self) -> set[str]:
        return {name.partition(" (")[0] for name in self.shapes}

    def count(self, note: str, where: Where, detail: str = "", rows: int = 1) -> None:
        entry = self.notes.setdefault(note, [0, where, detail])
        entry[0] += rows
        if where < entry[1]:
            entry[1:] = where, detail

    def absorb(self, later: "Summary") -> None:
        """Add the summary of a later batch. Only a few sets of columns are listed, so that it stays small."""
        self.rows += later.rows
        self.refusal = later.refusal
        for name, rows in later.shapes.items():
            if name not in self.shapes and len(self.shapes) >= _MOST_LISTED:
                name = name.partition(" (")[0] + " (other columns)"
            self.shapes[name] = self.shapes.get(name, 0) + rows
        for note, (rows, where, detail) in later.notes.items():
            for opening, (most, rest) in _NAMING_NOTES.items():
                if note.startswith(opening) and note not in self.notes:
                    note = rest if sum(known.startswith(opening) for known in self.notes) >= most else note
            self.count(note, where, detail, rows)
        for note, tokens in later.lost_tokens.items():
            self.lost_tokens[note] = self.lost_tokens.get(note, 0) + tokens
        self.lost_is_estimate |= later.lost_is_estimate


class TokenBatch:
    """A batch of tokenised rows in the store's tables, numbered as if it were the whole store."""

    def __init__(self) -> None:
        self.summary = Summary()
        self.tables: dict[str, array[Any]] = {name: array(code) for name, (code, _) in _TABLES.items()}
        self.images = BatchImages(self.tables)

    def add(self, sequences: list[Encoded], figures: tuple[int, ...], prompt: bytes) -> None:
        """Add one row. `figures` are the row's columns from "uncut" on."""
        tables = self.tables
        length = trained = 0
        for ids, spans in sequences:
            tables["ids"].extend(self.images.numbered(ids))
            length += len(ids)
            for span in spans:
                tables["spans"].extend(span)
                trained += span[1] - span[0]
            tables["sequences"].extend((len(tables["ids"]), len(tables["spans"]) // 3))
        tables["rows"].extend((len(tables["sequences"]) // 2, length, trained, *figures))
        if prompt:
            tables["prompts"].frombytes(prompt)
            tables["prompt_ends"].append(len(tables["prompts"]))


class StoreWriter:
    """Appends batches to the tables of a new store."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = dict.fromkeys(_TABLES, 0)
        self._contents = dict.fromkeys(_TABLES, (0, 0))

    def add(self, batch: TokenBatch) -> None:
        tables = {
            name: np.array(batch.tables[name], code).reshape(-1, width) for name, (code, width) in _TABLES.items()
        }
        tables["sequences"] += (self._written["ids"], self._written["spans"])
        tables["rows"][:, 0] += self._written["sequences"]
        tables["prompt_ends"] += self._written["prompts"]
        renumber_images(tables, self._written)
        for name, table in tables.items():
            content = table.tobytes()
            with (self._folder / name).open("ab") as file:
                file.write(content)
            self._written[name] += len(table)
            size, checksum = self._contents[name]
            self._contents[name] = size + len(content), zlib.crc32(content, checksum)

    def finish(self, summary: Summary) -> None:
        summary.tables = self._contents
        (self._folder / _SUMMARY).write_text(json.dumps(asdict(summary)))


def seal_store(folder: Path, key: str) -> None:
    """Tie a finished store to its key, so that neither an edited summary nor another store passes for it."""
    (folder / _SEAL).write_bytes(_seal(key, (folder / _SUMMARY).read_bytes()))


def _seal(key: str, summary: bytes) -> bytes:
    return f"{key} {zlib.crc32(summary)}".encode()


class Store:
    """A source's tokenised rows. Raises DamagedStoreError or OSError unless the folder holds what `key` was given."""

    def __init__(self, folder: Path, key: str, file_names: Sequence[str]) -> None:
        self._file_names = file_names
        summary = (folder / _SUMMARY).read_bytes()
        if (folder / _SEAL).read_bytes() != _seal(key, summary):
            raise DamagedStoreError(_SUMMARY)
        self.summary = Summary(**json.loads(summary))
        self._tables = {
            name: Table(folder / name, *layout, *self.summary.tables[name]) for name, layout in _TABLES.items()
        }
        self.images = StoredImages(self._tables)

    def __len__(self) -> int:
        return len(self._tables["rows"])

    def column(self, name: str) -> NDArray[np.int64]:
        return self._tables["rows"].column(_ROW_COLUMNS.index(name))

    def sequences(self, row: int) -> tuple[TokenSequence, ...]:
        return tuple(map(self._sequence, range(*self._extents("rows", row)[0])))

    def _sequence(self, index: int) -> TokenSequence:
        tokens, spans = self._extents("sequences", index)
        ids = self._tables["ids"].read(*tokens)[:, 0].astype(np.int64)
        ids = self.images.with_ids(ids)
        weights = np.zeros(len(ids), np.float32)
        for start, end, weight in self._tables["spans"].read(*spans).tolist():
            weights[int(start) : int(end)] = weight
        return TokenSequence(ids, weights)

    def _extents(self, table: str, index: int) -> list[tuple[int, int]]:
        """For each column of a table of ends, where an entry starts and ends."""
        ends = self._tables[table].read(max(0, index - 1), index + 1).T.tolist()
        return [(column[0] if index else 0, column[-1]) for column in ends]

    def prompt(self, row: int) -> Prompt:
        packed = self._tables["prompts"].read(*self._extents("prompt_ends", row)[0])
        prompt = Prompt.unpack(packed.tobytes(), self.origin(row))
        if self.images:
            prompt.conversation.images = self.images.of_turns(prompt.messages)
        return prompt

    def origin(self, row: int) -> str:
        return self.name(self._tables["rows"].read(row, row + 1)[0, -3:].tolist())

    def name(self, where: Sequence[int]) -> str:
        file, line, row = where
        return Place(line, row).within(self._file_names[file])

    def notices(self) -> list[str]:
        notices = []
        for note, (count, where, detail) in sorted(self.summary.notes.items(), key=lambda entry: entry[1][1:]):
            place = f"{self.name(where)}: {detail}" if detail else self.name(where)
            if lost := self.summary.lost_tokens.get(note):
                share = lost / (int(self.column("length").sum()) + sum(self.summary.lost_tokens.values()))
                about = "about " if self.summary.lost_is_estimate else ""
                note += f", which leaves out {about}{counted(lost, 'token')}, {share:.1%} of all"
            notices.append(worded(note, count, place))
        return notices

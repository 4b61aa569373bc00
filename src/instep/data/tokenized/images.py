"""The images of a token store: a record of each, and the state in which each file was found."""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.data.chat.segments import MaskSpan
from instep.data.images.image import MARK, Image
from instep.data.images.reader import FileState, changed_files, locate
from instep.data.schema.messages import Message
from instep.data.tokenized.table import Table

IMAGE_TABLES = {"images": ("q", 3), "image_records": ("B", 1), "image_files": ("B", 1)}
"""An image is its id, the end of its record and its tokens. A record is JSON, then the bytes unless there is a path.

Ids don't fit the table of tokens, in which an image's tokens are -1 less its number in this one.
"""


class BatchImages:
    """Writes the images of one batch of rows into its tables."""

    def __init__(self, tables: Mapping[str, "array[Any]"]) -> None:
        self._tables = tables
        self._numbers: dict[int, int] = {}
        self._places: dict[int, tuple[int, str]] = {}
        self._images: dict[int, Image] = {}

    def note(self, data_file: int, images: Mapping[int, Image], states: Sequence[FileState]) -> None:
        """Take the images that were read for a row, and the files that were tried, whether or not it will be used."""
        self._images |= images
        for state in states:
            self._tables["image_files"].frombytes(json.dumps([data_file, *state]).encode() + b"\n")
            if state.id is not None:
                self._places[state.id] = data_file, state.written

    def numbered(self, ids: "array[int]") -> "array[int]":
        """A sequence as the table of tokens holds it."""
        if ids.typecode == "i":
            return ids
        for image_id in dict.fromkeys(token for token in ids if token < 0):
            if image_id not in self._numbers:
                self._add(self._images[image_id])
        return array("i", [token if token >= 0 else -1 - self._numbers[token] for token in ids])

    def _add(self, image: Image) -> None:
        self._numbers[image.id] = len(self._numbers)
        records, place = self._tables["image_records"], self._places[image.id] if image.path else None
        records.frombytes(json.dumps([image.size, place]).encode() + b"\n" + (image.content or b""))
        self._tables["images"].extend((image.id, len(records), image.tokens))


def renumber_images(batch: Mapping[str, NDArray[Any]], written: Mapping[str, int]) -> None:
    """Make a batch's tables follow on from those that are written."""
    batch["ids"][batch["ids"] < 0] -= written["images"]
    batch["images"][:, 1] += written["image_records"]


def around_images(spans: list[MaskSpan], ids: "array[int]") -> list[MaskSpan]:
    """A loss mask in tokens, without those of images. A model is given them, and never writes them."""
    if ids.typecode == "i":
        return spans
    is_text, kept = np.asarray(ids) >= 0, []
    for start, end, weight in spans:
        edges = start + np.flatnonzero(np.diff(is_text[start:end], prepend=False, append=False))
        kept += [(first, last, weight) for first, last in edges.reshape(-1, 2).tolist()]
    return kept


class StoredImages:
    """The images of a store, by their ids."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = tables
        self.folders: Sequence[Path] = ()
        """For each of the source's files, where its paths start. The cache holds no paths, so the opener sets these."""
        self._ids, self._ends = tables["images"].column(0), tables["images"].column(1)
        self._tokens = tables["images"].column(2)
        self._order = np.argsort(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def most_tokens(self) -> int:
        """Those of the largest, or 0."""
        return int(self._tokens.max(initial=0))

    @property
    def digest(self) -> str:
        """Of their contents, in the order in which each first comes. Empty if there are none."""
        if not len(self):
            return ""
        firsts = np.sort(np.unique(self._ids, return_index=True)[1])
        digest = hashlib.sha256(self._ids[firsts].tobytes())
        in_files = [state.id for _, state in self._files() if state.id is not None]
        if len(set(in_files)) < len(in_files):  # That order does not say which files are copies of which.
            digest.update(array("q", in_files))
        return digest.hexdigest()

    def find(self, image_id: int) -> Image | None:
        place = np.searchsorted(self._ids, image_id, sorter=self._order)
        if place == len(self) or self._ids[number := self._order[place]] != image_id:
            return None
        record = self._tables["image_records"].read(self._ends[number - 1] if number else 0, self._ends[number])
        header, _, content = record.tobytes().partition(b"\n")
        (width, height), named = json.loads(header)
        path = str(locate(named[1], self.folders[named[0]])) if named else None
        return Image(image_id, (width, height), int(self._tokens[number]), path, None if named else content)

    def of_turns(self, messages: Sequence[Message]) -> dict[int, Image]:
        found = (self.find(int(image_id)) for turn in messages for image_id in MARK.findall(turn["content"]))
        return {image.id: image for image in found if image}

    def with_ids(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """A sequence from the table of tokens, with its images' ids in place of their numbers."""
        if len(self):
            ids[ids < 0] = self._ids[-1 - ids[ids < 0]]
        return ids

    def changed(self) -> list[tuple[str, int | None]]:
        """The files that were edited, added or removed since the store was built, each with its new id."""
        return changed_files([(self.folders[number], state) for number, state in self._files()])

    def _files(self) -> list[tuple[int, FileState]]:
        """Each file that was tried, in order, with the number of the data file that names it."""
        table = self._tables["image_files"]
        lines = map(json.loads, dict.fromkeys(table.read(0, len(table)).tobytes().splitlines()))
        return [(number, FileState(*state)) for number, *state in lines]

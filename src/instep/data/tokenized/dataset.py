"""Tokenised rows, with random access."""

import numpy as np
from numpy.typing import NDArray

from instep.data.prompts import Prompt
from instep.data.tokenized.sequence import TokenSequence
from instep.data.tokenized.store import Store


class Rows:
    """A tokenised dataset: a selection from the rows of several stores, numbered as if they were one."""

    def __init__(self, stores: list[Store], selection: NDArray[np.int64] | None = None) -> None:
        self._stores = stores
        self._starts = np.cumsum([0, *map(len, stores)])
        self._selection = np.arange(self._starts[-1]) if selection is None else selection
        self.lengths = self.column("length")
        """The tokens in each row, over all its sequences."""
        self.trained_counts = self.column("trained")

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> tuple[TokenSequence, ...]:
        """A row's sequences: usually one; several where a template rewrites turns; (chosen, rejected) for a pair."""
        store, row = self._locate(index)
        return store.sequences(row)

    def prompt(self, index: int) -> Prompt:
        """The row's conversation, answer and columns. Only rows that were read as prompts have them."""
        store, row = self._locate(index)
        return store.prompt(row)

    def origin(self, index: int) -> str:
        """Where the row came from, as in "chats.jsonl, line 12"."""
        store, row = self._locate(index)
        return store.origin(row)

    def column(self, name: str) -> NDArray[np.int64]:
        """One of the store's figures for each row."""
        columns = [store.column(name) for store in self._stores]
        return np.concatenate([np.empty(0, np.int64), *columns])[self._selection]

    def sources(self) -> NDArray[np.int64]:
        """The number of each row's store."""
        return np.searchsorted(self._starts, self._selection, side="right") - 1

    def first_pieces(self) -> NDArray[np.bool_]:
        """A mark on one row for each that was read: the row itself, or the first piece of a split document."""
        return self.column("piece") <= 1

    def first_with_image(self) -> int | None:
        """The first row that has an image, if any does."""
        rows = np.flatnonzero(np.array([bool(store.images) for store in self._stores], bool)[self.sources()]).tolist()
        return next((row for row in rows if any(each.ids.min() < 0 for each in self[row])), None)

    @property
    def image_tokens(self) -> int:
        """The tokens of the largest image in the rows' sources, or 0."""
        return max((store.images.most_tokens for store in self._stores), default=0)

    def take(self, indices: NDArray[np.int64]) -> "Rows":
        return Rows(self._stores, self._selection[indices])

    def _locate(self, index: int) -> tuple[Store, int]:
        number = self._selection[index]
        store = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self._stores[store], int(number - self._starts[store])

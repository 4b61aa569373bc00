"""The order of the rows, which depends on the seed alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from instep.errors import InputError
from instep.seeds import derive_seed

Row = TypeVar("Row")


def batches(
    rows: Sequence[Row], size: int, seed: int = 0, *, epochs: int | None = 1, start: int = 0, shuffle: bool = True
) -> Iterator[list[Row]]:
    """Global batches, the same on every rank. Each row comes once an epoch, whose last batch may be short.

    `epochs=None` goes on for ever. `start` skips that many batches without reading their rows, to resume.
    """
    if size < 1:
        raise InputError(f"A batch needs a size of at least 1, not {size}.")
    if not len(rows):
        return iter(())
    order = Order(len(rows), size, seed, shuffle)
    epoch, batch_in_epoch = divmod(start, order.steps_per_epoch)
    indices = order.batches(epoch * len(rows) + batch_in_epoch * size)
    count = None if epochs is None else max(0, epochs * order.steps_per_epoch - start)
    return ([rows[index] for index in batch] for batch in islice(indices, count))


@dataclass(frozen=True)
class Order:
    """The endless sequence of global batches of a dataset, shuffled anew each epoch.

    A position in it is the number of rows seen, which keeps its meaning when the batch size changes.
    """

    rows: int
    size: int
    seed: int
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.size)

    def batches(self, seen: int) -> Iterator[list[int]]:
        """The row indices of each batch that follows the first `seen` rows."""
        epoch, offset = divmod(seen, self.rows)
        while True:
            # RandomState's streams, unlike Generator's, are promised to stay as they are in later numpy releases.
            random = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
            indices = random.permutation(self.rows) if self.shuffle else np.arange(self.rows)
            for start in range(offset, self.rows, self.size):
                yield indices[start : start + self.size].tolist()
            epoch, offset = epoch + 1, 0

    def steps_until(self, epochs: float, seen: int) -> int:
        """How many steps it takes from `seen` rows to the end of that many epochs."""
        wanted = max(1, round(epochs * self.rows)) - seen
        first = min(wanted, -seen % self.rows)  # the rest of the current epoch
        whole, last = divmod(wanted - first, self.rows)
        return max(0, math.ceil(first / self.size) + whole * self.steps_per_epoch + math.ceil(last / self.size))

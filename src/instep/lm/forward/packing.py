"""Sequence packing: token sequences as one row without padding, with each shared prefix held only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from instep.devices.ops.attention import Packing

# Sharing fewer tokens than this saves less than the masked attention that it takes costs.
_SHORTEST_SHARED = 8


@dataclass(frozen=True)
class PackedRow:
    """Several sequences as one row of token ids, with each token's position in its own sequence."""

    ids: np.ndarray
    positions: np.ndarray
    packing: Packing
    places: list[np.ndarray]
    """For each sequence, where in the row each of its tokens is."""


def pack(sequences: Sequence[np.ndarray], *, share: bool, round_size: Callable[[int], int]) -> PackedRow:
    """Pack sequences into a row. A shared prefix may be a system prompt, two answers' prompt, or earlier turns."""
    # In sorted order, the sequence that shares most with another is the one just before it.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tolist() if share else index)
    places = [np.empty(0, np.int64)] * len(sequences)
    pieces, contexts = [], []
    total = 0
    for previous, index in zip([order[0], *order], order, strict=False):
        ids = sequences[index]
        shared = _shared_length(ids, sequences[previous]) if share and previous != index else 0
        places[index] = np.concatenate([places[previous][:shared], np.arange(total, total + len(ids) - shared)])
        if shared < len(ids):
            pieces.append(ids[shared:])
            contexts.append(places[index])
            total += len(ids) - shared

    if padding := round_size(total) - total:
        pieces.append(np.zeros(padding, np.int64))
        contexts.append(np.arange(total, total + padding))
    packing = Packing(tuple(map(len, pieces)), tuple(contexts))
    positions = packing.positions.copy()
    positions[total:] = 0  # padding may be longer than the model has positions
    return PackedRow(np.concatenate(pieces).astype(np.int64), positions, packing, places)


def packed_length(sequences: Sequence[np.ndarray], *, share: bool) -> int:
    """The length of the row that `pack` makes, before any padding."""
    ordered = sorted(sequences, key=np.ndarray.tolist) if share else []
    return sum(map(len, sequences)) - sum(_shared_length(*pair) for pair in pairwise(ordered))


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= _SHORTEST_SHARED else 0

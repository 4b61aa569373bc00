"""The order in which a recurrence passes through a packed row. Shared prefixes make the row a forest."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import Packing, Send


def predecessors(packing: Packing) -> np.ndarray:
    """For each token, where in the row the one before it in its sequence is, or -1. A last -1 makes that repeatable."""
    before = np.append(np.arange(-1, packing.bounds[-1] - 1), -1)
    for start, length, context in zip(packing.bounds, packing.lengths, packing.contexts, strict=False):
        before[start] = context[-length - 1] if len(context) > length else -1
    return before


@dataclass(frozen=True)
class Wave:
    """Pieces of the row that can run side by side. Each starts from the final state of a piece of the wave before."""

    starts: np.ndarray
    ends: np.ndarray
    continued: int
    """How many pieces the next wave goes on from. They come first."""
    parents: Tensor | None
    """For each piece, the one that it continues. None if they are the continued ones in order, or there are none."""
    closes: np.ndarray
    """The pieces that end a segment."""

    def initial(self, before: Tensor | None) -> Tensor | None:
        """The pieces' initial states, given the final ones of the wave before."""
        if before is None:
            return None
        if self.parents is not None:
            return before.index_select(0, self.parents)
        return before if len(before) == len(self.starts) else before[: len(self.starts)]


def waves(packing: Packing, send: Send, longest: int | None = None) -> list[Wave]:
    """Cut the row where a segment ends, where another branches off, and into pieces of at most `longest` tokens."""
    before = predecessors(packing)
    cuts = np.union1d(packing.bounds, before[packing.bounds[:-1]] + 1)
    starts = np.concatenate([np.arange(start, end, longest or end) for start, end in pairwise(cuts)])
    ends = np.append(starts[1:], cuts[-1])
    parents = np.searchsorted(starts, before[starts], side="right") - 1
    depths, heights = np.zeros((2, len(starts)), np.int64)
    children = np.flatnonzero(parents >= 0)
    for piece in children:
        depths[piece] = depths[parents[piece]] + 1
    for piece in children[::-1]:
        heights[parents[piece]] = max(heights[parents[piece]], heights[piece] + 1)

    found: list[Wave] = []
    numbers = np.zeros(len(starts), np.int64)
    for pieces in np.split(np.lexsort((-heights, depths)), np.cumsum(np.bincount(depths))[:-1]):
        numbers[pieces] = np.arange(len(pieces))
        sources = numbers[parents[pieces]]
        in_order = not found or np.array_equal(sources, numbers[pieces])
        found.append(
            Wave(
                starts[pieces],
                ends[pieces],
                continued=int(np.count_nonzero(heights[pieces])),
                parents=None if in_order else send(torch.from_numpy(sources)),
                closes=np.flatnonzero(np.isin(ends[pieces], packing.bounds)),
            )
        )
    return found


class FinalStates:
    """Picks the states after some tokens, each the last of a segment, from those that the waves end with."""

    def __init__(self, waves: list[Wave], last_tokens: np.ndarray, send: Send) -> None:
        self._closes = [send(torch.from_numpy(wave.closes)) if len(wave.closes) else None for wave in waves]
        closed = np.concatenate([wave.ends[wave.closes] - 1 for wave in waves])
        order = np.argsort(closed)
        self._wanted = send(torch.from_numpy(order[np.searchsorted(closed[order], last_tokens)]))
        self._found: list[Tensor] = []

    def note(self, wave: int, states: Tensor) -> None:
        if (closes := self._closes[wave]) is not None:
            self._found.append(states.index_select(0, closes))

    def take(self) -> Tensor:
        """The wanted states of the scan that has just run."""
        found, self._found = self._found, []
        return torch.cat(found).index_select(0, self._wanted)

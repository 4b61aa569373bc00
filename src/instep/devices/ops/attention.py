"""Causal attention over one packed row of segments, none of which sees its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Send = Callable[[Tensor], Tensor]
"""Copies a host tensor to the device."""


@dataclass(frozen=True)
class Packing:
    """The segments of a packed row. A segment may continue earlier tokens, such as a shared prompt."""

    lengths: tuple[int, ...]
    """The tokens of each segment."""
    contexts: tuple[np.ndarray, ...]
    """For each segment, where in the row its whole sequence lies: the tokens that it continues, then its own."""

    @cached_property
    def positions(self) -> np.ndarray:
        """Each token's position in its own sequence."""
        spans = zip(self.lengths, map(len, self.contexts), strict=True)
        return np.concatenate([np.arange(end - length, end) for length, end in spans])

    @cached_property
    def shares_tokens(self) -> bool:
        return sum(map(len, self.contexts)) > sum(self.lengths)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where in the row each segment starts, and where the last one ends."""
        return np.cumsum([0, *self.lengths])

    @cached_property
    def links(self) -> np.ndarray:
        """The contexts as ranges of the row: one line for each segment and each run of keys that it continues or holds.

        A line is (first query, end of queries, first key, end of keys, shift), and its keys lie within one segment.
        The row's token i comes `i - j + shift` positions after its token j.
        """
        keys = np.concatenate(self.contexts)
        context_bounds = np.cumsum([0, *map(len, self.contexts)])
        starts_segment = np.zeros(self.bounds[-1] + 1, bool)
        starts_segment[self.bounds] = True
        starts_run = starts_segment[keys] | (np.diff(keys, prepend=-2) != 1)
        starts_run[context_bounds[:-1]] = True
        runs = np.flatnonzero(starts_run)
        segments = np.searchsorted(context_bounds, runs, side="right") - 1
        first, end = self.bounds[segments], self.bounds[segments + 1]
        shift = (context_bounds[segments + 1] - end) - (runs - keys[runs])
        return np.column_stack([first, end, keys[runs], keys[runs] + np.diff(runs, append=len(keys)), shift])

    def chunked(self, size: int) -> "Packing":
        """The same row for chunked attention, under which a sequence starts afresh every `size` positions."""
        lengths, contexts = [], []
        for length, context in zip(self.lengths, self.contexts, strict=True):
            first = len(context) - length
            for start in range(first - first % size, len(context), size):
                contexts.append(context[start : start + size])
                lengths.append(len(contexts[-1]) - max(0, first - start))
        return Packing(tuple(lengths), tuple(contexts))


class Attention(Protocol):
    """An attention kernel for one packed row. It is made once a micro-batch, and called by every layer."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From (1, heads, tokens, head_dim) to (1, tokens, heads, value_dim). Keys and values may have fewer heads.

        A token sees the last `window` positions, its own among them. `sinks` has a score for each head, which takes
        its share of the softmax and has no value.
        """


def visible_keys(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """(queries, keys): whether each query sees each key, under causal attention with a sliding window."""
    distance = query_positions[:, None] - key_positions[None, :]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """An additive mask. torch would convert a boolean one on every call, and keep each copy for backward."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, float("-inf"))


def attend(query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    """Attention under a mask, for the few queries of a decode step: a soft cap builds all their scores."""
    if soft_cap is None:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        scores = torch.tanh(query @ key.transpose(2, 3) * (scale / soft_cap)) * soft_cap + mask
        output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
    return output.transpose(1, 2)

"""Portable kernels for decode steps, which hold one new token for each of many rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import additive_mask, attend, visible_keys

DecodeStep = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class CachePositions:
    """The rows' positions in the KV cache at one decode step. Row i has slot i."""

    positions: Tensor
    """The position of each row's new token, on the device."""
    span: int
    """The length of the KV cache that is read, which is more than any position."""
    origins: np.ndarray
    """(rows, 2): a slot that begins with the same tokens as this row, and how many those are."""


class CachedAttention:
    """Attention over the KV cache, as one masked call for all rows. Made once a decode step; every layer calls it."""

    def __init__(self, places: CachePositions) -> None:
        self._span = places.span
        self._positions = places.positions
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
    ) -> Tensor:
        """Store the new key and value, and attend. From (1, heads, rows, head_dim) to (1, rows, heads, head_dim).

        keys, values: the KV cache, as (slots, heads, length, head_dim).
        """
        _, heads, rows, head_dim = query.shape
        keys, values = self._store(keys, key), self._store(values, value)
        # The heads that share keys stand where a row's queries would, so each key is read once.
        queries = query.transpose(0, 2).reshape(rows, key.shape[1], -1, head_dim).to(keys.dtype)
        output = attend(queries, keys, values, mask=self._mask(window, keys.dtype), scale=scale, soft_cap=soft_cap)
        return output.transpose(1, 2).reshape(1, rows, heads, -1).to(value.dtype)

    def _store(self, stored: Tensor, new: Tensor) -> Tensor:
        new = new.transpose(0, 2).to(stored.dtype)
        return stored[: len(new), :, : self._span].scatter_(2, self._positions.view(-1, 1, 1, 1).expand(new.shape), new)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            visible = visible_keys(self._positions, torch.arange(self._span, device=self._positions.device), window)
            self._masks[window] = additive_mask(visible, dtype)[:, None, None]
        return self._masks[window]


class Decoding:
    """A device's kernels for decode steps. These defaults work on any device."""

    replays = False
    """Whether `repeatable` gains anything, so that decode steps should keep their shapes."""

    def cache_dtype(self, value: Tensor) -> torch.dtype:
        return value.dtype

    def attention(self, places: CachePositions) -> CachedAttention:
        return CachedAttention(places)

    def repeatable(self, run: DecodeStep) -> DecodeStep:
        """A faster form of `run`, whose calls must differ only in their input's values. A result lasts one call."""
        return run

"""Kernels for decoding, where a pass holds one new token for each of many rows. These work on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Places:
    """Where the rows of a pass stand. Row i has slot i of the cache."""

    positions: Tensor
    """Of the new tokens, on the device."""
    span: int
    """More than any position."""
    origins: np.ndarray
    """(rows, 2): a slot that begins with the same tokens as this row, and how many those are."""


class CachedAttention(Protocol):
    """Made once a pass, and called by every layer."""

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
        """Store the new key and value, and attend. From (1, heads, rows, width) to (1, rows, heads, width).

        keys, values: the cache, as (slots, heads, length, width).
        """


class Decoding:
    replays = False
    """Whether `repeatable` gains anything, so that passes should keep their shapes."""

    def cache_dtype(self, value: Tensor) -> torch.dtype:
        return value.dtype

    def attention(self, places: Places) -> CachedAttention:
        return MaskedCachedAttention(places)

    def repeatable(self, run: Layer) -> Layer:
        """For a pass that does the same on every call, but for the values of its input. A result lasts one call."""
        return run


class MaskedCachedAttention:
    """All rows in one call."""

    def __init__(self, places: Places) -> None:
        self._span, self._positions = places.span, places.positions.view(-1, 1, 1, 1)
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
        _, heads, rows, width = query.shape
        keys, values = self._store(keys, key), self._store(values, value)
        # The heads that share keys stand where a row's queries would, so each key is read once.
        queries = query.transpose(0, 2).reshape(rows, key.shape[1], -1, width).to(keys.dtype)
        mask = self._mask(window, keys.dtype)
        if soft_cap is None:
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            scores = torch.tanh(queries @ keys.transpose(2, 3) * (scale / soft_cap)) * soft_cap + mask
            output = scores.softmax(dim=-1, dtype=torch.float32).to(values.dtype) @ values
        return output.reshape(1, rows, heads, -1).to(value.dtype)

    def _store(self, stored: Tensor, new: Tensor) -> Tensor:
        new = new.transpose(0, 2).to(stored.dtype)
        return stored[: len(new), :, : self._span].scatter_(2, self._positions.expand(new.shape), new)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            distance = self._positions - torch.arange(self._span, device=self._positions.device)
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, float("-inf"))
        return self._masks[window]

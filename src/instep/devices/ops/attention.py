"""Causal attention over one packed row of segments, none of which sees its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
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


class Attention(Protocol):
    """An attention kernel for one packed row. It is made once a micro-batch, and called by every layer."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim). Keys and values may have fewer heads.

        A token sees the last `window` positions, its own among them.
        """


class SegmentAttention:
    """Attention with one SDPA call a segment, so no work is spent between segments."""

    def __init__(self, packing: Packing, device: torch.device, send: Send | None = None) -> None:
        self._packing = packing
        self._send = send or (lambda tensor: tensor.to(device))
        self._device = device
        self._context_lengths = [len(context) for context in packing.contexts]
        self._gather = self._send(torch.from_numpy(np.concatenate(packing.contexts))) if packing.shares_tokens else None
        self._masks: dict[tuple[int, int, int | None, torch.dtype], Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        dtype = query.dtype
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        if self._device.type == "cpu":  # its half-precision attention is slower than converting, above all backward
            query, key, value = query.float(), key.float(), value.float()
        if self._gather is not None:
            key, value = key.index_select(1, self._gather), value.index_select(1, self._gather)
        # One split, not many slices: the backward of each slice would fill a tensor as long as the row.
        segments = zip(
            query.split(list(self._packing.lengths), dim=1),
            key.split(self._context_lengths, dim=1),
            value.split(self._context_lengths, dim=1),
            strict=True,
        )
        outputs = []
        for queries, keys, values in segments:
            length, context = queries.shape[1], keys.shape[1]
            plain = length == context and soft_cap is None and (window is None or context <= window)
            mask = None if plain else self._mask(length, context, window, queries.dtype)
            heads = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
            outputs.append(attend(*heads, mask=mask, scale=scale, soft_cap=soft_cap))
        return torch.cat(outputs, dim=1).to(dtype)

    def _mask(self, length: int, context: int, window: int | None, dtype: torch.dtype) -> Tensor:
        key = (length, context, window, dtype)
        if key not in self._masks:
            positions = torch.arange(context, device=self._device)
            self._masks[key] = additive_mask(visible_keys(positions[context - length :], positions, window), dtype)
        return self._masks[key]


class MaskedAttention:
    """Attention with one masked SDPA call for the whole row, whose shapes depend on nothing but the row's length."""

    def __init__(self, packing: Packing, device: torch.device, send: Send | None = None) -> None:
        send = send or (lambda tensor: tensor.to(device))
        bounds = np.cumsum([0, *packing.lengths])
        same_sequence = np.zeros((bounds[-1], bounds[-1]), dtype=bool)
        for (start, end), context in zip(pairwise(bounds), packing.contexts, strict=True):
            same_sequence[start:end, context] = True
        self._same_sequence = send(torch.from_numpy(same_sequence))
        self._positions = send(torch.from_numpy(packing.positions))
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        if (window, query.dtype) not in self._masks:
            visible = self._same_sequence & visible_keys(self._positions, self._positions, window)
            self._masks[window, query.dtype] = additive_mask(visible, query.dtype)
        return attend(query, key, value, mask=self._masks[window, query.dtype], scale=scale, soft_cap=soft_cap)


def visible_keys(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """(queries, keys): whether each query sees each key, under causal attention with a sliding window."""
    distance = query_positions[:, None] - key_positions[None, :]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """An additive mask. torch would convert a boolean one on every call, and keep each copy for backward."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, float("-inf"))


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, scale: float, soft_cap: float | None
) -> Tensor:
    """Attention under a mask. No mask means plain causal attention, so a soft cap needs one."""
    repeats = query.shape[1] // key.shape[1]
    # Accelerators' masked kernels take no grouped heads, and would leave the call to one that builds all scores.
    if repeats > 1 and (soft_cap is not None or (mask is not None and query.device.type != "cpu")):
        key, value = (tensor[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for tensor in (key, value))
    if soft_cap is None or mask is None:
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )
    else:
        scores = torch.tanh(query @ key.transpose(2, 3) * (scale / soft_cap)) * soft_cap + mask
        output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
    return output.transpose(1, 2)

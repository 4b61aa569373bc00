"""Attention over a packed row from torch's own operators, for any device.

SDPA takes what its fused kernels can, and the blockwise kernel the rest. Neither keeps scores, repeated key heads or
copies of a shared prefix for backward.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from instep.devices.ops.attention import Packing, Send, additive_mask, visible_keys
from instep.devices.ops.flash_attention import BlockwiseKernel, Scoring, Tile, flash_attention

_TILE_QUERIES, _TILE_KEYS = 128, 1024
_FIXED_TILE = 512
_MASKED_QUERIES = 1024
"""The most queries in a masked call, so that a mask grows only with the length of the context."""


class SegmentAttention:
    """Attention with one SDPA call a segment, so no work is spent between segments."""

    def __init__(self, packing: Packing, device: torch.device, send: Send | None = None) -> None:
        self._packing, self._device = packing, device
        self._send = send or (lambda tensor: tensor.to(device))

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
        packing, scoring = self._packing, Scoring(scale, window, soft_cap)
        if _is_beyond_sdpa(key, value, soft_cap, sinks):
            return flash_attention(blockwise_kernel(packing, self._device), query, key, value, scoring, sinks)
        # The CPU's half-precision attention is slower than converting, above all backward.
        dtype = torch.float32 if self._device.type == "cpu" else value.dtype
        heads = [tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value)]
        if packing.shares_tokens or (window is not None and max(packing.lengths) > window):
            out = _Recomputed.apply(self, scoring, *heads)
        else:
            # One split, not many slices: the backward of each slice would fill a tensor as long as the row.
            segments = zip(*(tensor.split(list(packing.lengths)) for tensor in heads), strict=True)
            out = torch.cat([_sdpa(queries, keys, values, None, scale) for queries, keys, values in segments])
        return out[None].to(value.dtype)

    def pieces(self, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Runs of queries, each with the indices of the keys that it sees and the mask that it needs, if any."""
        for (first, end), context in zip(pairwise(self._packing.bounds.tolist()), self._contexts, strict=True):
            if end - first == len(context) <= (window or len(context)):
                yield slice(first, end), context, None
                continue
            for start in range(first, end, _MASKED_QUERIES):
                stop = min(end, start + _MASKED_QUERIES)
                position = len(context) - (end - start)
                keys = context[max(0, position + 1 - window) if window else 0 : position + stop - start]
                positions = torch.arange(len(keys), device=self._device)
                yield (
                    slice(start, stop),
                    keys,
                    additive_mask(visible_keys(positions[start - stop :], positions, window), dtype),
                )

    @cached_property
    def _contexts(self) -> tuple[Tensor, ...]:
        contexts = self._packing.contexts
        return self._send(torch.from_numpy(np.concatenate(contexts))).split([len(context) for context in contexts])


class _Recomputed(torch.autograd.Function):
    """SDPA on gathered keys under masks. Backward makes both again, where autograd would keep them for every layer."""

    @staticmethod
    def forward(ctx: Any, row: SegmentAttention, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.row, ctx.scoring = row, scoring
        ctx.save_for_backward(query, key, value)
        out = query.new_empty(query.shape)
        for queries, keys, mask in row.pieces(scoring.window, query.dtype):
            out[queries] = _sdpa(
                query[queries], key.index_select(0, keys), value.index_select(0, keys), mask, scoring.scale
            )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (tensor.detach() for tensor in ctx.saved_tensors)
        by_query = query.new_empty(query.shape)
        by_key, by_value = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value))
        for queries, keys, mask in ctx.row.pieces(ctx.scoring.window, query.dtype):
            heads = query[queries], key.index_select(0, keys), value.index_select(0, keys)
            with torch.enable_grad():
                own_query, own_key, own_value = (tensor.requires_grad_() for tensor in heads)
                out = _sdpa(own_query, own_key, own_value, mask, ctx.scoring.scale)
            by_query[queries], by_keys, by_values = torch.autograd.grad(out, heads, upstream[queries])
            by_key.index_add_(0, keys, by_keys.float())
            by_value.index_add_(0, keys, by_values.float())
        return None, None, by_query, by_key.to(key.dtype), by_value.to(value.dtype)


class MaskedAttention:
    """Attention with one masked SDPA call for the whole row, whose shapes depend on nothing but the row's length."""

    def __init__(self, packing: Packing, device: torch.device, send: Send | None = None) -> None:
        send = send or (lambda tensor: tensor.to(device))
        same_sequence = np.zeros((packing.bounds[-1], packing.bounds[-1]), dtype=bool)
        for (start, end), context in zip(pairwise(packing.bounds), packing.contexts, strict=True):
            same_sequence[start:end, context] = True
        self._same_sequence = send(torch.from_numpy(same_sequence))
        self._positions = send(torch.from_numpy(packing.positions))
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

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
        if _is_beyond_sdpa(key, value, soft_cap, sinks):
            return flash_attention(
                BlockwiseKernel(self._tiles), query, key, value, Scoring(scale, window, soft_cap), sinks
            )
        dtype = value.dtype
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = additive_mask(self._visible(slice(None), slice(None), window), dtype)
        queries, keys, values = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
        return _sdpa(queries, keys, values, self._masks[window, dtype], scale)[None]

    def _visible(self, queries: slice, keys: slice, window: int | None) -> Tensor:
        return self._same_sequence[queries, keys] & visible_keys(
            self._positions[queries], self._positions[keys], window
        )

    def _tiles(self, window: int | None) -> Iterator[Tile]:
        blocks = [slice(start, start + _FIXED_TILE) for start in range(0, len(self._positions), _FIXED_TILE)]
        for index, queries in enumerate(blocks):
            for keys in blocks[: index + 1]:
                yield Tile(queries, keys, self._visible(queries, keys, window))


def blockwise_kernel(packing: Packing, device: torch.device) -> BlockwiseKernel:
    """The blockwise kernel, on tiles that read each context in place."""
    return BlockwiseKernel(partial(_linked_tiles, packing, device))


def _linked_tiles(packing: Packing, device: torch.device, window: int | None) -> Iterator[Tile]:
    reach = window or int(packing.bounds[-1])
    for first_query, end_query, first_key, end_key, shift in packing.links.tolist():
        for first in range(first_query, end_query, _TILE_QUERIES):
            end = min(end_query, first + _TILE_QUERIES)
            seen = range(max(first_key, first + shift + 1 - reach), min(end_key, end + shift))
            for start in seen[::_TILE_KEYS]:
                stop = min(seen.stop, start + _TILE_KEYS)
                visible = None
                if first + shift < stop - 1 or end + shift - start > reach:
                    queries = torch.arange(first + shift, end + shift, device=device)
                    visible = visible_keys(queries, torch.arange(start, stop, device=device), window)
                yield Tile(slice(first, end), slice(start, stop), visible)


def _is_beyond_sdpa(key: Tensor, value: Tensor, soft_cap: float | None, sinks: Tensor | None) -> bool:
    return soft_cap is not None or sinks is not None or key.shape[3] != value.shape[3]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """On (tokens, heads, head_dim), and causal where there is no mask.

    Key heads are the batch, and are broadcast over their groups without a copy. Under `enable_gqa`, a mask or fp32
    would leave the call to the kernel that builds all scores.
    """
    query = query.unflatten(1, (key.shape[1], -1))
    key, value = (tensor[:, :, None].expand(-1, -1, query.shape[2], -1) for tensor in (key, value))
    query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return out.permute(2, 0, 1, 3).flatten(1, 2)

"""Attention over a packed row through the CPU's compiled kernel: one call for all segments, forward and backward."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.cpu.native import Native, heads_fields, readable
from instep.devices.ops.attention import Attention, Packing
from instep.devices.ops.first_order import first_order_only
from instep.devices.ops.flash_attention import add_sinks, sinks_gradient

# A long segment goes to the threads in pieces, since it may have fewer key heads than there are threads.
_LONGEST_PIECE = 256


class CompiledAttention:
    """The compiled `Attention` kernel for one packed row."""

    def __init__(self, native: Native, packing: Packing, fallback: Attention) -> None:
        """`fallback` takes what the kernel can't: a soft cap, or values that are wider than the keys."""
        self.native, self._fallback = native, fallback
        self._tokens = sum(packing.lengths)
        pieces = []
        first = start = 0
        for length, context in zip(packing.lengths, map(len, packing.contexts), strict=True):
            if context < length:
                raise ValueError("A segment's context must hold its own tokens.")
            for at in range(0, length, _LONGEST_PIECE):
                end = min(length, at + _LONGEST_PIECE)
                pieces.append((first + at, end - at, start, context - length + end))
            first, start = first + length, start + context
        # The costliest first, so that no thread is left alone with one at the end.
        self._pieces = np.array(sorted(pieces, key=lambda piece: -piece[1] * piece[3]), np.int64)
        self._contexts = np.concatenate(packing.contexts).astype(np.int64)
        if not 0 <= self._contexts.min() <= self._contexts.max() < self._tokens:
            raise ValueError("A segment's context lies outside the row.")
        longest = int(self._pieces[:, 3].max())
        self._layout = self._pieces.ctypes.data, self._contexts.ctypes.data, len(pieces), longest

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
        heads, head_dim, value_dim = key.shape[1], query.shape[3], value.shape[3]
        if value_dim < head_dim:  # as in latent attention
            padded = F.pad(value, (0, head_dim - value_dim))
            return self(query, key, padded, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks)[..., :value_dim]
        inputs = query, key, value
        if query.dtype in (torch.float16, torch.bfloat16) and not self.native.takes(*inputs):
            inputs = query.float(), key.float(), value.float()
        if not (
            self.native.takes(*inputs)
            and soft_cap is None
            and scale > 0
            and key.shape == value.shape == (1, heads, self._tokens, head_dim)
            and query.shape == (1, query.shape[1] // heads * heads, self._tokens, head_dim)
        ):
            return self._fallback(query, key, value, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks)
        return _Attend.apply(self, *map(readable, inputs), sinks, max(0, window or 0), float(scale)).to(query.dtype)

    def fields(
        self, out: Tensor, log_sums: Tensor, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float
    ) -> tuple[float, ...]:
        """The struct `PackedAttention`."""
        sizes = key.shape[1], query.shape[1] // key.shape[1], query.shape[3]
        inputs = *heads_fields(query), *heads_fields(key), *heads_fields(value)
        return out.data_ptr(), log_sums.data_ptr(), *inputs, *self._layout, *sizes, window, scale


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        row: CompiledAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        *settings: Any,
    ) -> Tensor:
        _, heads, tokens, head_dim = query.shape
        out = query.new_empty(1, tokens, heads, head_dim)
        log_sums = query.new_empty(tokens, heads, dtype=torch.float32)
        fields = row.fields(out, log_sums, query, key, value, *settings)
        row.native.run("attend", query.dtype, row.native.parts(4 * query.numel()), *fields)
        if sinks is not None:
            add_sinks(out[0], log_sums.T, sinks)
        ctx.row, ctx.settings = row, settings
        ctx.save_for_backward(out, log_sums, query, key, value, sinks)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        native = ctx.row.native
        out, log_sums, query, key, value, sinks = ctx.saved_tensors
        by_sinks = sinks_gradient(upstream[0], out[0], log_sums.T, sinks) if ctx.needs_input_grad[4] else None
        upstream = readable(upstream.transpose(1, 2))
        _, heads, tokens, head_dim = key.shape
        turns = out.new_zeros(heads, dtype=torch.int64)
        by_query = torch.empty_like(out)
        by_key, by_value = out.new_zeros(2, 1, tokens, heads, head_dim, dtype=torch.float32)
        results = (tensor.data_ptr() for tensor in (by_query, by_key, by_value, turns))
        fields = *ctx.row.fields(out, log_sums, query, key, value, *ctx.settings), *heads_fields(upstream), *results
        native.run("attend_backward", out.dtype, native.parts(4 * out.numel()), *fields)
        return None, by_query.transpose(1, 2), by_key.transpose(1, 2), by_value.transpose(1, 2), by_sinks, None, None

"""Attention over the KV cache through the CPU's compiled kernel."""

import numpy as np
import torch
from torch import Tensor

from instep.devices.cpu.native import Native, heads_fields, readable
from instep.devices.ops.decoding import CachedAttention, CachePositions, Decoding


class CompiledDecoding(Decoding):
    """The CPU's compiled kernels for decode steps."""

    def __init__(self, native: Native) -> None:
        self._native = native

    def cache_dtype(self, value: Tensor) -> torch.dtype:
        """fp32 unless the kernel takes these heads, since torch's half-precision attention is slow on the CPU."""
        return value.dtype if _suits(self._native, value) else torch.float32

    def attention(self, places: CachePositions) -> CachedAttention:
        return _CompiledAttention(self._native, places)


def _suits(native: Native, heads: Tensor) -> bool:
    return native.takes(heads) and heads.shape[3] * heads.itemsize % native.vector_bytes == 0


class _CompiledAttention(CachedAttention):
    """Attention in which each row reads only its own length, and rows that share a prompt read it from one slot."""

    def __init__(self, native: Native, places: CachePositions) -> None:
        super().__init__(places)
        self._native = native
        self._places = np.ascontiguousarray(np.column_stack([places.positions.numpy(), places.origins]), np.int64)
        positions, slots, shared = self._places.T
        if self._places.min() < 0 or positions.max() >= places.span or slots.max() >= len(slots):
            raise ValueError("A row's position lies outside the KV cache.")
        if (shared > np.minimum(positions, positions[slots])).any():
            raise ValueError("A row shares tokens that are not in the KV cache yet.")
        self._address = self._places.ctypes.data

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
        slots, heads, length, head_dim = keys.shape
        rows = len(self._places)
        group = query.shape[1] // heads
        if not (
            _suits(self._native, keys)
            and query.shape == (1, heads * group, rows, head_dim)
            and key.shape == value.shape == (1, heads, rows, head_dim)
            and (values.shape, values.dtype) == (keys.shape, keys.dtype)
            and keys.is_contiguous()
            and values.is_contiguous()
            and rows <= slots
            and self._span <= length
        ):
            return super().__call__(query, key, value, keys, values, scale=scale, window=window, soft_cap=soft_cap)
        new_query, new_key, new_value = (readable(new.to(keys.dtype)) for new in (query, key, value))
        out = keys.new_empty((1, rows, heads * group, head_dim))
        self._native.run(
            "attend_cached",
            keys.dtype,
            self._native.parts(out.numel() * self._span),
            *(out.data_ptr(), *heads_fields(new_query), *heads_fields(new_key), *heads_fields(new_value)),
            *(keys.data_ptr(), values.data_ptr(), self._address),
            *(rows, heads, group, head_dim, length, window or 0),
            *(float(scale), float(soft_cap or 0)),
        )
        return out.to(value.dtype)

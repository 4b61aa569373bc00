"""Attention over a cache through the CPU's compiled kernel."""

import numpy as np
import torch
from torch import Tensor

from instep.devices.cpu.native import Native, heads_fields, readable
from instep.devices.ops.decoding import CachedAttention, Decoding, MaskedCachedAttention, Places


class CompiledDecoding(Decoding):
    def __init__(self, native: Native) -> None:
        self._native = native

    def cache_dtype(self, value: Tensor) -> torch.dtype:
        """torch's half-precision attention is slow on the CPU."""
        return value.dtype if _suits(self._native, value) else torch.float32

    def attention(self, places: Places) -> CachedAttention:
        return _CompiledAttention(self._native, places)


def _suits(native: Native, heads: Tensor) -> bool:
    return native.takes(heads) and heads.shape[3] * heads.itemsize % native.vector_bytes == 0


class _CompiledAttention:
    """Each row reads only as far as it has come, and a group's rows all read their prompt from one slot."""

    def __init__(self, native: Native, places: Places) -> None:
        self._native, self._span, self._general = native, places.span, MaskedCachedAttention(places)
        self._places = np.ascontiguousarray(np.column_stack([places.positions.numpy(), places.origins]), np.int64)
        positions, slots, shared = self._places.T
        if self._places.min() < 0 or positions.max() >= places.span or slots.max() >= len(slots):
            raise ValueError("A row's place lies outside the cache.")
        if (shared > np.minimum(positions, positions[slots])).any():
            raise ValueError("A row shares tokens that are not in the cache yet.")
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
        (slots, heads, length, width), rows, native = keys.shape, len(self._places), self._native
        group, dtype = query.shape[1] // heads, value.dtype
        if not (
            _suits(native, keys)
            and query.shape == (1, heads * group, rows, width)
            and key.shape == value.shape == (1, heads, rows, width)
            and (values.shape, values.dtype) == (keys.shape, keys.dtype)
            and keys.is_contiguous()
            and values.is_contiguous()
            and rows <= slots
            and self._span <= length
        ):
            return self._general(query, key, value, keys, values, scale=scale, window=window, soft_cap=soft_cap)
        query, key, value = (readable(new.to(keys.dtype)) for new in (query, key, value))
        out = keys.new_empty((1, rows, heads * group, width))
        native.run(
            "attend_cached",
            keys.dtype,
            native.parts(out.numel() * self._span),
            *(out.data_ptr(), *heads_fields(query), *heads_fields(key), *heads_fields(value)),
            *(keys.data_ptr(), values.data_ptr(), self._address),
            *(rows, heads, group, width, length, window or 0),
            *(float(scale), float(soft_cap or 0)),
        )
        return out.to(dtype)

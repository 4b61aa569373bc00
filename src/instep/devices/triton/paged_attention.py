"""Attention over the paged KV cache, for one new token a row.

One program serves all the query heads that share a key head, so each key is read once, and only up to the row's
length. Few rows would leave most of the chip idle, so their lengths are split among programs whose results are merged.

The kernels find the cache through a small tensor of addresses. So a captured graph outlives the cache's memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.paged_attention import PAGE, PagedLayer, PageTable

_PROGRAMS = 512
"""Enough to fill the largest chips, which run about four on each of their processors."""
_MOST_SPLITS = 32
_HEADS_A_PROGRAM = 16
"""The fewest rows that a matrix instruction takes."""
_TILE_BYTES = 16384
"""Of the keys that a program loads at once."""
_LOWEST = tl.constexpr(-1e30)
"""In place of minus infinity, whose difference from itself is NaN."""


class TritonLayer(PagedLayer):
    """A layer whose pages are read in place."""

    least_width = 128

    def __init__(self, key: Tensor, value: Tensor, programs: int = _PROGRAMS) -> None:
        super().__init__(key, value)
        self._programs = programs
        with torch.inference_mode(False):
            self._where = torch.zeros(3, dtype=torch.int64, device=key.device)

    def resize(self, pages: int) -> None:
        super().resize(pages)
        self._where.copy_(torch.tensor(super().addresses()))

    def addresses(self) -> tuple[int, ...]:
        return ()

    def attend(
        self,
        table: PageTable,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        query, key, value = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key, value))
        _, heads, rows, key_size = query.shape
        _, kv_heads, _, value_size = value.shape
        entries, dtype = table.entries.contiguous(), self.keys.dtype
        padded_key, padded_value = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
        sizes = key_size, value_size, padded_key, padded_value
        out = query.new_empty((1, rows, heads, value_size), dtype=dtype)
        strides = (*key.stride()[1:3], *value.stride()[1:3])
        _store[rows, kv_heads](key, value, self._where, entries, entries.stride(0), *strides, *sizes, num_warps=1)

        programs = rows * kv_heads * triton.cdiv(heads // kv_heads, _HEADS_A_PROGRAM)
        splits = max(1, min(_MOST_SPLITS, self._programs // programs))
        parts = totals = out
        if splits > 1:
            parts = query.new_empty((rows * heads, splits, value_size), dtype=torch.float32)
            totals = query.new_empty((rows * heads, splits), dtype=torch.float32)
        tile = max(16, min(64, _TILE_BYTES // (max(padded_key, padded_value) * dtype.itemsize)))
        _attend[programs, splits](
            *(query, self._where, entries, None if sinks is None else sinks.contiguous(), out, parts, totals),
            *(entries.stride(0), query.stride(1), query.stride(2), window or 0, float(scale), float(soft_cap or 0)),
            *(kv_heads, heads // kv_heads, *sizes, _HEADS_A_PROGRAM, tile, PAGE, splits > 1),
            num_warps=4 if padded_key * dtype.itemsize <= 512 else 8,
            num_stages=3 if padded_key * dtype.itemsize <= 512 else 1,
        )
        if splits > 1:
            _merge[(rows * heads,)](parts, totals, out, splits, value_size, padded_value, _MOST_SPLITS)
        return out


@triton.jit
def _head_start(where, which: tl.constexpr, head, SIZE: tl.constexpr, dtype: tl.constexpr):
    """Where a head's keys (0) or values (1) begin."""
    start = tl.multiple_of(tl.load(where + which).to(tl.pointer_type(dtype)), 16)
    return start + head * tl.load(where + 2) * SIZE


@triton.jit(do_not_specialize=["entry_stride", "key_head_stride", "value_head_stride"])
def _store(
    key,
    value,
    where,
    entries,
    entry_stride,
    key_head_stride,
    key_row_stride,
    value_head_stride,
    value_row_stride,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    dtype: tl.constexpr = value.dtype.element_ty
    cell = tl.load(entries + row * entry_stride + 1)
    k, v = tl.arange(0, PADDED_KEY), tl.arange(0, PADDED_VALUE)
    new_key = tl.load(key + head * key_head_stride + row * key_row_stride + k, k < KEY)
    new_value = tl.load(value + head * value_head_stride + row * value_row_stride + v, v < VALUE)
    tl.store(_head_start(where, 0, head, KEY, dtype) + cell * KEY + k, new_key.to(dtype), k < KEY)
    tl.store(_head_start(where, 1, head, VALUE, dtype) + cell * VALUE + v, new_value, v < VALUE)


@triton.jit(do_not_specialize=["entry_stride", "window"])
def _attend(
    query,
    where,
    entries,
    sinks,
    out,
    parts,
    totals,
    entry_stride,
    head_stride,
    row_stride,
    window,
    scale,
    soft_cap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
):
    dtype: tl.constexpr = out.dtype.element_ty
    blocks: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, kv_head = program // (KV_HEADS * blocks), program // blocks % KV_HEADS
    members = program % blocks * HEADS + tl.arange(0, HEADS)
    heads, real = kv_head * GROUP + members, members < GROUP
    k, v = tl.arange(0, PADDED_KEY)[None, :], tl.arange(0, PADDED_VALUE)[None, :]
    queries = tl.load(query + row * row_stride + heads[:, None] * head_stride + k, real[:, None] & (k < KEY), 0.0)
    queries = queries.to(dtype)
    keys, values = _head_start(where, 0, kv_head, KEY, dtype), _head_start(where, 1, kv_head, VALUE, dtype)

    entry = entries + row * entry_stride
    length = tl.load(entry).to(tl.int32) + 1
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    share = tl.cdiv(tl.cdiv(length - first, splits), TILE) * TILE
    start = first + split * share
    end = tl.minimum(start + share, length)

    peak = tl.full([HEADS], _LOWEST, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + heads, real, 0.0).to(tl.float32), peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([HEADS, PADDED_VALUE], tl.float32)
    for at in range(start, end, TILE):
        tokens = at + tl.arange(0, TILE)
        seen = tokens < end
        cells = (tl.load(entry + 2 + tokens // PAGE, seen, 0) * PAGE + tokens % PAGE)[:, None]
        tile_keys = tl.load(keys + cells * KEY + k, seen[:, None] & (k < KEY), 0.0)
        tile_values = tl.load(values + cells * VALUE + v, seen[:, None] & (v < VALUE), 0.0)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee") * scale
        if soft_cap > 0:
            scores = soft_cap * (1 - 2 / (tl.exp(2 * scores / soft_cap) + 1))
        scores = tl.where(seen[None, :], scores, _LOWEST)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(dtype), tile_values, mixed * fade[:, None], input_precision="ieee")
        peak = higher

    total = tl.where(total == 0, 1.0, total)  # a split past the row's end
    mixed = mixed / total[:, None]
    places, wanted = row * (KV_HEADS * GROUP) + heads, real[:, None] & (v < VALUE)
    if SPLIT:
        places = places * splits + split
        tl.store(parts + places[:, None] * VALUE + v, mixed, wanted)
        tl.store(totals + places, peak + tl.log(total), real)
    else:
        tl.store(out + places[:, None] * VALUE + v, mixed.to(dtype), wanted)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, totals, out, splits, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr, SPLITS: tl.constexpr):
    """Weigh one head's splits by their shares of the softmax, whose logarithms are `totals`."""
    head, split, v = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, PADDED_VALUE)
    places = head * splits + split
    logarithms = tl.load(totals + places, split < splits, _LOWEST)
    weights = tl.exp(logarithms - tl.max(logarithms, 0))
    own = tl.load(parts + places[:, None] * VALUE + v[None, :], (split < splits)[:, None] & (v < VALUE)[None, :], 0.0)
    merged = tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * VALUE + v, merged.to(out.dtype.element_ty), v < VALUE)

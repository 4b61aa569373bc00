"""Flash attention over a packed row, forward and backward, which reads each segment's context in place.

A program owns a block of one segment's tokens in one head, and steps through the tiles that `Packing.links` ties to
it. Backward has one kernel whose blocks are queries and one whose blocks are keys, so nothing is added atomically and
every run gives the same bits. `by_x` is the gradient of x. Scores are in base 2 inside the kernels.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.attention import Packing, Send
from instep.devices.ops.flash_attention import Heads, Scoring

Pass = Literal["forward", "queries", "keys"]

_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(1.4426950408889634)
_VARYING = ["tokens", "heads", "group", "window"]


@dataclass(frozen=True)
class Chip:
    """What tiles and grids are sized for."""

    shared_memory: int
    """The bytes that one program may have."""
    processors: int

    @staticmethod
    @cache
    def current() -> "Chip":
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(driver.get_current_device())
        return Chip(properties["max_shared_mem"], properties["multiprocessor_count"])


@dataclass(frozen=True)
class Tiling:
    """A program owns `block` tokens, and meets the others `step` at a time, with `stages` steps' loads under way."""

    block: int
    step: int
    stages: int
    warps: int


@cache
def tiling_for(kind: Pass, head_dim: int, value_dim: int, itemsize: int, shared_memory: int) -> Tiling:
    """The largest tiles whose sums fit in the registers, shrunk until their operands fit in shared memory."""
    head_width, value_width = _width(head_dim), _width(value_dim)
    widest = max(head_width, value_width)
    if itemsize == 4:  # without tensor cores, a product's operands are in registers too
        tiling = Tiling(32 if widest <= 128 else 16, 16, 2, 8)
    elif widest <= 64:
        tiling = Tiling(128, 64, 3, 8) if kind == "forward" else Tiling(64, 64, 3, 4)
    elif widest <= 128:
        tiling = Tiling(128, 32 if kind == "keys" else 64, 3, 8)
    else:
        tiling = Tiling(32, 32, 2, 8) if kind == "keys" else Tiling(128, 32, 2, 8)
    owned = head_width if kind == "forward" else head_width + value_width

    def needed(tiling: Tiling) -> int:
        operands = tiling.block * owned + tiling.stages * tiling.step * (head_width + value_width)
        return itemsize * operands + 8 * tiling.stages * tiling.step

    for field, least in (("stages", 2), ("step", 32), ("block", 64), ("step", 16), ("block", 16), ("stages", 1)):
        while needed(tiling) > shared_memory and (size := getattr(tiling, field)) > least:
            tiling = replace(tiling, **{field: max(least, size // 2)})
    return (
        tiling
        if itemsize == 4 or widest > 128
        else replace(tiling, warps=min(tiling.warps, max(4, tiling.block // 16)))
    )


def _width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


class _Schedule(NamedTuple):
    """The blocks of a launch, costliest first, so that none is left running alone at the end."""

    blocks: Tensor
    """Lines of (first token, end of tokens, first link, end of links)."""
    links: Tensor
    largest_share: float
    """The first block's part of the work of all."""


class TritonKernel:
    """The `FlashKernel` for one packed row."""

    def __init__(self, packing: Packing, send: Send, chip: Chip) -> None:
        self._packing, self._send, self._chip = packing, send, chip
        self._schedules: dict[tuple[bool, int], _Schedule] = {}

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        tokens, count, _ = heads.query.shape
        out = heads.value.new_empty(tokens, count, heads.value.shape[2])
        log_sums = out.new_empty(count, tokens, dtype=torch.float32)
        schedule, arguments = self._launch("forward", heads, scoring)
        _forward[(len(schedule.blocks) * count,)](out, log_sums, **arguments)
        return out, log_sums

    def backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Heads:
        tokens, count, _ = heads.query.shape
        key_heads = heads.key.shape[1]
        by_query, means = out.new_empty(heads.query.shape), torch.empty_like(log_sums)
        schedule, arguments = self._launch("queries", heads, scoring)
        _backward_queries[(len(schedule.blocks) * count,)](by_query, means, upstream, out, log_sums, **arguments)

        schedule, arguments = self._launch("keys", heads, scoring)
        # A program serves all query heads of a key head, unless it would then outlast a processor's fair share of the
        # launch, as a prompt with many replies does. Then each query head has its own, and their results are added.
        parts = count if schedule.largest_share * self._chip.processors > key_heads else key_heads
        results = [out.new_empty(tokens, parts, tensor.shape[2]) for tensor in (heads.key, heads.value)]
        _backward_keys[(len(schedule.blocks) * parts,)](*results, means, upstream, log_sums, parts, **arguments)
        if parts > key_heads:
            results = [result.unflatten(1, (key_heads, -1)).sum(2) for result in results]
        return Heads(by_query, *results)

    def _launch(self, kind: Pass, heads: Heads, scoring: Scoring) -> tuple[_Schedule, dict[str, Any]]:
        """The schedule, and the arguments that the three kernels have in common."""
        (tokens, count, head_dim), (_, key_heads, value_dim) = heads.query.shape, heads.value.shape
        tiling = tiling_for(kind, head_dim, value_dim, heads.value.itemsize, self._chip.shared_memory)
        layout = kind == "keys", tiling.block
        if layout not in self._schedules:
            self._schedules[layout] = self._schedule(*layout)
        schedule = self._schedules[layout]
        arguments: dict[str, Any] = {"blocks": schedule.blocks, "links": schedule.links}
        for name, tensor in heads._asdict().items():
            arguments |= {name: tensor, f"{name}_token": tensor.stride(0), f"{name}_head": tensor.stride(1)}
        return schedule, arguments | {
            "tokens": tokens,
            "heads": count,
            "group": count // key_heads,
            "window": min(scoring.window or _NO_WINDOW, _NO_WINDOW),
            "scale": float(scoring.scale),
            "cap": float(scoring.soft_cap or 0),
            "CAPPED": scoring.soft_cap is not None,
            "HEAD_DIM": head_dim,
            "VALUE_DIM": value_dim,
            "HEAD_WIDTH": _width(head_dim),
            "VALUE_WIDTH": _width(value_dim),
            "BLOCK": tiling.block,
            "STEP": tiling.step,
            "num_stages": tiling.stages,
            "num_warps": tiling.warps,
        }

    def _schedule(self, of_keys: bool, size: int) -> _Schedule:
        bounds, links = self._packing.bounds, self._packing.links
        own, other = (2, 0) if of_keys else (0, 2)
        links = links[np.argsort(links[:, own], kind="stable")]
        link_bounds = np.searchsorted(links[:, own], bounds)
        counts = -(-np.diff(bounds) // size)
        segments = np.repeat(np.arange(len(counts)), counts)
        first = bounds[segments] + size * (np.arange(len(segments)) - (np.cumsum(counts) - counts)[segments])
        end = np.minimum(first + size, bounds[segments + 1])
        # A block meets the tokens of its segment's links, but for those of its own segment that causality hides.
        linked = np.add.reduceat(links[:, other + 1] - links[:, other], link_bounds[:-1])[segments]
        costs = linked - (first - bounds[segments] if of_keys else bounds[segments + 1] - end)
        blocks = np.column_stack([first, end, link_bounds[segments], link_bounds[segments + 1]])
        blocks, links = (
            each.astype(np.int32, order="C") for each in (blocks[np.argsort(-costs, kind="stable")], links)
        )
        return _Schedule(
            self._send(torch.from_numpy(blocks)), self._send(torch.from_numpy(links)), costs.max() / costs.sum()
        )


@triton.jit
def _block_at(blocks, index):
    line = blocks + 4 * index
    return tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3)


@triton.jit
def _link_at(links, index):
    line = links + 5 * index
    return tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)


@triton.jit
def _tile(head, stride, first, end, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of one head's tokens from `first` on, and which of them exist."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = rows < end - first
    if DIM < WIDTH:
        inside = inside & (columns < DIM)
    return head + tl.cast(first, tl.int64) * stride + (rows * stride + columns), inside


@triton.jit
def _load(head, stride, first, end, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    addresses, inside = _tile(head, stride, first, end, ROWS, DIM, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def _store(result, head, heads, first, end, tile, DIM: tl.constexpr):
    """Into a dense (tokens, heads, DIM)."""
    addresses, inside = _tile(result + head * DIM, heads * DIM, first, end, tile.shape[0], DIM, tile.shape[1])
    tl.store(addresses, tile.to(result.dtype.element_ty), inside)


@triton.jit
def _dot(left, right, sums=None):
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")


@triton.jit
def _scores(left, right, scale, cap, CAPPED: tl.constexpr):
    """The scores in base 2, and the slope of the soft cap at each."""
    products = _dot(left, tl.trans(right))
    if CAPPED:
        x = products * (scale / cap)
        tanh = 1 - 2 / (1 + tl.exp2(x * (2 * _LOG2_E)))
        if left.dtype == tl.float32:  # near 0 that form cancels, and a cap of 50 would magnify the error
            square = x * x
            series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
            tanh = tl.where(square < 0.09, x * series, tanh)
        scores, slope = tanh * (cap * _LOG2_E), 1 - tanh * tanh
    else:
        scores, slope = products * (scale * _LOG2_E), 1.0
    return scores, slope


@triton.jit
def _hide_from_queries(scores, first, start, stop, window):
    """Mask a tile (queries, keys). The first query stands at `first` among the keys, which run from `start`."""
    if (tl.minimum(stop, first + 1) - start < scores.shape[1]) | (first + scores.shape[0] - start > window):
        keys = start + tl.arange(0, scores.shape[1])[None, :]
        distance = first + tl.arange(0, scores.shape[0])[:, None] - keys
        scores = tl.where((keys < stop) & (distance >= 0) & (distance < window), scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    out, log_sums, blocks, links,
    query, query_token, query_head, key, key_token, key_head, value, value_token, value_head,
    tokens, heads, group, window, scale, cap, CAPPED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    head = (tl.program_id(0) % heads).to(tl.int64)
    first, end, first_link, end_link = _block_at(blocks, tl.program_id(0) // heads)
    key += head // group * key_head
    value += head // group * value_head
    queries = _load(query + head * query_head, query_token, first, end, BLOCK, HEAD_DIM, HEAD_WIDTH)

    peaks = tl.full([BLOCK], -1e30, tl.float32)  # finite, since a query may see nothing of a tile
    sums = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, VALUE_WIDTH], tl.float32)
    for link in range(first_link, end_link):
        _, _, first_key, end_key, shift = _link_at(links, link)
        stop = tl.minimum(end_key, end + shift)
        for start in range(tl.maximum(first_key, first + shift + 1 - window), stop, STEP):
            keys = _load(key, key_token, start, stop, STEP, HEAD_DIM, HEAD_WIDTH)
            values = _load(value, value_token, start, stop, STEP, VALUE_DIM, VALUE_WIDTH)
            scores = _hide_from_queries(
                _scores(queries, keys, scale, cap, CAPPED)[0], first + shift, start, stop, window
            )
            peak = tl.maximum(peaks, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - peak[:, None]), tl.exp2(peaks - peak)
            sums = sums * decay + tl.sum(weights, 1)
            mixed = _dot(weights, values, mixed * decay[:, None])
            peaks = peak

    rows = first + tl.arange(0, BLOCK)
    sums = tl.where(rows < end, sums, 1.0)
    _store(out, head, heads, first, end, mixed / sums[:, None], VALUE_DIM)
    tl.store(log_sums + head * tokens + rows, (peaks + tl.log2(sums)) / _LOG2_E, rows < end)


@triton.jit(do_not_specialize=_VARYING)
def _backward_queries(
    by_query, means, upstream, out, log_sums, blocks, links,
    query, query_token, query_head, key, key_token, key_head, value, value_token, value_head,
    tokens, heads, group, window, scale, cap, CAPPED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: for each query, the mean of its weights' gradients under those weights."""
    head = (tl.program_id(0) % heads).to(tl.int64)
    first, end, first_link, end_link = _block_at(blocks, tl.program_id(0) // heads)
    key += head // group * key_head
    value += head // group * value_head
    rows = first + tl.arange(0, BLOCK)
    queries = _load(query + head * query_head, query_token, first, end, BLOCK, HEAD_DIM, HEAD_WIDTH)
    by_out = _load(upstream + head * VALUE_DIM, heads * VALUE_DIM, first, end, BLOCK, VALUE_DIM, VALUE_WIDTH)
    own_out = _load(out + head * VALUE_DIM, heads * VALUE_DIM, first, end, BLOCK, VALUE_DIM, VALUE_WIDTH)
    mean = tl.sum(by_out.to(tl.float32) * own_out.to(tl.float32), 1)
    tl.store(means + head * tokens + rows, mean, rows < end)
    log_sum = tl.load(log_sums + head * tokens + rows, rows < end, 0.0) * _LOG2_E

    by_queries = tl.zeros([BLOCK, HEAD_WIDTH], tl.float32)
    for link in range(first_link, end_link):
        _, _, first_key, end_key, shift = _link_at(links, link)
        stop = tl.minimum(end_key, end + shift)
        for start in range(tl.maximum(first_key, first + shift + 1 - window), stop, STEP):
            keys = _load(key, key_token, start, stop, STEP, HEAD_DIM, HEAD_WIDTH)
            values = _load(value, value_token, start, stop, STEP, VALUE_DIM, VALUE_WIDTH)
            scores, slope = _scores(queries, keys, scale, cap, CAPPED)
            weights = tl.exp2(_hide_from_queries(scores, first + shift, start, stop, window) - log_sum[:, None])
            by_scores = weights * slope * (_dot(by_out, tl.trans(values)) - mean[:, None])
            by_queries = _dot(by_scores, keys, by_queries)
    _store(by_query, head, heads, first, end, by_queries * scale, HEAD_DIM)


@triton.jit(do_not_specialize=[*_VARYING, "parts"])
def _backward_keys(
    by_key, by_value, means, upstream, log_sums, parts, blocks, links,
    query, query_token, query_head, key, key_token, key_head, value, value_token, value_head,
    tokens, heads, group, window, scale, cap, CAPPED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEAD_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    """The query heads are dealt into `parts`, each of which writes its own sums. Tiles are (keys, queries) here."""
    part, served = (tl.program_id(0) % parts).to(tl.int64), heads // parts
    first, end, first_link, end_link = _block_at(blocks, tl.program_id(0) // parts)
    keys = _load(key + part * served // group * key_head, key_token, first, end, BLOCK, HEAD_DIM, HEAD_WIDTH)
    values = _load(value + part * served // group * value_head, value_token, first, end, BLOCK, VALUE_DIM, VALUE_WIDTH)

    by_keys = tl.zeros([BLOCK, HEAD_WIDTH], tl.float32)
    by_values = tl.zeros([BLOCK, VALUE_WIDTH], tl.float32)
    for turn in range(first_link * served, end_link * served):
        head = part * served + turn % served
        first_query, end_query, first_key, end_key, shift = _link_at(links, turn // served)
        low, high = tl.maximum(first, first_key), tl.minimum(end, end_key)
        stop = tl.where(low < high, tl.minimum(end_query, high - 1 - shift + window), 0)
        for start in range(tl.maximum(first_query, low - shift), stop, STEP):
            # Queries past `stop` need no mask: they and their gradients are read as zeros, and add nothing.
            columns = start + tl.arange(0, STEP)
            queries = _load(query + head * query_head, query_token, start, stop, STEP, HEAD_DIM, HEAD_WIDTH)
            by_out = _load(upstream + head * VALUE_DIM, heads * VALUE_DIM, start, stop, STEP, VALUE_DIM, VALUE_WIDTH)
            log_sum = tl.load(log_sums + head * tokens + columns, columns < stop, 0.0) * _LOG2_E
            mean = tl.load(means + head * tokens + columns, columns < stop, 0.0)
            scores, slope = _scores(keys, queries, scale, cap, CAPPED)
            if (high - low < BLOCK) | (start + shift < high - 1) | (start + shift + STEP - low > window):
                rows = first + tl.arange(0, BLOCK)[:, None]
                distance = columns[None, :] + shift - rows
                visible = (rows >= low) & (rows < high) & (distance >= 0) & (distance < window)
                scores = tl.where(visible, scores, float("-inf"))
            weights = tl.exp2(scores - log_sum[None, :])
            by_values = _dot(weights, by_out, by_values)
            by_scores = weights * slope * (_dot(values, tl.trans(by_out)) - mean[None, :])
            by_keys = _dot(by_scores, queries, by_keys)
    _store(by_key, part, parts, first, end, by_keys * scale, HEAD_DIM)
    _store(by_value, part, parts, first, end, by_values, VALUE_DIM)

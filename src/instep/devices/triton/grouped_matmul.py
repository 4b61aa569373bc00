"""Grouped matmuls in one launch. Each program finds its group on the device, so the host never learns their sizes."""

import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.grouped_matmul import Groups

_FEW_ROWS = 16
"""In the mean group, as in decoding. Reading the matrices then takes all the time, so tiles are low and many."""


@triton.jit
def _multiply(
    rows,
    matrices,
    bias,
    out,
    ends,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_GROUP: tl.constexpr,
    BY_DEPTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """One tile of the output. Each group's rows begin a new tile, and the programs beyond the last have no work."""
    ACROSS: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    tile, slots = tl.program_id(0) // ACROSS, tl.arange(0, SLOTS)
    stops = tl.load(ends + slots, slots < GROUPS, other=0)
    starts = tl.load(ends + slots - 1, (slots > 0) & (slots < GROUPS), other=0)
    tiles = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    through = tl.cumsum(tiles, 0)
    group = tl.sum((through <= tile).to(tl.int32), 0)
    if group < GROUPS:
        first = tl.sum(tl.where(slots == group, starts + (tile - through + tiles) * TILE_ROWS, 0), 0)
        row = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        column = (tl.program_id(0) % ACROSS * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
        has_row, has_column = row < tl.load(ends + group), column < WIDTH
        matrix = matrices + group.to(tl.int64) * BY_GROUP
        sums = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
        for step in range(0, DEPTH, TILE_DEPTH):
            at = step + tl.arange(0, TILE_DEPTH)
            left = tl.load(rows + row * DEPTH + at[None, :], has_row & (at[None, :] < DEPTH), other=0.0)
            places = at[:, None] * BY_DEPTH + column * BY_COLUMN
            right = tl.load(matrix + places, (at[:, None] < DEPTH) & has_column, other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + group * WIDTH + column, has_column, other=0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, sums, has_row & has_column)


@triton.jit
def _add_products(
    total,
    lefts,
    rights,
    ends,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """One tile of one group's total, through all the group's rows, so that no two programs add to one place."""
    ACROSS: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    group = tl.program_id(1)
    start, stop = tl.load(ends + group - 1, group > 0, other=0), tl.load(ends + group)
    if start < stop:
        line = (tl.program_id(0) // ACROSS * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT))[:, None]
        column = (tl.program_id(0) % ACROSS * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
        sums = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
        for step in range(start, stop, TILE_ROWS):
            row = (step + tl.arange(0, TILE_ROWS)).to(tl.int64)
            left = tl.load(lefts + row[None, :] * HEIGHT + line, (row[None, :] < stop) & (line < HEIGHT), other=0.0)
            right = tl.load(rights + row[:, None] * WIDTH + column, (row[:, None] < stop) & (column < WIDTH), other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        places, inside = (
            total + (group.to(tl.int64) * HEIGHT + line) * WIDTH + column,
            (line < HEIGHT) & (column < WIDTH),
        )
        tl.store(places, tl.load(places, inside, other=0.0) + sums, inside)


def multiply(rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    count, depth, width = matrices.shape
    widest = 256 // rows.element_size()
    has_few_rows = len(rows) <= _FEW_ROWS * count
    tile = (_FEW_ROWS, _side(width, widest // 2), _side(depth, widest))
    tile = tile if has_few_rows else (widest, _side(width, widest), _side(depth, widest // 2))
    tiles = (len(rows) // tile[0] + min(count, len(rows))) * triton.cdiv(width, tile[1])
    out = rows.new_empty(len(rows), width)
    tensors = rows.contiguous(), matrices, None if bias is None else bias.contiguous(), out, groups.ends
    sizes = count, triton.next_power_of_2(count), depth, width, *matrices.stride()
    _multiply[(tiles,)](*tensors, *sizes, *tile, num_warps=_warps(*tile[:2]))
    return out


def add_products(total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    count, height, width = total.shape
    widest = 256 // left.element_size()
    tile = _side(height, widest), _side(width, widest)
    grid = triton.cdiv(height, tile[0]) * triton.cdiv(width, tile[1]), count
    tensors = total, left.contiguous(), right.contiguous(), groups.ends
    _add_products[grid](*tensors, height, width, *tile, widest // 2, num_warps=_warps(*tile))


def _side(length: int, most: int) -> int:
    """A tile's side. Tensor cores take none below 16."""
    return min(most, max(16, triton.next_power_of_2(length)))


def _warps(height: int, width: int) -> int:
    return 8 if height * width > 64 * 128 else 4

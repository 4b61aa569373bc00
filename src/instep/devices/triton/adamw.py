"""AdamW's sweep as one launch over many weights. Each program updates a tile of one, and touches its memory once.

The weights are the lines of a table, whose columns are below. Addresses are multiples of 16 bytes and lengths of
`VECTOR` elements, so that every access is as wide as the hardware allows.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops import quantized_moments
from instep.devices.ops.adamw import VECTOR, AdamWStep, Swept

_FIRST_TILE, _ROWS, _VECTORS_IN_ROW, _WORKING, _MASTER, _GRADIENT = map(tl.constexpr, range(6))
_EXP_AVG, _EXP_AVG_SQ, _EXP_AVG_BASE, _EXP_AVG_SQ_BASE, _COLUMNS = map(tl.constexpr, range(6, 11))
_VECTOR, _BLOCK = tl.constexpr(VECTOR), tl.constexpr(quantized_moments.BLOCK)
_DROPPED_BITS = tl.constexpr(quantized_moments.DROPPED_BITS)
_FIRST_LEVELS = tl.constexpr(quantized_moments.FIRST_LEVELS)
_SECOND_LEVELS = tl.constexpr(quantized_moments.SECOND_LEVELS)
_WARPS = 8
_BLOCKS_IN_TILE = 16
_WORKING_TYPES = {None: None, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def sweep(weights: Sequence[Swept], step: AdamWStep, send: Callable[[Tensor], Tensor], *, quantized: bool) -> None:
    """Update weights that `TritonAdamW` admits, and whose working copies have one dtype."""
    lines, tiles = [], 0
    for master, gradient, moments, working in weights:
        length = master.shape[-1] if quantized else master.numel()
        rows = master.numel() // length
        tensors = [working, master, gradient, *map(moments.get, quantized_moments.KEYS)]
        lines.append([tiles, rows, length // VECTOR, *(0 if each is None else each.data_ptr() for each in tensors)])
        blocks = rows * -(-length // quantized_moments.BLOCK)
        tiles += -(-blocks // _BLOCKS_IN_TILE)
    working = weights[0].working
    _sweep[(tiles,)](
        send(torch.tensor(lines)),
        len(lines),
        send(quantized_moments.rounding_noise(step.number)) if quantized else None,
        *map(float, (step.grad_factor, 1 - step.betas[0], step.betas[1], 1 - step.betas[1])),
        *map(float, (step.root_correction, step.eps, step.decay, step.size)),
        QUANTIZED=quantized,
        WORKING=_WORKING_TYPES[None if working is None else working.dtype],
        BLOCKS=_BLOCKS_IN_TILE,
        num_warps=_WARPS,
    )


@triton.jit(do_not_specialize=["count"])
def _sweep(
    table, count, noise, grad_factor, first_rate, second_decay, second_rate, root_correction, eps, decay, size,
    QUANTIZED: tl.constexpr, WORKING: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    line = _line_of_this_tile(table, count)
    tile = tl.program_id(0) - tl.load(line + _FIRST_TILE).to(tl.int32)
    length = tl.load(line + _VECTORS_IN_ROW) * _VECTOR
    if QUANTIZED:
        blocks, places = tile * BLOCKS + tl.arange(0, BLOCKS), tl.arange(0, _BLOCK)
        blocks_in_row = tl.cdiv(length, _BLOCK).to(tl.int32)
        rows, columns = blocks // blocks_in_row, (blocks % blocks_in_row * _BLOCK)[:, None] + places[None, :]
        exists = rows < tl.load(line + _ROWS)
        at, inside = (rows * length)[:, None] + columns, exists[:, None] & (columns < length)
        first_at, second_at = _tensor(line, _EXP_AVG, tl.int8) + at, _tensor(line, _EXP_AVG_SQ, tl.uint8) + at
        first_bases = _tensor(line, _EXP_AVG_BASE, tl.int16) + blocks
        second_bases = _tensor(line, _EXP_AVG_SQ_BASE, tl.int16) + blocks
        codes = tl.load(first_at, inside, 0).to(tl.int32)
        first = _with_sign(_values(tl.abs(codes), first_bases, exists), codes)
        second = tl.where(inside, _values(tl.load(second_at, inside, 0).to(tl.int32), second_bases, exists), 0.0)
    else:
        at = tile.to(tl.int64) * (BLOCKS * _BLOCK) + tl.arange(0, BLOCKS * _BLOCK)
        inside = at < length
        first_at, second_at = _tensor(line, _EXP_AVG, tl.float32) + at, _tensor(line, _EXP_AVG_SQ, tl.float32) + at
        first, second = tl.load(first_at, inside, 0.0), tl.load(second_at, inside, 0.0)

    master_at, gradient_at = _tensor(line, _MASTER, tl.float32) + at, _tensor(line, _GRADIENT, tl.float32) + at
    master, gradient = tl.load(master_at, inside, 0.0), tl.load(gradient_at, inside, 0.0) * grad_factor
    first += first_rate * (gradient - first)
    second = second_decay * second + second_rate * gradient * gradient
    master = master * decay - size * first / (tl.sqrt(second) * root_correction + eps)
    tl.store(master_at, master, inside)
    tl.store(gradient_at, gradient, inside & (grad_factor != 1.0))
    if WORKING is not None:
        tl.store(_tensor(line, _WORKING, WORKING) + at, master.to(WORKING), inside)

    if QUANTIZED:
        codes = _codes(tl.abs(first), tl.load(noise + places), _FIRST_LEVELS, first_bases, exists)
        tl.store(first_at, _with_sign(codes, first).to(tl.int8), inside)
        codes = _codes(second, tl.load(noise + _BLOCK + places), _SECOND_LEVELS, second_bases, exists)
        tl.store(second_at, codes.to(tl.uint8), inside)
    else:
        tl.store(first_at, first, inside)
        tl.store(second_at, second, inside)


@triton.jit
def _line_of_this_tile(table, count):
    """The last line whose first tile is not past this one, by bisection."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _COLUMNS + _FIRST_TILE) <= tl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return table + low * _COLUMNS


@triton.jit
def _tensor(line, column: tl.constexpr, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(line + column).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _with_sign(magnitudes, of):
    return tl.where(of < 0, -magnitudes, tl.where(of > 0, magnitudes, 0))


@triton.jit
def _values(codes, bases, exists):
    levels = codes + tl.load(bases, exists, 0).to(tl.int32)[:, None]
    return (levels << _DROPPED_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _codes(magnitudes, noise, span: tl.constexpr, bases, exists):
    levels = (magnitudes.to(tl.int32, bitcast=True) + noise[None, :]) >> _DROPPED_BITS
    lowest = tl.maximum(tl.max(levels, 1) - span, 0)
    tl.debug_barrier()  # another warp may not have read the old bases yet
    tl.store(bases, lowest.to(tl.int16), exists)
    return tl.maximum(levels - lowest[:, None], 0)

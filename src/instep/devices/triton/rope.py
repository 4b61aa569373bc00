"""RoPE of the queries and the keys in one launch, with one program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.first_order import first_order_only

_TILE = 1024
"""The pairs of elements that a program turns at a time."""


@triton.jit
def _turn(
    x, head_stride, out, factors, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
):
    """Multiply each pair in one token's heads by the 2 x 2 matrix of its column."""
    column = tl.arange(0, BLOCK)[None, :]
    for start in tl.static_range(0, HEADS, STEP):
        head = start + tl.arange(0, STEP)[:, None]
        inside = (head < HEADS) & (column < HALF)
        source, target = x + head.to(tl.int64) * head_stride + column, out + head * (2 * HALF) + column
        first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
        tl.store(target, first * factors[0] + second * factors[1], inside)
        tl.store(target + HALF, first * factors[2] + second * factors[3], inside)


@triton.jit
def _rope(
    query,
    query_head_stride,
    query_row_stride,
    key,
    key_head_stride,
    key_row_stride,
    cosines,
    sines,
    query_out,
    key_out,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    start, inside = row * (2 * HALF), column < HALF
    first_cosine = tl.load(cosines + start + column, inside).to(tl.float32)
    second_cosine = tl.load(cosines + start + HALF + column, inside).to(tl.float32)
    first_sine = tl.load(sines + start + column, inside).to(tl.float32)
    second_sine = tl.load(sines + start + HALF + column, inside).to(tl.float32)
    if BACKWARD:
        factors = first_cosine, second_sine, -first_sine, second_cosine
    else:
        factors = first_cosine, -first_sine, second_sine, second_cosine
    query, key = query + row * query_row_stride, key + row * key_row_stride
    _turn(query, query_head_stride, query_out + start * QUERY_HEADS, factors, QUERY_HEADS, HALF, BLOCK, STEP)
    _turn(key, key_head_stride, key_out + start * KEY_HEADS, factors, KEY_HEADS, HALF, BLOCK, STEP)


def rotate_both(query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
    run = _Rotation.apply if torch.is_grad_enabled() else _rotate
    return run(query, key, cosines.contiguous(), sines.contiguous())


def _rotate(query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor, backward: bool = False) -> Any:
    """The results lie token by token in memory, as attention kernels read them."""
    _, rows, head_dim = cosines.shape
    inputs, outputs = [], []
    for x in (query, key):
        x, heads = x if x.stride(3) == 1 else x.contiguous(), x.shape[1]
        inputs += [x, x.stride(1), x.stride(2)]
        outputs.append(x.new_empty_strided(x.shape, (rows * heads * head_dim, head_dim, heads * head_dim, 1)))
    half = head_dim // 2
    block = 1 << (half - 1).bit_length()
    step = min(max(1, _TILE // block), 1 << (query.shape[1] - 1).bit_length())
    sizes = query.shape[1], key.shape[1], half, block, step
    _rope[(rows,)](*inputs, cosines, sines, *outputs, *sizes, backward, num_warps=min(4, max(1, step * block // 256)))
    return tuple(outputs)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cosines, sines)
        return _rotate(query, key, cosines, sines)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, by_query: Tensor, by_key: Tensor) -> tuple[Tensor | None, ...]:
        cosines, sines = ctx.saved_tensors
        return *_rotate(by_query, by_key, cosines, sines, backward=True), None, None

"""RMS norm with its residual add: one pass over memory forward, and one backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops import grad_accumulation
from instep.devices.ops.first_order import first_order_only

WIDEST = 16384
"""A program holds whole rows in its registers."""
_TILE = 2048
"""The elements that a program takes at a time, so short rows, such as heads, go several together."""
_PARTIAL_SUMS = 512
"""The programs that each add up a part of the weight's gradient. It is fixed, so the sum is the same on every card."""


@triton.jit
def _tile(index, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def _scales(weight, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x, branch, weight, total, out, rows, epsilon, offset, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    places, inside = _tile(tl.program_id(0), rows, WIDTH, ROWS, BLOCK)
    values = tl.load(x + places, inside, other=0.0).to(tl.float32)
    if branch is not None:  # The norm is that of the rounded sum, which is what backward reads.
        rounded = (values + tl.load(branch + places, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, inside)
        values = rounded.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(out + places, values * inverse * _scales(weight, offset, WIDTH, BLOCK), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x,
    weight,
    by_out,
    by_total,
    by_x,
    partial_sums,
    rows,
    epsilon,
    offset,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    scales = _scales(weight, offset, WIDTH, BLOCK)
    by_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    index = tl.program_id(0)
    while index * ROWS < rows:
        places, inside = _tile(index, rows, WIDTH, ROWS, BLOCK)
        values = tl.load(x + places, inside, other=0.0).to(tl.float32)
        upstream = tl.load(by_out + places, inside, other=0.0).to(tl.float32)
        if by_total is not None:  # loaded before the sums, which wait for all threads
            passing = tl.load(by_total + places, inside, other=0.0)
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
        normalized, scaled = values * inverse, upstream * scales
        by_weight += upstream * normalized
        result = (scaled - normalized * (tl.sum(scaled * normalized, 1, keep_dims=True) / WIDTH)) * inverse
        if by_total is not None:
            result += passing.to(tl.float32)
        tl.store(by_x + places, result, inside)
        index += tl.num_programs(0)
    if partial_sums is not None:
        column = tl.arange(0, BLOCK)
        tl.store(partial_sums + tl.program_id(0) * WIDTH + column, tl.sum(by_weight, 0), column < WIDTH)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    if x.dim() == 4 and not x.is_contiguous() and (by_token := x.transpose(1, 2)).is_contiguous():
        return rms_norm(by_token, weight, epsilon, offset).transpose(1, 2)  # heads that were transposed first
    if torch.is_grad_enabled():
        return _Norm.apply(x.contiguous(), None, weight, float(epsilon), float(offset), False)
    return _normalize(x.contiguous(), None, weight, float(epsilon), float(offset))[0]


def add_rms_norm(x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, offset: float) -> Any:
    arguments = x.contiguous(), None if branch is None else branch.contiguous(), weight, float(epsilon), float(offset)
    return _Norm.apply(*arguments, True) if torch.is_grad_enabled() else _normalize(*arguments)


def _layout(x: Tensor) -> tuple[int, int, dict[str, int]]:
    """The rows, the tiles, and the kernels' settings."""
    width = x.shape[-1]
    rows, block = x.numel() // width, 1 << (width - 1).bit_length()
    together = max(1, _TILE // block)
    warps = min(16, together * block // 512)
    return rows, -(-rows // together), {"WIDTH": width, "ROWS": together, "BLOCK": block, "num_warps": warps}


def _normalize(
    x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    rows, tiles, settings = _layout(x)
    out, total = torch.empty_like(x), x if branch is None else torch.empty_like(x)
    _forward[(tiles,)](x, branch, weight, total, out, rows, epsilon, offset, **settings)
    return out, total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, offset: float, with_total: bool
    ) -> Any:
        out, total = _normalize(x, branch, weight, epsilon, offset)
        ctx.weight_id, ctx.constants = id(weight), (epsilon, offset)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return (out, total) if with_total else out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, by_out: Tensor | None, by_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        by_x, by_weight = by_total, None
        if by_out is not None:
            x, weight = ctx.saved_tensors
            rows, programs, settings = _layout(x)
            by_x, partial_sums = torch.empty_like(x), None
            if ctx.needs_input_grad[2]:
                programs = min(programs, _PARTIAL_SUMS)
                partial_sums = x.new_empty(programs, len(weight), dtype=torch.float32)
            upstream = by_out.contiguous(), None if by_total is None else by_total.contiguous()
            _backward[(programs,)](x, weight, *upstream, by_x, partial_sums, rows, *ctx.constants, **settings)
            if partial_sums is not None:
                by_weight = grad_accumulation.hand_over(ctx.weight_id, partial_sums.sum(0))
        return by_x, by_x if ctx.needs_input_grad[1] else None, by_weight, None, None, None

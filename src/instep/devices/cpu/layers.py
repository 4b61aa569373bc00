"""A language model's layers on the CPU's compiled kernels, with their gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.cpu import matmul
from instep.devices.cpu.native import Native, address, heads_fields, readable
from instep.devices.ops import grad_accumulation
from instep.devices.ops.first_order import first_order_only
from instep.devices.ops.grouped_matmul import Groups
from instep.devices.ops.layers import LayerKernels, fits_rope


class CompiledLayers(LayerKernels):
    """The CPU's compiled matmuls, RMS norm and RoPE. Tensors that they can't take are left to torch."""

    fuses = True

    def __init__(self, native: Native) -> None:
        self._native = native

    def matmul(
        self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, in_fp32: bool = False, scale: float = 1.0
    ) -> Tensor:
        if not matmul.suits(self._native, left, right) or (scale != 1 and bias is not None):
            return super().matmul(left, right, bias, in_fp32=in_fp32, scale=scale)
        product = matmul.multiply(self._native, left, right, bias, in_fp32=in_fp32)
        return product if scale == 1 else product.mul_(scale)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if not matmul.suits(self._native, left, right):
            super().add_matmul(total, left, right)
        elif total.dtype == torch.float32:
            matmul.add_matmul(self._native, total, left, right)
        else:
            total.add_(matmul.multiply(self._native, left, right, None, in_fp32=False))

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        if not matmul.suits_groups(self._native, rows, matrices, groups):
            return super().grouped_matmul(rows, matrices, groups, bias)
        return matmul.multiply_groups(self._native, rows, matrices, groups, bias)

    def add_grouped_matmul(self, total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
        for group, span in groups.spans:
            self.add_matmul(total[group], left[span].T, right[span])

    def fuses_projections(self) -> bool:
        return torch.is_grad_enabled()  # a decode step is faster through `linear`, which makes no views

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, in_fp32: bool = False) -> Tensor:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape[1:] and weight.dim() == 2):
            return F.linear(x, weight, bias)
        if torch.is_grad_enabled():
            return super().linear(x, weight, bias, in_fp32=in_fp32)
        return matmul.linear(self._native, x, weight, bias, in_fp32=in_fp32)

    def embed(self, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor | None:
        return _Embedding.apply(ids, weight, padding_id) if weight.requires_grad and torch.is_grad_enabled() else None

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape and weight.is_contiguous()):
            return None
        run = _Norm.apply if torch.is_grad_enabled() else _norm
        return run(self._native, x.contiguous(), weight, float(epsilon), float(offset))

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        if not (self._native.takes(x, cosines, sines) and fits_rope(x, cosines, sines)):
            return None
        run = _Rotation.apply if torch.is_grad_enabled() else _rotate
        return run(self._native, x, cosines.contiguous(), sines.contiguous())


class _Embedding(torch.autograd.Function):
    """An embedding whose gradient is added to its sum row by row. torch's makes a whole matrix of it first."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.weight_id, ctx.shape, ctx.padding_id = id(weight), weight.shape, padding_id
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight).detach()  # a view that a function returns could not be changed in place

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.saved_tensors[0].flatten()
        rows = upstream.reshape(len(ids), ctx.shape[1]).to(torch.promote_types(upstream.dtype, torch.float32))
        if ctx.padding_id is not None:
            rows = rows.masked_fill(ids[:, None] == ctx.padding_id, 0)
        total = grad_accumulation.take(ctx.weight_id)
        if total is None:
            return None, rows.new_zeros(ctx.shape).index_add_(0, ids, rows), None
        total.index_add_(0, ids, rows)
        return None, None, None


def _norm_fields(out: Tensor, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> tuple[float, ...]:
    return out.data_ptr(), x.data_ptr(), weight.data_ptr(), x.numel() // len(weight), len(weight), epsilon, offset


def _norm(native: Native, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    out = torch.empty_like(x)
    native.run("normalize", x.dtype, native.parts(x.numel()), *_norm_fields(out, x, weight, epsilon, offset))
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Native, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        ctx.native, ctx.settings = native, (epsilon, offset)
        ctx.save_for_backward(x, weight)
        return _norm(native, x, weight, epsilon, offset)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        upstream = upstream.contiguous()
        by_x = torch.empty_like(x)
        parts = ctx.native.parts(x.numel())
        sums = x.new_zeros(parts, len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        fields = _norm_fields(by_x, x, weight, *ctx.settings)
        ctx.native.run("normalize_backward", x.dtype, parts, *fields, upstream.data_ptr(), address(sums))
        return None, by_x, None if sums is None else sums.sum(0), None, None


def _rotate(native: Native, x: Tensor, cosines: Tensor, sines: Tensor, backward: bool = False) -> Tensor:
    x = readable(x)
    _, heads, rows, head_dim = x.shape
    out = x.new_empty_strided(x.shape, (rows * heads * head_dim, head_dim, heads * head_dim, 1))
    fields = out.data_ptr(), *heads_fields(x), cosines.data_ptr(), sines.data_ptr(), rows, heads, head_dim, backward
    native.run("rotate", x.dtype, native.parts(x.numel()), *fields)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Native, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.native = native
        ctx.save_for_backward(cosines, sines)
        return _rotate(native, x, cosines, sines)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cosines, sines = ctx.saved_tensors
        return None, _rotate(ctx.native, upstream, cosines, sines, backward=True), None, None

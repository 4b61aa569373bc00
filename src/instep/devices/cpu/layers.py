"""A language model's layers on the CPU's compiled kernels, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from instep.devices.cpu import matmul
from instep.devices.cpu.native import Native, address, first_order_only, heads_fields, readable
from instep.devices.ops import grad_accumulation
from instep.devices.ops.layers import LayerKernels


class CompiledLayers(LayerKernels):
    """The CPU's compiled matmuls, RMS norm and RoPE. Tensors that they can't take are left to torch."""

    fuses = True

    def __init__(self, native: Native) -> None:
        self._native = native

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, in_fp32: bool = False) -> Tensor:
        if not matmul.suits(self._native, left, right):
            return super().matmul(left, right, bias, in_fp32=in_fp32)
        return matmul.multiply(self._native, left, right, bias, in_fp32=in_fp32)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if matmul.suits(self._native, left, right):
            matmul.add_matmul(self._native, total, left, right)
        else:
            super().add_matmul(total, left, right)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, in_fp32: bool = False) -> Tensor:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape[1:] and weight.dim() == 2):
            return super().linear(x, weight, bias)
        if torch.is_grad_enabled():
            return _Linear.apply(self, self._native, x, weight, bias, in_fp32)
        return matmul.linear(self._native, x, weight, bias, in_fp32=in_fp32)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape and weight.is_contiguous()):
            return None
        run = _Norm.apply if torch.is_grad_enabled() else _norm
        return run(self._native, x.contiguous(), weight, float(epsilon), float(offset))

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        if not (self._native.takes(x, cosines, sines) and x.dim() == 4) or cosines.requires_grad or sines.requires_grad:
            return None
        batch, _, rows, head_dim = x.shape
        if batch != 1 or head_dim % 2 or not cosines.shape == sines.shape == (1, rows, head_dim):
            return None
        run = _Rotation.apply if torch.is_grad_enabled() else _rotate
        return run(self._native, x, cosines.contiguous(), sines.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: LayerKernels, native: Native, x: Tensor, weight: Tensor, bias: Tensor | None, in_fp32: bool
    ) -> Tensor:
        ctx.kernels, ctx.weight_id, ctx.shape = kernels, id(weight), x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight)
        return matmul.linear(native, x, weight, bias, in_fp32=in_fp32)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[2:5]
        rows = upstream.reshape(-1, len(weight)).to(weight.dtype)
        by_x = ctx.kernels.matmul(rows, weight).view(ctx.shape) if wants_x else None
        by_weight = None
        total = grad_accumulation.take(ctx.weight_id) if wants_weight else None
        if total is not None:
            ctx.kernels.add_matmul(total, rows.T, x.reshape(len(rows), -1))
        elif wants_weight:
            by_weight = ctx.kernels.matmul(rows.T, x.reshape(len(rows), -1))
        return None, None, by_x, by_weight, rows.sum(0) if wants_bias else None, None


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

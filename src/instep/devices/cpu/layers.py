"""A language model's layers on the CPU's compiled kernels, with their gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.cpu import matmul
from instep.devices.cpu.native import Native, address, first_order_only, heads_fields, readable
from instep.devices.ops import grad_accumulation
from instep.devices.ops.layers import Activation, LayerKernels


class CompiledLayers(LayerKernels):
    fuses = True

    def __init__(self, native: Native) -> None:
        self._native = native

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, wide: bool = False) -> Tensor:
        if not matmul.suits(self._native, left, right):
            return super().multiply(left, right, bias, wide=wide)
        return matmul.multiply(self._native, left, right, bias, wide=wide)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if matmul.suits(self._native, left, right):
            matmul.add_product(self._native, total, left, right)
        else:
            super().add_product(total, left, right)

    def read_logits(
        self, logits: Tensor, targets: Tensor, scale: float, *, entropy: bool, slopes: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        native, (rows, width), dtype = self._native, logits.shape, slopes or torch.float32
        if not (native.takes(logits) and logits.dtype == torch.float32 and dtype in native.tables and scale > 0):
            return super().read_logits(logits, targets, scale, entropy=entropy, slopes=slopes)
        logits, targets = logits.contiguous(), targets.to("cpu", torch.int64).contiguous()
        if targets.shape != (rows,) or not 0 <= targets.min() <= targets.max() < width:
            raise IndexError(f"Each of {rows} tokens needs a target among the output layer's {width:,}.")
        log_probs, entropies = logits.new_empty(rows), logits.new_empty(rows) if entropy else None
        found = None if slopes is None else logits if slopes == torch.float32 else torch.empty_like(logits, dtype=dtype)
        addresses = map(address, (logits, targets, log_probs, entropies, found))
        native.run("read_logits", dtype, native.parts(rows * width), *addresses, rows, width, float(scale))
        return log_probs, entropies, found

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, wide: bool = False) -> Tensor:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape[1:] and weight.dim() == 2):
            return super().linear(x, weight, bias)
        if torch.is_grad_enabled():
            return _Linear.apply(self, self._native, x, weight, bias, wide)
        return matmul.linear(self._native, x, weight, bias, wide=wide)

    def embed(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        if torch.is_grad_enabled() and weight.requires_grad:
            return _Embedding.apply(ids, weight, padding)
        return super().embed(ids, weight, padding)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        if not (self._native.takes(x, weight) and x.shape[-1:] == weight.shape and weight.is_contiguous()):
            return None
        run = _Norm.apply if torch.is_grad_enabled() else _norm
        return run(self._native, x.contiguous(), weight, float(epsilon), float(offset))

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor | None:
        if not (self._native.takes(gates, values) and gates.dim() and gates.shape == values.shape):
            return None
        run = _Gate.apply if torch.is_grad_enabled() else _gate
        return run(self._native, gates.contiguous(), values.contiguous(), activation)

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        if not (self._native.takes(x, cosines, sines) and x.dim() == 4) or cosines.requires_grad or sines.requires_grad:
            return None
        batch, _, rows, width = x.shape
        if batch != 1 or width % 2 or not cosines.shape == sines.shape == (1, rows, width):
            return None
        run = _Rotation.apply if torch.is_grad_enabled() else _rotate
        return run(self._native, x, cosines.contiguous(), sines.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: LayerKernels, native: Native, x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool
    ) -> Tensor:
        ctx.kernels, ctx.weight_id, ctx.shape = kernels, id(weight), x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight)
        return matmul.linear(native, x, weight, bias, wide=wide)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad[2:5]
        rows, by_weight = upstream.reshape(-1, len(weight)).to(weight.dtype), None
        by_x = ctx.kernels.multiply(rows, weight).view(ctx.shape) if wants_x else None
        if wants_weight and (total := grad_accumulation.take(ctx.weight_id)) is not None:
            ctx.kernels.add_product(total, rows.T, x.reshape(len(rows), -1))
        elif wants_weight:
            by_weight = ctx.kernels.multiply(rows.T, x.reshape(len(rows), -1))
        return None, None, by_x, by_weight, rows.sum(0) if wants_bias else None, None


class _Embedding(torch.autograd.Function):
    """Autograd's gradient would be as large as the weight, and nearly all zeros."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.padding, ctx.weight_id, ctx.shape = ids.flatten(), padding, id(weight), weight.shape
        return F.embedding(ids, weight).detach()  # a view of a function's output could not be changed in place

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        offered = grad_accumulation.take(ctx.weight_id)
        total = upstream.new_zeros(ctx.shape) if offered is None else offered
        rows = upstream.reshape(len(ctx.ids), ctx.shape[1]).to(total.dtype)
        total.index_add_(0, ctx.ids, rows if ctx.padding is None else rows * (ctx.ids != ctx.padding)[:, None])
        return None, total if offered is None else None, None


def _norm_fields(out: Tensor, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> tuple[float, ...]:
    width = x.shape[-1]
    return out.data_ptr(), x.data_ptr(), weight.data_ptr(), x.numel() // width, width, epsilon, offset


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
        (x, weight), upstream = ctx.saved_tensors, upstream.contiguous()
        by_x, parts = torch.empty_like(x), ctx.native.parts(x.numel())
        sums = x.new_zeros(parts, len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        fields = _norm_fields(by_x, x, weight, *ctx.settings)
        ctx.native.run("normalize_backward", x.dtype, parts, *fields, upstream.data_ptr(), address(sums))
        return None, by_x, None if sums is None else sums.sum(0), None, None


def _gate_fields(out: Tensor, gates: Tensor, values: Tensor, activation: Activation) -> tuple[float, ...]:
    width = gates.shape[-1]
    return out.data_ptr(), gates.data_ptr(), values.data_ptr(), gates.numel() // width, width, *activation


def _gate(native: Native, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    out = torch.empty_like(gates)
    native.run("gate", gates.dtype, native.parts(gates.numel()), *_gate_fields(out, gates, values, activation))
    return out


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Native, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        ctx.native, ctx.activation = native, activation
        ctx.save_for_backward(gates, values)
        return _gate(native, gates, values, activation)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gates, values), upstream = ctx.saved_tensors, upstream.contiguous()
        by_gates, by_values = torch.empty_like(gates), torch.empty_like(values)
        fields = *_gate_fields(by_gates, gates, values, ctx.activation), upstream.data_ptr(), by_values.data_ptr()
        ctx.native.run("gate_backward", gates.dtype, ctx.native.parts(gates.numel()), *fields)
        return None, by_gates, by_values, None


def _rotate(native: Native, x: Tensor, cosines: Tensor, sines: Tensor, backward: bool = False) -> Tensor:
    x, (_, heads, rows, width) = readable(x), x.shape
    out = x.new_empty_strided(x.shape, (rows * heads * width, width, heads * width, 1))
    fields = out.data_ptr(), *heads_fields(x), cosines.data_ptr(), sines.data_ptr(), rows, heads, width, backward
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

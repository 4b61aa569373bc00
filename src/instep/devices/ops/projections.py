"""Linear layers, LoRA and the gated MLP as autograd functions, on any device's matmuls.

Products are added up in one output, and a weight's gradient in its fp32 sum, so no addition takes a pass of its own.
Projections of one input run together: its gradient is one such output, and their adapters' first matrices are stacked.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from instep.devices.ops import grad_accumulation
from instep.devices.ops.first_order import first_order_only

if TYPE_CHECKING:
    from instep.devices.ops.layers import Activation, LayerKernels

_TENSORS = 4  # a projection's first fields
_Gradients = tuple[Tensor | None, ...]


class Projection(NamedTuple):
    """A linear layer with any LoRA adapter: x @ weight.T + bias + scale * x @ lora_a.T @ lora_b.T."""

    weight: Tensor | None
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0
    dequantize: Callable[[torch.dtype], Tensor] | None = None
    """Makes a frozen weight that is not held as a matrix. It is called again in backward."""


def can_project(x: Tensor, *projections: Projection) -> bool:
    """Whether the functions here take these. Mixed dtypes and empty inputs are left to the model's own code."""
    dtype = x.dtype
    if any(tensor is not None and tensor.dtype is not dtype for tensor in _tensors(projections)):
        return False
    return x.numel() > 0 and not torch.is_autocast_enabled(x.device.type)


def project(kernels: "LayerKernels", x: Tensor, *projections: Projection, in_fp32: bool = False) -> Sequence[Tensor]:
    """Each projection of x: (..., inputs). `in_fp32` asks for the results in fp32."""
    if torch.is_grad_enabled():
        return _Project.apply(kernels, projections, in_fp32, x, *_tensors(projections))
    rows = _rows(x)
    outputs = _outputs(kernels, rows, _low_rank(kernels, rows, projections), projections, in_fp32)
    return [_shaped_like(x, output) for output in outputs]


def gated_mlp(
    kernels: "LayerKernels", x: Tensor, projections: Sequence[Projection], activation: "Activation"
) -> Tensor:
    """down(activation(gate(x)) * up(x)), which keeps only x, gate(x) and up(x) for backward.

    The projections are gate, up and down. Or they are two, and the first gives gate(x) and up(x) side by side.
    """
    *inward, down = projections
    if not torch.is_grad_enabled():
        gated = _widened(kernels, _rows(x), inward, activation)[0]
        return _shaped_like(x, project(kernels, gated, down)[0])
    stand_in, gated, low = _GatedMlp.apply(kernels, projections, activation, x, *_tensors(projections))
    return _Compute.apply(stand_in, lambda: _shaped_like(x, _outputs(kernels, gated, low, [down])[0]).detach())


def _tensors(projections: Sequence[Projection]) -> list[Any]:
    return [tensor for each in projections for tensor in each[:_TENSORS]]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(*x.shape[:-1], -1)


def _halves(outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
    return gate, up


def _matrix(projection: Projection, dtype: torch.dtype) -> Any:
    return projection.weight if projection.dequantize is None else projection.dequantize(dtype)


def _joined(parts: Sequence[Tensor | None], dim: int) -> Any:
    present = [part for part in parts if part is not None]
    return torch.cat(present, dim) if len(present) > 1 else next(iter(present), None)


def _by_adapter(joined: Tensor | None, projections: Sequence[Projection], dim: int) -> list[Any]:
    """Each projection's part of a tensor that has all their adapters' ranks along `dim`."""
    if joined is None or len(projections) == 1:
        return [joined] * len(projections)
    parts = iter(joined.split([len(each.lora_a) for each in projections if each.lora_a is not None], dim))
    return [None if each.lora_a is None else next(parts) for each in projections]


def _low_rank(kernels: "LayerKernels", rows: Tensor, projections: Sequence[Projection]) -> Tensor | None:
    """scale * rows @ lora_a.T of all adapters, side by side. The scale goes here, where the tensor is smallest."""
    adapters = [(each.lora_a, each.scale) for each in projections if each.lora_a is not None]
    if len({scale for _, scale in adapters}) > 1:
        adapters = [(lora_a * scale, 1.0) for lora_a, scale in adapters]
    return kernels.matmul(rows, _joined([a for a, _ in adapters], 0).T, scale=adapters[0][1]) if adapters else None


def _outputs(
    kernels: "LayerKernels", rows: Tensor, low: Tensor | None, projections: Sequence[Projection], in_fp32: bool = False
) -> list[Tensor]:
    def output(projection: Projection, own_low: Tensor | None) -> Tensor:
        weight = _matrix(projection, rows.dtype)
        if own_low is None or projection.lora_b is None:
            return kernels.matmul(rows, weight.T, projection.bias, in_fp32=in_fp32)
        # The small product comes first. Reading it back then hides behind the large one's arithmetic.
        total = kernels.matmul(own_low, projection.lora_b.T, projection.bias, in_fp32=in_fp32)
        kernels.add_matmul(total, rows, weight.T)
        return total

    return list(map(output, projections, _by_adapter(low, projections, 1)))


def _widened(
    kernels: "LayerKernels", rows: Tensor, inward: Sequence[Projection], activation: "Activation"
) -> tuple[Tensor, Sequence[Tensor], Tensor | None]:
    """The MLP's activations, the outputs of the projections before them, and those projections' low-rank product."""
    low = _low_rank(kernels, rows, inward)
    outputs = _outputs(kernels, rows, low, inward)
    return kernels.gate(*_halves(outputs), activation), outputs, low


class _Backward:
    """The backward pass of one input's projections. It holds no tensor: those go through `save_for_backward`."""

    def __init__(self, kernels: "LayerKernels", projections: Sequence[Projection]) -> None:
        self._kernels, self._constants = kernels, [each[_TENSORS:] for each in projections]
        self._ids = [
            [id(tensor) if tensor is not None and tensor.requires_grad else None for tensor in _tensors([each])]
            for each in projections
        ]
        self.reads_input = any(weight_id or a_id for weight_id, _, a_id, _ in self._ids)

    def restore(self, tensors: Sequence[Any], low: Tensor | None, upstreams: Sequence[Tensor]) -> "_Restored":
        projections = [
            Projection(*tensors[_TENSORS * index : _TENSORS * (index + 1)], *constants)
            for index, constants in enumerate(self._constants)
        ]
        by_lows = [
            None if each.lora_b is None else self._kernels.matmul(upstream, each.lora_b, scale=each.scale)
            for each, upstream in zip(projections, upstreams, strict=True)
        ]
        return _Restored(projections, low, upstreams, _joined(by_lows, 1))

    def by_input(self, saved: "_Restored") -> Tensor:
        total = None
        if saved.by_low is not None:
            total = self._kernels.matmul(saved.by_low, _joined([each.lora_a for each in saved.projections], 0))
        for projection, upstream in zip(saved.projections, saved.upstreams, strict=True):
            if total is None:
                total = self._kernels.matmul(upstream, _matrix(projection, upstream.dtype))
            else:
                self._kernels.add_matmul(total, upstream, _matrix(projection, upstream.dtype))
        assert total is not None
        return total

    def by_parameters(self, saved: "_Restored", rows: Tensor) -> _Gradients:
        by_stacked = None
        if saved.by_low is not None and any(a_id for _, _, a_id, _ in self._ids):
            by_stacked = self._kernels.matmul(saved.by_low.T, rows, in_fp32=True)
        lows, by_as = _by_adapter(saved.low, saved.projections, 1), _by_adapter(by_stacked, saved.projections, 0)
        gradients: _Gradients = ()
        for ids, upstream, low, by_a in zip(self._ids, saved.upstreams, lows, by_as, strict=True):
            weight_id, bias_id, a_id, b_id = ids
            gradients += (
                self._by_matrix(weight_id, upstream, rows),
                None if bias_id is None else upstream.sum(0),
                None if a_id is None else grad_accumulation.hand_over(a_id, by_a),
                self._by_matrix(b_id, upstream, low),
            )
        return gradients

    def _by_matrix(self, parameter_id: int | None, upstream: Tensor, rows: Tensor) -> Tensor | None:
        if parameter_id is None:
            return None
        total = grad_accumulation.take(parameter_id)
        if total is None:
            return self._kernels.matmul(upstream.T, rows)
        self._kernels.add_matmul(total, upstream.T, rows)
        return None


class _Restored(NamedTuple):
    """Projections' tensors in backward, with the gradients of their outputs and of their low-rank product."""

    projections: Sequence[Projection]
    low: Tensor | None
    upstreams: Sequence[Tensor]
    by_low: Tensor | None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, projections: Any, in_fp32: bool, x: Tensor, *tensors: Any) -> Any:
        rows = _rows(x)
        low = _low_rank(kernels, rows, projections)
        outputs = _outputs(kernels, rows, low, projections, in_fp32)
        ctx.step, ctx.shape, ctx.dtype = _Backward(kernels, projections), x.shape, x.dtype
        ctx.save_for_backward(rows if ctx.step.reads_input else None, low, *tensors)
        # A view that a function returns could not be changed in place.
        return tuple(_shaped_like(x, output).detach() for output in outputs)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *upstreams: Tensor) -> _Gradients:
        rows, low, *tensors = ctx.saved_tensors
        saved = ctx.step.restore(tensors, low, [_rows(upstream).to(ctx.dtype) for upstream in upstreams])
        by_x = ctx.step.by_input(saved).view(ctx.shape) if ctx.needs_input_grad[3] else None
        return None, None, None, by_x, *ctx.step.by_parameters(saved, rows)


class _GatedMlp(torch.autograd.Function):
    """The MLP's whole backward pass, and its forward up to the last product, for which it returns a stand-in.

    Activation checkpointing stops running a block again once all is saved, so it never computes that product twice.
    """

    @staticmethod
    def forward(ctx: Any, kernels: Any, projections: Any, activation: Any, x: Tensor, *tensors: Any) -> Any:
        rows, inward, down = _rows(x), projections[:-1], projections[-1:]
        gated, outputs, inward_low = _widened(kernels, rows, inward, activation)
        low = _low_rank(kernels, gated, down)
        ctx.kernels, ctx.activation, ctx.shape, ctx.count = kernels, activation, x.shape, len(inward)
        ctx.inward, ctx.down = _Backward(kernels, inward), _Backward(kernels, down)
        ctx.save_for_backward(rows, inward_low, low, *outputs, *tensors)
        ctx.mark_non_differentiable(*(tensor for tensor in (gated, low) if tensor is not None))
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(x.shape), gated, low

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, *_: None) -> _Gradients:
        kernels, inward, down = ctx.kernels, ctx.inward, ctx.down
        rows, inward_low, low, *rest = ctx.saved_tensors
        outputs, tensors = rest[: ctx.count], rest[ctx.count :]

        saved = down.restore(tensors[-_TENSORS:], low, [_rows(upstream)])
        by_outputs = [torch.empty_like(output) for output in outputs]
        gated = kernels.gate_backward(*_halves(outputs), ctx.activation, down.by_input(saved), *_halves(by_outputs))
        by_down = down.by_parameters(saved, gated)
        del gated
        saved = inward.restore(tensors, inward_low, by_outputs)
        by_x = inward.by_input(saved).view(ctx.shape) if ctx.needs_input_grad[3] else None
        return None, None, None, by_x, *inward.by_parameters(saved, rows), *by_down


class _Compute(torch.autograd.Function):
    """The value of a stand-in, which gets its gradient."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None

"""Linear layers, LoRA and the gated MLP as autograd functions, on any device's matmuls.

Products are added up in one output, and a weight's gradient in its fp32 sum, so no addition takes a pass of its own.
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
    for projection in projections:
        for tensor in projection[:_TENSORS]:
            if tensor is not None and tensor.dtype is not dtype:  # type: ignore[union-attr]
                return False
    return x.numel() > 0 and not torch.is_autocast_enabled(x.device.type)


def project(kernels: "LayerKernels", x: Tensor, projection: Projection, *, in_fp32: bool = False) -> Tensor:
    """The projection of x: (..., inputs). `in_fp32` asks for the result in fp32."""
    if torch.is_grad_enabled():
        return _Project.apply(kernels, projection, in_fp32, x, *projection[:_TENSORS])
    return _shaped_like(x, _forward(kernels, _rows(x), projection, in_fp32)[0])


def gated_mlp(
    kernels: "LayerKernels", x: Tensor, projections: Sequence[Projection], activation: "Activation"
) -> Tensor:
    """down(activation(gate(x)) * up(x)), which keeps only x, gate(x) and up(x) for backward.

    The projections are gate, up and down. Or they are two, and the first gives gate(x) and up(x) side by side.
    """
    *inward, down = projections
    if not torch.is_grad_enabled():
        rows = _rows(x)
        gated = kernels.gate(*_halves([_forward(kernels, rows, each)[0] for each in inward]), activation)
        return _shaped_like(x, _forward(kernels, gated, down)[0])
    tensors = [tensor for each in projections for tensor in each[:_TENSORS]]
    stand_in, gated, low = _GatedMlp.apply(kernels, projections, activation, x, *tensors)
    return _Compute.apply(stand_in, lambda: _shaped_like(x, _output(kernels, gated, low, down)).detach())


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(*x.shape[:-1], -1)


def _halves(outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
    return gate, up


def _matrix(projection: Projection, dtype: torch.dtype) -> Any:
    return projection.weight if projection.dequantize is None else projection.dequantize(dtype)


def _low_rank(kernels: "LayerKernels", rows: Tensor, projection: Projection) -> Tensor | None:
    """scale * rows @ lora_a.T. The scale goes here, where the tensor is smallest."""
    return None if projection.lora_a is None else kernels.matmul(rows, projection.lora_a.T, scale=projection.scale)


def _output(
    kernels: "LayerKernels", rows: Tensor, low: Tensor | None, projection: Projection, in_fp32: bool = False
) -> Tensor:
    weight = _matrix(projection, rows.dtype)
    if low is None or projection.lora_b is None:
        return kernels.matmul(rows, weight.T, projection.bias, in_fp32=in_fp32)
    # The small product comes first. Reading it back then hides behind the large one's arithmetic.
    output = kernels.matmul(low, projection.lora_b.T, projection.bias, in_fp32=in_fp32)
    kernels.add_matmul(output, rows, weight.T)
    return output


def _forward(
    kernels: "LayerKernels", rows: Tensor, projection: Projection, in_fp32: bool = False
) -> tuple[Tensor, Tensor | None]:
    low = _low_rank(kernels, rows, projection)
    return _output(kernels, rows, low, projection, in_fp32), low


class _Backward:
    """One projection's backward pass. It holds no tensor: those go through `save_for_backward`, and so its hooks."""

    def __init__(self, kernels: "LayerKernels", projection: Projection) -> None:
        self._kernels, self._constants = kernels, projection[_TENSORS:]
        tensors: Any = projection[:_TENSORS]
        self._weight_id, self._bias_id, self._a_id, self._b_id = (
            id(tensor) if tensor is not None and tensor.requires_grad else None for tensor in tensors
        )
        self.reads_input = self._weight_id is not None or self._a_id is not None

    def restore(self, tensors: Sequence[Any], low: Tensor | None, upstream: Tensor) -> "_Restored":
        projection = Projection(*tensors, *self._constants)
        scale, lora_b = projection.scale, projection.lora_b
        by_low = None if lora_b is None else self._kernels.matmul(upstream, lora_b, scale=scale)
        return _Restored(projection, low, upstream, by_low)

    def by_input(self, saved: "_Restored", total: Tensor | None = None) -> Tensor:
        """The input's gradient, added in place to `total` if there is one."""
        products = [(saved.upstream, _matrix(saved.projection, saved.upstream.dtype))]
        if saved.by_low is not None:
            products.insert(0, (saved.by_low, saved.projection.lora_a))
        if total is None:
            total = self._kernels.matmul(*products.pop(0))
        for left, right in products:
            self._kernels.add_matmul(total, left, right)
        return total

    def by_parameters(self, saved: "_Restored", rows: Tensor | None) -> _Gradients:
        return (
            self._by_matrix(self._weight_id, saved.upstream, rows),
            None if self._bias_id is None else saved.upstream.sum(0),
            self._by_matrix(self._a_id, saved.by_low, rows),
            self._by_matrix(self._b_id, saved.upstream, saved.low),
        )

    def _by_matrix(self, parameter_id: int | None, upstream: Any, rows: Any) -> Tensor | None:
        if parameter_id is None:
            return None
        total = grad_accumulation.take(parameter_id)
        if total is None:
            return self._kernels.matmul(upstream.T, rows)
        self._kernels.add_matmul(total, upstream.T, rows)
        return None


class _Restored(NamedTuple):
    """A projection's tensors in backward, with the gradients of its output and of its low-rank product."""

    projection: Projection
    low: Tensor | None
    upstream: Tensor
    by_low: Tensor | None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, projection: Projection, in_fp32: bool, x: Tensor, *tensors: Any) -> Tensor:
        rows = _rows(x)
        output, low = _forward(kernels, rows, projection, in_fp32)
        ctx.step, ctx.shape, ctx.dtype = _Backward(kernels, projection), x.shape, x.dtype
        ctx.save_for_backward(rows if ctx.step.reads_input else None, low, *tensors)
        return _shaped_like(x, output).detach()  # a view that a function returns could not be changed in place

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        rows, low, *tensors = ctx.saved_tensors
        saved = ctx.step.restore(tensors, low, _rows(upstream).to(ctx.dtype))
        by_x = ctx.step.by_input(saved).view(ctx.shape) if ctx.needs_input_grad[3] else None
        return None, None, None, by_x, *ctx.step.by_parameters(saved, rows)


class _GatedMlp(torch.autograd.Function):
    """The MLP's whole backward pass, and its forward up to the last product, for which it returns a stand-in.

    Activation checkpointing stops running a block again once all is saved, so it never computes that product twice.
    """

    @staticmethod
    def forward(ctx: Any, kernels: Any, projections: Any, activation: str, x: Tensor, *tensors: Any) -> Any:
        rows, down = _rows(x), projections[-1]
        outputs, lows = zip(*(_forward(kernels, rows, each) for each in projections[:-1]), strict=True)
        gated = kernels.gate(*_halves(outputs), activation)
        low = _low_rank(kernels, gated, down)
        ctx.kernels, ctx.activation, ctx.shape = kernels, activation, x.shape
        ctx.steps = [_Backward(kernels, each) for each in projections]
        ctx.save_for_backward(rows, *outputs, *lows, low, *tensors)
        ctx.mark_non_differentiable(*(tensor for tensor in (gated, low) if tensor is not None))
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(x.shape), gated, low

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, *_: None) -> _Gradients:
        *inward, down = ctx.steps
        rows, *rest = ctx.saved_tensors
        count = len(inward)
        outputs, lows, flat = rest[:count], rest[count : 2 * count + 1], rest[2 * count + 1 :]
        tensors = [flat[start : start + _TENSORS] for start in range(0, len(flat), _TENSORS)]

        saved = down.restore(tensors[-1], lows[-1], _rows(upstream))
        by_outputs = [torch.empty_like(output) for output in outputs]
        gated = ctx.kernels.gate_backward(*_halves(outputs), ctx.activation, down.by_input(saved), *_halves(by_outputs))
        by_down = down.by_parameters(saved, gated)
        del gated
        by_x = None
        by_inward: _Gradients = ()
        for step, own, low, by_output in zip(inward, tensors[:-1], lows[:-1], by_outputs, strict=True):
            saved = step.restore(own, low, by_output)
            by_x = step.by_input(saved, by_x) if ctx.needs_input_grad[3] else None
            by_inward += step.by_parameters(saved, rows)
        return None, None, None, None if by_x is None else by_x.view(ctx.shape), *by_inward, *by_down


class _Compute(torch.autograd.Function):
    """The value of a stand-in, which gets its gradient."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None

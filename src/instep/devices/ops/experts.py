"""The parts of a layer of routed experts as autograd functions, on any device's grouped matmuls.

A token has one row for each expert that it chose, and the rows are sorted by expert. All shapes follow from the number
of tokens, so the host need not wait to learn them. No sum depends on the order in which a device's threads finish.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops import grad_accumulation
from instep.devices.ops.first_order import first_order_only
from instep.devices.ops.grouped_matmul import Groups
from instep.devices.ops.layers import Activation, LayerKernels


class Routing(NamedTuple):
    """Where the tokens' rows are once they are sorted by expert."""

    groups: Groups
    order: Tensor
    """For each row, its place among the flattened choices."""
    places: Tensor
    """For each token, its rows: (tokens, choices)."""

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Routing":
        """choices: (tokens, choices), each the index of an expert."""
        chosen, order = choices.flatten().sort(stable=True)
        everyone = torch.arange(experts, dtype=chosen.dtype, device=chosen.device)
        ends = torch.searchsorted(chosen, everyone, right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(Groups(ends), order, places.view(choices.shape))


class Stack(NamedTuple):
    """One matrix for each expert, however a parameter holds them."""

    parameter: Tensor | None
    view: Callable[[Tensor], Tensor]
    """Views the parameter, or its gradient, as (experts, inputs, outputs)."""
    dequantize: Callable[[torch.dtype], Tensor] | None = None
    """Makes a frozen stack that no parameter holds. It is called again in backward."""

    def matrices(self, dtype: torch.dtype) -> Tensor:
        held: Any = self.parameter if self.dequantize is None else self.dequantize(dtype)
        matrices = self.view(held.to(dtype))
        if 1 in matrices.stride()[1:]:
            return matrices
        # In the order of its memory, which makes the copy a plain transpose.
        is_by_inputs = matrices.stride(1) < matrices.stride(2)
        return _copy(matrices.mT).mT if is_by_inputs else _copy(matrices)


def _copy(matrices: Tensor) -> Tensor:
    return matrices.flatten(1).clone(memory_format=torch.contiguous_format).view(matrices.shape)


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """The rows, from x: (tokens, width)."""
    return _Dispatch.apply(x, routing.order, routing.places)


def combine(rows: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows. weights: (tokens, choices)."""
    return _Combine.apply(rows, weights.to(rows.dtype), routing.order, routing.places)


def grouped_linear(
    kernels: LayerKernels, rows: Tensor, groups: Groups, stack: Stack, bias: Tensor | None = None
) -> Tensor:
    """Each row through its expert's matrix. bias: (experts, outputs)."""
    return _GroupedLinear.apply(kernels, groups, stack, rows, stack.parameter, bias)


def gate(kernels: LayerKernels, rows: Tensor, activation: Activation) -> Tensor:
    """activation(first half) * second half, which keeps only its input for backward."""
    return _Gate.apply(kernels, activation, rows.contiguous())


def _sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    return F.embedding_bag(places, rows.detach(), mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, order // places.shape[1])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(upstream, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, order, places)
        return _sum_rows(rows, places, weights.detach())

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, order, places = ctx.saved_tensors
        by_rows = upstream.index_select(0, order // places.shape[1])
        by_weights = None if rows is None else (by_rows * rows).sum(1)[places]
        return by_rows.mul_(weights.flatten()[order, None]), by_weights, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: LayerKernels, activation: Activation, rows: Tensor) -> Tensor:
        ctx.kernels, ctx.activation = kernels, activation
        ctx.save_for_backward(rows)
        first, second = rows.chunk(2, 1)
        return kernels.gate(first, second, activation)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        by_rows = torch.empty_like(rows)
        ctx.kernels.gate_backward(*rows.chunk(2, 1), ctx.activation, upstream, *by_rows.chunk(2, 1))
        return None, None, by_rows


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: LayerKernels, groups: Groups, stack: Stack, rows: Tensor, parameter: Any, bias: Any
    ) -> Tensor:
        ctx.kernels, ctx.groups, ctx.stack = kernels, groups, stack._replace(parameter=None)
        ctx.parameter_id = id(parameter)
        ctx.save_for_backward(rows if ctx.needs_input_grad[4] else None, parameter)
        bias = None if bias is None else bias.to(rows.dtype)
        # A view that a function returns could not be changed in place.
        return kernels.grouped_matmul(rows, stack.matrices(rows.dtype), groups, bias).detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, parameter = ctx.saved_tensors
        kernels, groups, stack = ctx.kernels, ctx.groups, ctx.stack._replace(parameter=parameter)
        by_rows = by_parameter = by_bias = None
        if ctx.needs_input_grad[3]:
            by_rows = kernels.grouped_matmul(upstream, stack.matrices(upstream.dtype).mT, groups)
        if ctx.needs_input_grad[4]:
            total = grad_accumulation.take(ctx.parameter_id)
            if total is None:
                total = by_parameter = torch.zeros_like(parameter, dtype=torch.float32)
            _add_products(kernels, stack.view(total), rows, upstream, groups)
        if ctx.needs_input_grad[5]:
            by_bias = upstream.new_zeros(len(groups.ends), upstream.shape[1], dtype=torch.float32)
            kernels.add_grouped_matmul(by_bias[:, None], upstream.new_ones(len(upstream), 1), upstream, groups)
        return None, None, None, by_rows, by_parameter, by_bias


def _add_products(kernels: LayerKernels, total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    """`add_grouped_matmul` for a total with any strides."""
    if total.stride(1) < total.stride(2):
        total, left, right = total.mT, right, left
    if total.is_contiguous():
        kernels.add_grouped_matmul(total, left, right, groups)
    else:
        kernels.add_grouped_matmul(products := total.new_zeros(total.shape), left, right, groups)
        total.add_(products)

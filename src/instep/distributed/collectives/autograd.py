"""Differentiable collectives. The loss is taken to be the sum of every rank's loss."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from instep.distributed.collectives.api import Collectives


def _own_copy(tensor: Tensor, dummy: bool) -> Tensor:
    """A copy that is safe to reduce in place.

    A dummy micro-batch's values are replaced with zeros and not scaled, since they need not be finite.
    """
    return tensor.new_zeros(tensor.shape) if dummy else tensor.clone(memory_format=torch.contiguous_format)


class AllReduce(torch.autograd.Function):
    """The sum over the ranks, whose backward pass is an all-reduce too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collectives: Collectives, dummy: bool) -> Tensor:
        ctx.collectives, ctx.dummy = collectives, dummy
        return collectives.all_reduce(_own_copy(tensor, dummy))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = AllReduce.apply(gradient, ctx.collectives, ctx.dummy)
        return torch.zeros_like(total) if ctx.dummy else total, None, None


class AllGather(torch.autograd.Function):
    """All ranks' rows, joined. The backward pass sums the gradients and keeps this rank's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, collectives: Collectives, dummy: bool) -> Tensor:
        parts = collectives.all_gather_uneven(rows[:0] if dummy else rows)
        ctx.collectives, ctx.dummy, ctx.shape = collectives, dummy, rows.shape
        ctx.start = sum(map(len, parts[: collectives.rank]))
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = ctx.collectives.all_reduce(_own_copy(gradient, ctx.dummy))
        own = total.new_zeros(ctx.shape) if ctx.dummy else total[ctx.start : ctx.start + ctx.shape[0]]
        return own.view(ctx.shape), None, None

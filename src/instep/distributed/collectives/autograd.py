"""Collectives that gradients flow through. The loss is taken to be the sum of every rank's loss."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from instep.distributed.collectives.api import Collectives


def _own_copy(tensor: Tensor, filling: bool) -> Tensor:
    """Safe to reduce in place. A filler's values are replaced and not scaled, since they need not be finite."""
    return tensor.new_zeros(tensor.shape) if filling else tensor.clone(memory_format=torch.contiguous_format)


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collectives: Collectives, filling: bool) -> Tensor:
        ctx.collectives, ctx.filling = collectives, filling
        return collectives.all_reduce(_own_copy(tensor, filling))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = AllReduce.apply(gradient, ctx.collectives, ctx.filling)
        return torch.zeros_like(total) if ctx.filling else total, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, collectives: Collectives, filling: bool) -> Tensor:
        parts = collectives.all_gather_uneven(rows[:0] if filling else rows)
        ctx.collectives, ctx.filling, ctx.shape = collectives, filling, rows.shape
        ctx.start = sum(map(len, parts[: collectives.rank]))
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = ctx.collectives.all_reduce(_own_copy(gradient, ctx.filling))
        own = total.new_zeros(ctx.shape) if ctx.filling else total[ctx.start : ctx.start + ctx.shape[0]]
        return own.view(ctx.shape), None, None

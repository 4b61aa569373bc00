"""Fused gradient accumulation: a kernel adds a weight's gradient straight to its fp32 sum over the micro-batches.

That spares a temporary as large as the weight. The engine offers its sums only during its own backward pass. In any
other, kernels hand their gradients to autograd.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class GradientSum(NamedTuple):
    """A parameter's gradient sum, and a callback that records that the parameter got a gradient."""

    total: Tensor
    note_use: Callable[[], None]


_offers: dict[int, GradientSum] = {}


@contextmanager
def accumulating_into(offers: Mapping[int, GradientSum]) -> Iterator[None]:
    """Inside, kernels may add to these sums. The keys are the `id`s of the parameters."""
    _offers.update(offers)
    try:
        yield
    finally:
        for key in offers:
            del _offers[key]


def take(parameter_id: int) -> Tensor | None:
    """The parameter's sum, if it is on offer. The caller must then add to it, and give autograd no gradient."""
    offer = _offers.get(parameter_id)
    if offer is None or offer.total.dtype != torch.float32:
        return None
    offer.note_use()
    return offer.total


def hand_over(parameter_id: int, gradient: Tensor) -> Tensor | None:
    """Add a gradient to the parameter's sum if that is on offer, unrounded. Otherwise return it, for autograd."""
    total = take(parameter_id)
    if total is None:
        return gradient
    total.add_(gradient)
    return None

"""Stochastic rounding, which takes trained weights to half precision without losing what they learnt."""

import torch
from torch import Tensor

from instep.seeds import derive_seed

_CHUNK = 1 << 22


def rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The weight in `dtype`. Each value goes to one of its two neighbours, with odds that make it right on average.

    A short run moves most weights by less than half a step of bf16, and the nearest value is then the one that they
    began as. The draws depend on `name` alone. `weight` is on the host.
    """
    nearest = weight.detach().to(dtype).contiguous()
    if not weight.is_floating_point() or dtype.itemsize >= weight.dtype.itemsize:
        return nearest
    generator = torch.Generator().manual_seed(derive_seed(0, "rounding", name))
    for exact, near in zip(weight.detach().flatten().split(_CHUNK), nearest.view(-1).split(_CHUNK), strict=True):
        error = exact - near
        far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error).to(dtype))
        chance = error / (far.to(exact.dtype) - near)
        near.copy_(torch.where(torch.rand(near.shape, generator=generator) < chance, far, near))
    return nearest

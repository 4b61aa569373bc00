"""Stochastic rounding, which takes trained weights to half precision without losing what they learnt."""

import torch
from torch import Tensor

from instep.seeds import derive_seed

_ELEMENTS_PER_THREAD = 1 << 16
"""So few that the temporaries stay in the cache."""
_INTEGERS = {2: torch.int16, 4: torch.int32}


def rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The weight in `dtype`. Each value goes to one of its two neighbours, with odds that make it right on average.

    A short run moves most weights by less than half a step of bf16, and the nearest value is then the one that they
    began as. The draws depend on `name` alone. `weight` is on the host.
    """
    nearest = weight.detach().to(dtype).contiguous()
    if not weight.is_floating_point() or dtype.itemsize >= weight.dtype.itemsize:
        return nearest
    generator = torch.Generator().manual_seed(derive_seed(0, "rounding", name))
    chunk = _ELEMENTS_PER_THREAD * torch.get_num_threads()
    for exact, near in zip(weight.detach().flatten().split(chunk), nearest.view(-1).split(chunk), strict=True):
        # A float's neighbour away from zero has the next bit pattern. `nextafter` is not vectorised in half precision.
        bits, size = near.view(_INTEGERS[dtype.itemsize]), near.to(exact.dtype).abs_()
        error = exact.abs().sub_(size)
        step = error.sign().to(bits.dtype)
        spacing = (bits + step).view(dtype).to(exact.dtype).abs_().sub_(size)
        bits += step.mul_(torch.rand(len(near), generator=generator).lt_(error.div_(spacing)).to(bits.dtype))
    return nearest

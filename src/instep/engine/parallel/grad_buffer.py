"""Gradient sums in flat buffers, so that reducing, scaling and zeroing are one call each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# Gradients start on multiples of this, for vector instructions, and the norm is summed in such runs, for accuracy.
_ALIGNMENT = 256


class Bucket(NamedTuple):
    """The gradients, or parts of them, that one collective adds up over the ranks."""

    names: frozenset[str]
    reduce: Callable[[], object]


class GradBuffer:
    """Flat buffers for gradients, one for each dtype, with a view for each tensor in `like` that has its strides."""

    def __init__(self, like: Mapping[str, Tensor], device: torch.device) -> None:
        sizes: dict[torch.dtype, int] = defaultdict(int)
        offsets = {}
        for name, tensor in like.items():
            offsets[name] = sizes[tensor.dtype]
            sizes[tensor.dtype] += math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT
        flats = {dtype: torch.zeros(size, dtype=dtype, device=device) for dtype, size in sizes.items()}
        self.flats = list(flats.values())
        self.views = {name: flats[t.dtype].as_strided(t.shape, t.stride(), offsets[name]) for name, t in like.items()}

    def zero(self) -> None:
        for flat in self.flats:
            flat.zero_()

    def stretches(self, size: int) -> Iterator[tuple[frozenset[str], Tensor]]:
        """The buffers from their end, in stretches of about `size` bytes, each with its gradients' names."""
        for flat in reversed(self.flats):
            length = math.ceil(size / flat.itemsize / _ALIGNMENT) * _ALIGNMENT
            views = {name: view for name, view in self.views.items() if view.dtype == flat.dtype}
            for end in range(len(flat), 0, -length):
                start = max(0, end - length)
                names = (name for name, view in views.items() if start - view.numel() < view.storage_offset() < end)
                yield frozenset(names), flat[start:end]


def scale(tensors: Iterable[Tensor], factor: float) -> None:
    if factor != 1:
        for tensor in tensors:
            tensor.mul_(factor)


def sums_of_squares(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Scalars that add up to the squared L2 norm of these contiguous tensors."""
    sums = []
    for tensor in tensors:
        flat = tensor.view(-1)
        even = len(flat) - len(flat) % _ALIGNMENT
        pieces = [piece for piece in (flat[:even].view(-1, _ALIGNMENT), flat[None, even:]) if piece.numel()]
        sums += [torch.linalg.vector_norm(piece, dim=1).square().sum() for piece in pieces]
    return sums

"""Pinned host memory for what is offloaded."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from instep.devices.ops.host_link import HostLink

_ALIGNMENT = 256
_USUAL_SLAB_BYTES = 1 << 32


def pinned_like(like: Mapping[str, Tensor], link: HostLink) -> Iterator[tuple[str, Tensor]]:
    """Host tensors with these shapes, strides and dtypes, not yet filled, which the device can copy by itself.

    They share a few slabs whose sizes are powers of two. torch rounds each pinned block up to one, so a block for each
    tensor could take twice the memory. A slab is taken only when its first tensor is asked for.
    """
    for dtype in {tensor.dtype for tensor in like.values()}:
        sizes = {name: math.ceil(t.numel() / _ALIGNMENT) * _ALIGNMENT for name, t in like.items() if t.dtype == dtype}
        unplaced = sum(sizes.values())
        unused: list[Tensor] = []
        for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
            index = next((index for index, rest in enumerate(unused) if len(rest) >= size), len(unused))
            if index == len(unused):
                filled = min(1 << (unplaced // 2).bit_length(), _USUAL_SLAB_BYTES // dtype.itemsize)
                unused.append(link.empty_on_host(max(filled, 1 << (size - 1).bit_length()), dtype))
            yield name, unused[index].as_strided(like[name].shape, like[name].stride())
            unused[index], unplaced = unused[index][size:], unplaced - size


def pinned_copies(
    tensors: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype], link: HostLink
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's values in pinned memory, in its dtype from `dtypes`. The caller can free each as its copy comes."""
    like = {name: torch.empty_like(tensor, dtype=dtypes[name], device="meta") for name, tensor in tensors.items()}
    for name, copy in pinned_like(like, link):
        yield name, copy.copy_(tensors[name].detach())

"""Transforms that compute again in backward what they did not keep: activation checkpointing, and tiles along a row."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_MOST_TILES = 16
"""More would save little, and autograd adds up the tiles' weight gradients in the compute precision."""


def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing, as a transform of a block's forward."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # torch looks only at positional tensors, both for the device whose random state to keep and for what to save.
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    tensors = [kwargs.pop(name) for name in names]

    def run(*values: Any) -> Any:
        return forward(*values[len(names) :], **dict(zip(names, values, strict=False)), **kwargs)

    return checkpoint(run, *tensors, *args, use_reentrant=False)


def tile_length(length: int, width: int) -> int:
    """The positions in one tile of a row. With under a quarter of the width, reading the weights would dominate."""
    return max(math.ceil(length / _MOST_TILES), width // 4)


def tiled(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A module that treats each position alone, run on one tile of the row at a time, in backward too.

    In training mode it runs whole, since dropout would draw other numbers for tiles.
    """
    if module.training or kwargs or len(args) != 1:
        return forward(*args, **kwargs)
    (row,) = args
    dim = position_dim(row)
    tiles = row.split(tile_length(row.shape[dim], row.shape[-1]), dim)
    if not torch.is_grad_enabled():
        return joined([forward(tile) for tile in tiles]) if len(tiles) > 1 else forward(row)
    return joined([checkpoint(forward, tile, use_reentrant=False, preserve_rng_state=False) for tile in tiles])


def joined(results: list[Any]) -> Any:
    """The row's result from its tiles'. Each is a tensor, or a tuple of them, such as an output and its routing."""
    if isinstance(results[0], tuple):
        return tuple(joined(list(parts)) for parts in zip(*results, strict=True))
    return torch.cat(results, position_dim(results[0]))


def position_dim(row: Tensor) -> int:
    """The dimension to cut along: in (positions, width) the first, and in (batch, positions, ..., width) the second."""
    return 0 if row.dim() == 2 else 1

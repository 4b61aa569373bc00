"""AdamW's moments in 8 bits an element: the stored format, and its encoding in plain torch.

A value's *level* is the top of its fp32 pattern: the exponent and three bits of the mantissa, so eight levels to a
doubling. A row (the last dimension) is cut into blocks, each with a *base* level, and an element keeps how far its
level lies above that base. A weight's shards are cut between rows, so nothing here depends on them.

    exp_avg      int8    the sign, and 127 levels: down to 2**-16 of the block's largest, below which it is 0
    exp_avg_sq   uint8   256 levels: down to 2**-32 of the block's largest, below which it stays at the base
    ..._base     int16   for each block

The second moment is the update's divisor, which is why it is never flushed to zero. Rounding is stochastic, because a
step's change is often under half a level, and rounding to the nearest would lose it every time. Unlike a scale that
follows the block's largest value (Dettmers et al., 2022), a base leaves the levels where they are, so a value that does
not change is not rounded again.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
DROPPED_BITS = 20
FIRST_LEVELS, SECOND_LEVELS = 127, 255
KEYS = ("exp_avg", "exp_avg_sq", "exp_avg_base", "exp_avg_sq_base")
BYTES_AN_ELEMENT = 2 + 4 / BLOCK
_SHORTEST_ROW = 32


def is_quantizable(shape: tuple[int, ...]) -> bool:
    """Whether such a weight's moments are kept in 8 bits. Dimension 0 plays no part, since shards differ in it."""
    return len(shape) > 1 and shape[-1] >= _SHORTEST_ROW


def zeros_for(weight: Tensor) -> dict[str, Tensor]:
    blocks = (*weight.shape[:-1], math.ceil(weight.shape[-1] / BLOCK))
    layouts = [(weight.shape, torch.int8), (weight.shape, torch.uint8), (blocks, torch.int16), (blocks, torch.int16)]
    return {key: weight.new_zeros(shape, dtype=dtype) for key, (shape, dtype) in zip(KEYS, layouts, strict=True)}


def rounding_noise(step: int) -> Tensor:
    """What a step adds to the dropped bits, for each moment and place in a block: (2, BLOCK), on the host."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(1 << DROPPED_BITS, (2, BLOCK), dtype=torch.int32, generator=generator)


def in_blocks(values: Tensor) -> Tensor:
    """(..., row) as (..., blocks, BLOCK), with zeros after the row's end."""
    padding = -values.shape[-1] % BLOCK
    return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, BLOCK))


def in_rows(blocks: Tensor, length: int) -> Tensor:
    """The inverse of `in_blocks`, for rows of this length."""
    return blocks.flatten(-2)[..., :length]


def decode(state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Both moments in fp32, in blocks."""
    first, second = in_blocks(state["exp_avg"]), in_blocks(state["exp_avg_sq"])
    magnitudes = _values(first.abs(), state["exp_avg_base"])
    return magnitudes.mul_(first.sign()), _values(second, state["exp_avg_sq_base"])


def encode(first: Tensor, second: Tensor, noise: Tensor, state: Mapping[str, Tensor]) -> None:
    """Round both moments, which are in blocks, into `state`. They are overwritten."""
    length = state["exp_avg"].shape[-1]
    second.flatten(-2)[..., length:] = 0  # the padding was decoded as the base, and must not hold it up
    signs = first.sign().to(torch.int8)
    codes = _codes(first.abs_(), noise[0], FIRST_LEVELS, state["exp_avg_base"])
    state["exp_avg"].copy_(in_rows(signs.mul_(codes.to(torch.int8)), length))
    state["exp_avg_sq"].copy_(in_rows(_codes(second, noise[1], SECOND_LEVELS, state["exp_avg_sq_base"]), length))


def _values(codes: Tensor, bases: Tensor) -> Tensor:
    return codes.int().add_(bases.int()[..., None]).bitwise_left_shift_(DROPPED_BITS).view(torch.float32)


def _codes(magnitudes: Tensor, noise: Tensor, span: int, bases: Tensor) -> Tensor:
    """Each value's level above its block's base, which is written to `bases`."""
    levels = magnitudes.view(torch.int32).add_(noise).bitwise_right_shift_(DROPPED_BITS)
    lowest = levels.amax(-1).sub_(span).clamp_(min=0)
    bases.copy_(lowest)
    return levels.sub_(lowest[..., None]).clamp_(min=0)

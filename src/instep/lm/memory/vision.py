"""The memory of a vision tower's activations.

The tower has one image, or a few tiles, at a time. It runs before the first layer, and if it trains, again after the
last one's backward. So its peak is a moment of its own, and does not grow with the micro-batch.
"""

import math
from dataclasses import dataclass

from transformers import PreTrainedModel

from instep.data.images.families import FAMILIES, TowerShape
from instep.lm.hf.loading import other_towers

_FP32 = 4


@dataclass(frozen=True)
class TowerSizes:
    """The sizes of a vision tower, and of the largest image that it will be given."""

    shape: TowerShape
    trains: bool
    is_resizable: bool
    """Whether --image-size applies to it."""
    image_tokens: int = 0
    """0 where there are no images, and the tower never runs."""

    @classmethod
    def of(cls, model: PreTrainedModel, *, trains: bool) -> "TowerSizes | None":
        """None for a model that can't be given images."""
        if model.config.model_type not in FAMILIES or not hasattr(model.config, "vision_config"):
            return None
        family, _ = FAMILIES[model.config.model_type]
        trains = trains and any(parameter.requires_grad for parameter in other_towers(model))
        return cls(family.tower(model.config.to_dict()), trains, family.resized is not None)

    def largest_image(self, size: int | None) -> int | None:
        """The most tokens that it has at a time under this --image-size. None if only a row's length limits them."""
        shape = self.shape
        tokens = size and self.is_resizable and math.ceil(size**2 / (shape.patch_size**2 * shape.patches_per_token))
        if shape.tile_tokens and not 0 < (tokens or 0) <= shape.tile_tokens:
            return shape.tiles * shape.tile_tokens
        return tokens or None

    def peak(self, compute: int, *, gradients: bool) -> float:
        """The bytes while it runs on the largest image. `compute` is the size of an element."""
        shape = self.shape
        hidden, widened = compute * shape.hidden_size, compute * shape.intermediate_size
        # Queries and keys are rotated in fp32.
        in_attention = 6 * hidden + 6 * _FP32 * shape.hidden_size * shape.rotates
        each = max(in_attention, 4 * hidden + min(3, shape.widened) * widened)
        if gradients and self.trains:
            each += shape.layers * ((8 + 2 * shape.rotates) * hidden + shape.widened * widened)
        patches = shape.patches_per_token * min(self.image_tokens, shape.tile_tokens * shape.tiles or self.image_tokens)
        return patches * (each + (_FP32 + compute) * shape.patch_values)

    def kept(self, compute: int, hidden_size: int, *, gradients: bool) -> float:
        """The bytes that an image's token holds meanwhile: its features, and for a second run, its pixels."""
        pixels = _FP32 * self.shape.patches_per_token * self.shape.patch_values * (gradients and self.trains)
        return pixels + 2 * compute * hidden_size * self.shape.depths if self.image_tokens else 0

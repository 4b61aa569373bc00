"""RoPE scaling that depends on the largest position in a micro-batch, so that a long row would change the others."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class RopeSwitch:
    """The sequence length at which a model's RoPE switches to other frequencies."""

    length: int = sys.maxsize
    """Rows up to this long all have the same frequencies."""
    dynamic: bool = False
    """Beyond it each length has its own. Under longrope all longer rows share a second set."""

    @classmethod
    def of(cls, config: Any) -> "RopeSwitch":
        rotary = getattr(config, "rope_parameters", None) or {}
        for variant in (rotary, *(value for value in rotary.values() if isinstance(value, dict))):
            if variant.get("rope_type") == "longrope":
                return cls(variant["original_max_position_embeddings"])
            if variant.get("rope_type") == "dynamic":
                return cls(config.max_position_embeddings, dynamic=True)
        return cls()

    def frequencies(self, length: int) -> int:
        """An id of the frequencies at this length. Rows with the same id may share a call of the model."""
        if length <= self.length:
            return 0
        return length if self.dynamic else 1

    def reset(self, model: nn.Module) -> None:
        """Reset dynamic scaling, which keeps the frequencies of the longest row so far until it sees a short one."""
        for module in model.modules():
            if getattr(module, "rope_type", None) == "dynamic":
                start = module.inv_freq.new_zeros(1, 1)  # type: ignore[operator]
                module(start, start.long())

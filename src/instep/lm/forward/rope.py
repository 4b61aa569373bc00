"""Rotary embeddings whose frequencies depend on the largest position in a pass, so a long row would change others."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class RotarySwitch:
    length: int = sys.maxsize
    """Rows up to this long all have the same frequencies."""
    dynamic: bool = False
    """Beyond it each length has its own. Under longrope all longer rows share a second set."""

    @classmethod
    def of(cls, config: Any) -> "RotarySwitch":
        rotary = getattr(config, "rope_parameters", None) or {}
        for variant in (rotary, *(value for value in rotary.values() if isinstance(value, dict))):
            if variant.get("rope_type") == "longrope":
                return cls(variant["original_max_position_embeddings"])
            if variant.get("rope_type") == "dynamic":
                return cls(config.max_position_embeddings, dynamic=True)
        return cls()

    def frequencies(self, length: int) -> int:
        """The same number for rows that may share a pass."""
        return 0 if length <= self.length else length if self.dynamic else 1

    def forget(self, model: nn.Module) -> None:
        """Dynamic scaling keeps the frequencies of the longest row so far, until it sees a short one."""
        for module in model.modules():
            if getattr(module, "rope_type", None) == "dynamic":
                start = module.inv_freq.new_zeros(1, 1)  # type: ignore[operator]
                module(start, start.long())

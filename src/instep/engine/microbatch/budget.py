"""This rank's limits on a micro-batch, and activation checkpointing for when a single item is too much."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import checkpoint

Verb = Literal["step", "map"]
"""The engine's method that runs a micro-batch: `step` with gradients, or `map` without."""


@dataclass(frozen=True)
class MemoryPlan:
    """One rank's limits on a micro-batch. The engine tightens them when memory runs out."""

    step_cost: float | None = None
    """The highest cost of a training micro-batch. None puts the whole local batch in one."""
    map_cost: float | None = None
    """The highest cost of a micro-batch without gradients."""
    recompute: bool = False
    """Activation checkpointing: the repeated blocks keep only their inputs, and run again in backward."""
    may_recompute: bool = True
    """Whether activation checkpointing is turned on when a single item does not fit."""

    def budget(self, verb: Verb) -> float | None:
        return self.step_cost if verb == "step" else self.map_cost

    def halved(self, verb: Verb, failed_cost: float) -> "MemoryPlan":
        cost = min(failed_cost / 2, self.budget(verb) or failed_cost)
        return replace(self, step_cost=cost) if verb == "step" else replace(self, map_cost=cost)


def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing, as a transform of a block's forward."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

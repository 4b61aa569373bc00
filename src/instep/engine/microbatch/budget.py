"""How much one pass may hold on this rank, and what to give up when that was too much."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from instep.engine.blocks import Stage, add_transform

Verb = Literal["step", "map"]


@dataclass(frozen=True)
class MemoryPlan:
    step_cost: float | None = None
    """The highest cost of a training pass. None puts a whole share in one."""
    map_cost: float | None = None
    """The same without gradients."""
    recompute: bool = False
    """Activation checkpointing: the repeated blocks keep only their inputs, and run again in backward."""
    may_recompute: bool = True
    """Whether that is turned on when a single item does not fit."""

    def budget(self, verb: Verb) -> float | None:
        return self.step_cost if verb == "step" else self.map_cost

    def halved(self, verb: Verb, failed_cost: float) -> "MemoryPlan":
        cost = min(failed_cost / 2, self.budget(verb) or failed_cost)
        return replace(self, step_cost=cost) if verb == "step" else replace(self, map_cost=cost)


def recompute_in_backward(blocks: Sequence[nn.Module]) -> None:
    """Turn on activation checkpointing for these blocks."""
    for block in blocks:
        add_transform(block, Stage.CHECKPOINTING, _checkpointed)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

"""The ordered transforms of a module's `forward`. No other file assigns or deletes a `forward`.

Wrapping the `forward`, and not the module, keeps classes, parameter names and hooks as they are.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import Any

from torch import nn

Transform = Callable[..., Any]
"""Called as `transform(inner, *args, **kwargs)` in place of the forward `inner`, which it may or may not call."""

_STACK = "_instep_transforms"


class Stage(IntEnum):
    """A transform's place around a module's own forward, innermost first.

    Compiling belongs directly outside CHECKPOINTING.
    """

    KERNELS = auto()
    """The device's kernels in place of a layer's own code."""
    WEIGHTS = auto()
    """Gets at weights that a layer does not hold as its code expects: in 4 bits, or on the host."""
    TILES = auto()
    """Runs an MLP or a norm on a part of the row at a time."""
    RECURRENCE = auto()
    """Keeps a block's recurrent layers to the segments of a packed row."""
    CHECKPOINTING = auto()
    """Activation checkpointing, with any offloading. Inside SHARD, so that a block's second run calls no collective."""
    SHARD = auto()
    """FSDP: gathers a block's weights around the call."""


def add_transform(module: nn.Module, stage: Stage, transform: Transform) -> None:
    """Put a transform in its stage's place. If the module has one there already, that one stays."""
    if _STACK not in vars(module):
        module.forward = vars(module)[_STACK] = _Stack(module)
    stack: _Stack = vars(module)[_STACK]
    if stage not in stack.transforms:
        stack.transforms[stage] = transform
        stack.compose()


def remove_transform(module: nn.Module, stage: Stage) -> None:
    """Take a stage's transform off, if it is there. After the last, the module is as it was before the first."""
    if not has_transform(module, stage):
        return
    stack: _Stack = vars(module)[_STACK]
    del stack.transforms[stage]
    stack.compose()
    if stack.transforms:
        return
    del vars(module)[_STACK]
    if module.forward is stack:  # else the user has wrapped it since, and their wrapper stays
        del module.forward
        if stack.own_was_on_instance:
            module.forward = stack.own


def has_transform(module: nn.Module, stage: Stage) -> bool:
    return _STACK in vars(module) and stage in vars(module)[_STACK].transforms


class _Stack:
    """A module's own forward inside its transforms. It changes in place, so it may be wrapped by others meanwhile."""

    def __init__(self, module: nn.Module) -> None:
        self.own = self._composed = module.forward
        self.own_was_on_instance = "forward" in vars(module)
        self.transforms: dict[Stage, Transform] = {}

    def compose(self) -> None:
        self._composed = self.own
        for stage in sorted(self.transforms):
            self._composed = partial(self.transforms[stage], self._composed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._composed(*args, **kwargs)

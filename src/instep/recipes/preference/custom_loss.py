"""DPO with a custom loss: the caller's function, with DPO's data, reference and metrics around it."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial

from torch import Tensor

from instep.distributed.world import World
from instep.errors import InputError
from instep.recipes.config import DpoConfig
from instep.recipes.harness.algorithm import Setup
from instep.recipes.harness.run import Finished, run_algorithm
from instep.recipes.preference.dpo import ALGORITHM, Dpo
from instep.training.loop import Observer

PairLosses = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the policy's log-probabilities, the reference's and the lengths, each (pairs, 2). Gives (pairs,)."""


@dataclass(frozen=True, kw_only=True)
class _CustomLossConfig(DpoConfig):
    """DPO's settings, where `loss` names the caller's function."""

    def __post_init__(self) -> None:
        """No checks: this is a copy of a checked config, and they would refuse its `loss`."""


class _CustomLossDpo(Dpo):
    """The DPO recipe with the caller's function as its loss."""

    def __init__(self, function: PairLosses, setup: Setup[DpoConfig]) -> None:
        super().__init__(setup)
        self._function = function

    def pair_losses(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        losses = self._function(log_probs, reference, lengths)
        if not isinstance(losses, Tensor) or losses.shape != (len(log_probs),):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise InputError(f"A preference loss gives one value for each pair, but for {len(log_probs)} gave {found}.")
        return losses


def dpo_with(function: PairLosses, config: DpoConfig, world: World, observer: Observer | None) -> Finished:
    """Run DPO with `function` as its loss. The function's source is part of what defines the run."""
    if config.label_smoothing:
        raise InputError("label_smoothing has no effect on a loss of your own. Put it into the function.")
    name = source = f"python:{getattr(function, '__name__', type(function).__name__)}"
    with suppress(OSError, TypeError):  # Of one that was typed at a prompt, only the name is known.
        source = inspect.getsource(function)
    digest = hashlib.sha256(source.encode()).hexdigest()
    algorithm = replace(ALGORITHM, make=partial(_CustomLossDpo, function), contents=lambda _: {"loss": digest})
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    settings["loss"] = name
    return run_algorithm(algorithm, _CustomLossConfig(**settings), world, observer)

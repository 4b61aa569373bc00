"""DPO's data, reference and metrics around a preference loss of the caller's."""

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


@dataclass(frozen=True, kw_only=True)
class _Config(DpoConfig):
    """Its `loss` names the function."""

    def __post_init__(self) -> None:
        """It is a copy of a checked config."""


class _OwnLoss(Dpo):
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
    if config.label_smoothing:
        raise InputError("label_smoothing has no effect on a loss of your own. Put it into the function.")
    name = source = f"python:{getattr(function, '__name__', type(function).__name__)}"
    with suppress(OSError, TypeError):  # Of one that was typed at a prompt, only the name is known.
        source = inspect.getsource(function)
    digest = hashlib.sha256(source.encode()).hexdigest()
    algorithm = replace(ALGORITHM, make=partial(_OwnLoss, function), contents=lambda _: {"loss": digest})
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    settings["loss"] = name
    return run_algorithm(algorithm, _Config(**settings), world, observer)

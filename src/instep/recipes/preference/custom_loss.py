"""DPO with a custom loss: the caller's function, with DPO's data, reference and metrics around it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from instep.distributed.world import World
from instep.errors import InputError
from instep.recipes.config import DpoConfig
from instep.recipes.harness.algorithm import Setup
from instep.recipes.harness.run import Finished, run_algorithm
from instep.recipes.own_loss import load_loss, loss_digest, shape_in_words
from instep.recipes.preference.dpo import ALGORITHM, Dpo
from instep.rl.rewards.config import FunctionName
from instep.training.loop import Observer

PairLosses = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the policy's log-probabilities, the reference's and the lengths, each (pairs, 2). Gives (pairs,)."""


@dataclass(frozen=True, kw_only=True)
class CustomLossConfig(DpoConfig):
    """DPO's settings, where `loss` is the caller's function. It becomes a name that carries it."""

    loss: str = field(default="", metadata={"takes_function": True})  # type: ignore[assignment]

    def __post_init__(self) -> None:
        given: Any = self.loss
        if self.label_smoothing:
            raise InputError("label_smoothing has no effect on a loss of your own. Put it into the function.")
        object.__setattr__(self, "loss", "sigmoid")  # whose defaults and checks hold
        super().__post_init__()
        name = given
        if callable(given):
            name = FunctionName(f"python:{getattr(given, '__name__', type(given).__name__)}")
            name.function = given
        object.__setattr__(self, "loss", name)


class _CustomLossDpo(Dpo):
    """The DPO recipe with the caller's function as its loss."""

    def __init__(self, setup: Setup[DpoConfig]) -> None:
        super().__init__(setup)
        self._function: PairLosses = load_loss(setup.config.loss)

    def pair_losses(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        losses = self._function(log_probs, reference, lengths)
        if not isinstance(losses, Tensor) or losses.shape != (len(log_probs),):
            found = shape_in_words(losses)
            raise InputError(f"A preference loss gives one value for each pair, but for {len(log_probs)} gave {found}.")
        return losses


def run_custom_dpo(config: CustomLossConfig, world: World, observer: Observer | None) -> Finished:
    """Run DPO with the config's function. Its source, and a partial's arguments, are part of what defines the run."""
    algorithm = replace(ALGORITHM, make=_CustomLossDpo, contents=lambda _: {"loss": loss_digest(config.loss)})
    return run_algorithm(algorithm, config, world, observer)

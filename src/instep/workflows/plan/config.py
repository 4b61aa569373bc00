"""The settings of `instep plan`: a training command's own, with nothing required but the model. Needs no torch."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

from instep.config.checks import at_least
from instep.recipes.online.config import PpoConfig
from instep.recipes.registry import find_recipe
from instep.rl.rewards.config import RewardsConfig
from instep.units import parse_bytes

NO_DATA = ("none",)
_A_VERIFIER = ("exact",)


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    """The plan."""

    devices: int | None = None
    """Devices in the whole job. By default --processes, or this machine's."""
    device_memory: str | None = None
    """Plan for devices of this size elsewhere, as in 80GB: accelerators with bf16, unless --device is cpu. By default
    the plan is for this machine's devices and what is free on them."""
    json: bool = False
    """Print one JSON object, with sizes in bytes."""
    model: str
    """A model on the Hugging Face Hub, a transformers folder, a run folder or a config.json. No weights are read."""
    data: tuple[str, ...] = NO_DATA
    """The data, to find its longest row. Without it, a row has --max-length tokens."""
    out: str = "none"
    """Accepted so that a training command can be planned as it stands. Nothing is written."""

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]  # the recipe's, which follows this class among the bases
        at_least(self, 1, "devices")
        if self.device_memory is not None:
            parse_bytes(self.device_memory)


@dataclass(frozen=True, kw_only=True)
class RewardsPlanConfig(PlanConfig):
    """The plan of a recipe with rewards."""

    reward: tuple[str, ...] = ()
    """The rewards. Only a reward model takes memory. Without them, ppo's plan holds one of the policy's size."""
    assumes_reward_model: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if not self.reward:
            object.__setattr__(self, "assumes_reward_model", isinstance(self, PpoConfig))
            object.__setattr__(self, "reward", _A_VERIFIER)
        super().__post_init__()


def plan_config_class(recipe: str) -> type[Any]:
    """The config class of `instep plan RECIPE`: the plan's settings on top of the recipe's own."""
    own = find_recipe(recipe).config_class()
    plan = RewardsPlanConfig if issubclass(own, RewardsConfig) else PlanConfig
    description = (
        f"Estimate the memory that `instep {recipe}` needs on each device under each strategy, and say which it would "
        "choose. Name another recipe first to plan for that one, as in `instep plan ppo`."
    )
    namespace = {"__doc__": description, "__module__": __name__}
    return make_dataclass(plan.__name__, [], bases=(plan, own), namespace=namespace, frozen=True, kw_only=True)

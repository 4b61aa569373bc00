"""The settings of `instep plan`: a training command's own, with nothing required but the model. Needs no torch."""

from dataclasses import dataclass, field

from instep.config.checks import require
from instep.recipes.config import DpoConfig, RewardConfig, SftConfig
from instep.recipes.online.config import GrpoConfig, PpoConfig
from instep.units import parse_bytes

NO_DATA = ("none",)
_A_CHECK = ("exact",)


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
        require(self, "devices", self.devices is None or self.devices >= 1, "at least 1")
        if self.device_memory is not None:
            parse_bytes(self.device_memory)


@dataclass(frozen=True, kw_only=True)
class SftPlan(PlanConfig, SftConfig):
    """Estimate the memory that `instep sft` needs on each device under each strategy, and say which it would choose.
    Name another recipe first to plan for that one, as in `instep plan ppo`."""


@dataclass(frozen=True, kw_only=True)
class RewardPlan(PlanConfig, RewardConfig):
    """Estimate the memory that `instep reward` needs on each device under each strategy."""


@dataclass(frozen=True, kw_only=True)
class DpoPlan(PlanConfig, DpoConfig):
    """Estimate the memory that `instep dpo` needs on each device under each strategy."""


@dataclass(frozen=True, kw_only=True)
class PpoPlan(PlanConfig, PpoConfig):
    """Estimate the memory that `instep ppo` needs on each device under each strategy."""

    reward: tuple[str, ...] = ()
    """The rewards. Without them, the plan holds one reward model of the policy's size."""
    assumes_reward_model: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if not self.reward:
            object.__setattr__(self, "assumes_reward_model", True)
            object.__setattr__(self, "reward", _A_CHECK)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class GrpoPlan(PlanConfig, GrpoConfig):
    """Estimate the memory that `instep grpo` needs on each device under each strategy."""

    reward: tuple[str, ...] = _A_CHECK
    """The rewards. Only a reward model takes memory."""


PLANS: dict[str, type[PlanConfig]] = {
    "sft": SftPlan,
    "reward": RewardPlan,
    "dpo": DpoPlan,
    "ppo": PpoPlan,
    "grpo": GrpoPlan,
}

"""The settings of `sft`, `reward` and `dpo`. They stand apart from the recipes so that the help loads no torch."""

from dataclasses import dataclass, field
from typing import Literal

from instep.config.checks import require
from instep.data.config import DataConfig
from instep.errors import InputError
from instep.recipes.lora_config import LoraConfig
from instep.training.config import SHAPING, LoopConfig


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(DataConfig, LoopConfig, LoraConfig):
    """The settings that every recipe has: those of the data, the training loop and LoRA."""

    optimizer: Literal["adamw", "adamw-8bit"] = field(default="adamw", metadata=SHAPING)
    """adamw-8bit keeps AdamW's two moments in 2 bytes for each trained weight instead of 8. It changes the run's
    numbers."""
    router_aux_loss_coef: float = 0.0
    """In a mixture of experts, the weight of the routers' load-balancing loss over the global batch. It takes one more
    forward pass. Models' configs suggest 0.001 to 0.02."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", str(self.model))
        for part in (DataConfig, LoopConfig, LoraConfig):
            part.__post_init__(self)
        require(self, "optimizer", self.optimizer in ("adamw", "adamw-8bit"), "adamw or adamw-8bit")
        require(self, "router_aux_loss_coef", self.router_aux_loss_coef >= 0, "0 or more")


@dataclass(frozen=True, kw_only=True)
class SftConfig(RecipeConfig):
    """Fine-tune a model on conversations or text. Run again, the same command resumes."""


@dataclass(frozen=True, kw_only=True)
class PairConfig(RecipeConfig):
    """The settings of a recipe that trains on pairs of a chosen and a rejected reply."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_on != "assistant":
            raise InputError("--train-on has no meaning for pairs: the turns in which the two sides differ count.")


@dataclass(frozen=True, kw_only=True)
class RewardConfig(PairConfig):
    """Train a reward model on pairs of a better and a worse reply. Run again, the same command resumes."""

    margin: float = 0.0
    """How far the better reply's score should lie above the other's."""
    centring: float = 0.0
    """The weight of a penalty on (chosen + rejected) squared, which keeps scores around 0. Try 0.01."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("margin", "centring"):
            require(self, name, getattr(self, name) >= 0, "0 or more")


@dataclass(frozen=True, kw_only=True)
class DpoConfig(PairConfig):
    """Tune a model directly on pairs of a better and a worse reply. Run again, the same command resumes."""

    beta: float = 0.1
    """How closely the policy is held to the reference, which is the model that it starts as."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """DPO's own loss, or IPO's, which aims at a fixed margin in the log-probability of a mean token."""
    label_smoothing: float = 0.0
    """The fraction of pairs that are taken to be labelled the wrong way round."""
    sft_weight: float = 0.0
    """The weight of a supervised loss on the chosen replies."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "beta", self.beta > 0, "above 0")
        require(self, "loss", self.loss in ("sigmoid", "ipo"), "sigmoid or ipo")
        require(self, "label_smoothing", 0 <= self.label_smoothing < 0.5, "at least 0 and below 0.5")
        require(self, "sft_weight", self.sft_weight >= 0, "0 or more")
        if self.loss == "ipo" and self.label_smoothing:
            raise InputError("--label-smoothing belongs to the sigmoid loss. Leave it out with --loss ipo.")

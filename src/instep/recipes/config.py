"""The settings of the recipes with no reward. They stand apart from the recipes so that the help loads no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Literal

from instep.config.checks import above_zero, at_least, require
from instep.data.config import DataConfig
from instep.errors import InputError
from instep.recipes.lora_config import LoraConfig
from instep.rl.rewards.config import RewardsConfig, named
from instep.text import flag, printable
from instep.training.config import FREE, SHAPING, LoopConfig

_DEFAULT_NEW_TOKENS = 256
_FOLLOWS_REPLIES = {"follows": "replies"}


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

    def eval_rewards(self) -> RewardsConfig | None:
        """What --eval-reward names, in a recipe that has it."""
        return None


@dataclass(frozen=True, kw_only=True)
class EvalRewardConfig:
    """Scoring the model's answers at each evaluation."""

    eval_reward: tuple[str, ...] = ()
    """Answer the held-out prompts greedily, and log the mean of this reward as eval_reward: number, math, exact,
    tool_calls, regex:PATTERN, judge:URL, file.py:name or a reward model. Several are added up."""
    eval_reward_weights: tuple[float, ...] = ()
    """One weight for each --eval-reward value. By default each counts once."""
    eval_reward_timeout: float = field(default=RewardsConfig.reward_timeout, metadata=FREE)
    """Seconds that a function may take over one reply. It is then ended, and the reply is skipped."""
    eval_prompts: int = 256
    """The most prompts to answer."""
    eval_max_new_tokens: int = 256
    """The longest answer."""

    def __post_init__(self) -> None:
        at_least(self, 1, "eval_prompts", "eval_max_new_tokens")
        if rewards := self.eval_rewards():
            object.__setattr__(self, "eval_reward", rewards.reward)
            object.__setattr__(self, "eval_reward_weights", rewards.reward_weights)
        elif given := [
            each.name for each in fields(EvalRewardConfig) if getattr(self, each.name) not in (each.default, [])
        ]:
            raise InputError(f"{flag(given[0])} does nothing without --eval-reward. Add that, or leave it out.")

    def eval_rewards(self) -> RewardsConfig | None:
        if not self.eval_reward:
            return None
        with naming_eval_reward():
            weights, timeout = self.eval_reward_weights, self.eval_reward_timeout
            return RewardsConfig(reward=self.eval_reward, reward_weights=weights, reward_timeout=timeout)


@contextmanager
def naming_eval_reward() -> Iterator[None]:
    """Word the rewards' errors with the flags that the user has typed."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("--reward", "--eval-reward")) from error


@dataclass(frozen=True, kw_only=True)
class SftConfig(EvalRewardConfig, RecipeConfig):
    """Fine-tune a model on conversations or text. Run again, the same command resumes."""

    loss: str | None = field(default=None, metadata={"takes_function": True})
    """A loss of your own in place of the cross-entropy, as file.py:name. It takes the log_probs of one sequence's
    trained tokens, and gives a loss for each."""

    def __post_init__(self) -> None:
        RecipeConfig.__post_init__(self)
        EvalRewardConfig.__post_init__(self)
        if self.loss is not None:
            object.__setattr__(self, "loss", named(self.loss))
            source, _, name = self.loss.rpartition(":")
            if source != "python" and not (source.endswith(".py") and name.isidentifier()):
                raise InputError(printable(f"In sft, --loss takes a function, as file.py:name, not {self.loss!r}."))


@dataclass(frozen=True, kw_only=True)
class DistillConfig(EvalRewardConfig, RecipeConfig):
    """Teach a model the predictions of a larger one. Run again, the same command resumes."""

    teacher: str
    """The model to learn from. It needs the vocabulary of --model, the student."""
    replies: Literal["data", "student"] = "data"
    """Whose replies the two are compared on: the data's, or those that the student samples to the data's prompts."""
    reverse_kl: float = 0.0
    """The share of KL(student || teacher) in the loss, from 0 to 1. The rest is the forward KL(teacher || student)."""
    temperature: float = 1.0
    """Both models' logits are divided by this, and the divergence is multiplied by its square."""
    sft_weight: float = field(default=0.0, metadata=_FOLLOWS_REPLIES)
    """The weight of a supervised loss on the data's replies."""
    max_new_tokens: int | None = field(default=None, metadata=_FOLLOWS_REPLIES)
    """The most tokens in a reply of the student's. By default 256, or half of --max-length if that is less."""
    sampling_temperature: float = field(default=1.0, metadata=_FOLLOWS_REPLIES)
    """The temperature at which the student samples. At 0 it takes the likeliest token."""
    teacher_strategy: Literal["replicate", "shard"] | None = field(default=None, metadata=FREE)
    """Whether each process holds the whole teacher or a shard of it. By default it is sharded if the student's weights
    are, and under --offload."""

    def __post_init__(self) -> None:
        RecipeConfig.__post_init__(self)
        EvalRewardConfig.__post_init__(self)
        object.__setattr__(self, "teacher", str(self.teacher))
        require(self, "replies", self.replies in ("data", "student"), "data or student")
        require(self, "reverse_kl", 0 <= self.reverse_kl <= 1, "from 0 to 1")
        require(self, "teacher_strategy", self.teacher_strategy in (None, "replicate", "shard"), "replicate or shard")
        above_zero(self, "temperature", "max_new_tokens")
        at_least(self, 0, "sft_weight", "sampling_temperature")
        for name in ("sft_weight", "train_on") if self.samples else ("max_new_tokens", "sampling_temperature"):
            if getattr(self, name) != getattr(DistillConfig, name):
                raise InputError(f"{flag(name)} does nothing with --replies {self.replies}. Leave it out.")

    @property
    def samples(self) -> bool:
        return self.replies == "student"

    def reply_budget(self, max_length: int) -> int:
        return sampled_reply_budget(self.max_new_tokens, max_length) if self.samples else 0


def sampled_reply_budget(max_new_tokens: int | None, max_length: int) -> int:
    """--max-new-tokens, with its default resolved."""
    if max_new_tokens is not None and max_new_tokens >= max_length:
        raise InputError(
            f"--max-new-tokens {max_new_tokens} leaves no room for a prompt: --max-length is {max_length}, "
            "and counts prompt and reply together. Lower the one or raise the other."
        )
    return max_new_tokens or min(_DEFAULT_NEW_TOKENS, max_length // 2)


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


def _default_beta(loss: str) -> float:
    return 2.0 if loss == "simpo" else 0.1


def _default_sft_weight(loss: str) -> float:
    return float(loss == "orpo")


@dataclass(frozen=True, kw_only=True)
class DpoConfig(EvalRewardConfig, PairConfig):
    """Tune a model directly on pairs of a better and a worse reply. Run again, the same command resumes."""

    beta: float | None = field(default=None, metadata={"follows": "loss", "default_for": _default_beta})
    """How closely the policy is held to the reference, which is the model that it starts as. In orpo, the weight of
    the odds ratio; in simpo, the reward's scale. By default 0.1, or 2 in simpo."""
    loss: Literal["sigmoid", "ipo", "orpo", "simpo"] = "sigmoid"
    """DPO's own loss; IPO's, which aims at a fixed margin in the log-probability of a mean token; or ORPO's or SimPO's,
    which need no reference."""
    label_smoothing: float = 0.0
    """The fraction of pairs that are taken to be labelled the wrong way round."""
    sft_weight: float | None = field(default=None, metadata={"follows": "loss", "default_for": _default_sft_weight})
    """The weight of a supervised loss on the chosen replies. By default 0, or 1 in orpo."""
    simpo_gamma: float = field(default=0.5, metadata={"follows": "loss"})
    """In simpo, how far the chosen reply's reward should lie above the other's."""

    def __post_init__(self) -> None:
        PairConfig.__post_init__(self)
        EvalRewardConfig.__post_init__(self)
        require(self, "loss", self.loss in ("sigmoid", "ipo", "orpo", "simpo"), "sigmoid, ipo, orpo or simpo")
        if self.beta is None:
            object.__setattr__(self, "beta", _default_beta(self.loss))
        if self.sft_weight is None:
            object.__setattr__(self, "sft_weight", _default_sft_weight(self.loss))
        above_zero(self, "beta")
        at_least(self, 0, "sft_weight", "simpo_gamma")
        require(self, "label_smoothing", 0 <= self.label_smoothing < 0.5, "at least 0 and below 0.5")
        if self.loss in ("ipo", "orpo") and self.label_smoothing:
            raise InputError(f"--label-smoothing belongs to the sigmoid loss. Leave it out with --loss {self.loss}.")
        if self.loss != "simpo" and self.simpo_gamma != DpoConfig.simpo_gamma:
            raise InputError("--simpo-gamma does nothing without --loss simpo. Add that, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class KtoConfig(EvalRewardConfig, RecipeConfig):
    """Tune a model on single replies labelled good or bad, or on pairs. Run again, the same command resumes."""

    beta: float = 0.1
    """How closely the policy is held to the reference, which is the model that it starts as."""
    desirable_weight: float = 1.0
    """The weight of a good reply in the loss. Raise it if they are the rarer kind."""
    undesirable_weight: float = 1.0
    """The weight of a bad reply in the loss."""

    def __post_init__(self) -> None:
        RecipeConfig.__post_init__(self)
        EvalRewardConfig.__post_init__(self)
        above_zero(self, "beta")
        at_least(self, 0, "desirable_weight", "undesirable_weight")
        if self.train_on != "assistant":
            raise InputError("--train-on has no meaning for feedback: the reply that a label judges counts.")

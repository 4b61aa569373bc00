"""The settings of PPO and GRPO. They stand apart from the recipes so that the help loads no torch."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Literal

from instep.config.checks import require
from instep.errors import InputError
from instep.recipes.config import RecipeConfig, sampled_reply_budget
from instep.recipes.online.remote.config import RemoteConfig
from instep.rl.rewards.config import RewardsConfig, named
from instep.rl.tool_use.config import ToolsConfig
from instep.text import flag, printable, suggestion
from instep.training.config import FREE


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(RemoteConfig, ToolsConfig, RewardsConfig, RecipeConfig):
    """Rollouts (a step samples one, and makes all its updates).

    These are the settings that PPO and GRPO share. The line above is their heading in the help.
    """

    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets (hf:NAME) of prompts. Their format and columns are recognised. Only an
    --environment whose reset gives the prompts needs none."""
    batch_size: int = 32
    """Replies sampled in a step, over all processes."""
    lr: float | None = None
    """AdamW's highest learning rate. By default 0.006 divided by the hidden size: 1e-5 at 135M, 1.5e-6 at 8B."""
    minibatches: int = 1
    """Divide a rollout among this many updates."""
    max_new_tokens: int | None = None
    """The most tokens in a reply. By default 256, or half of --max-length if that is less. Prompts that leave less
    room than this within --max-length are skipped and counted."""
    temperature: float = 1.0
    """The policy is trained and evaluated at this temperature."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens; 0 for all."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    log_kl: bool = field(default=False, metadata=FREE)
    """Keep the reference (the starting model) to measure the KL from it, even at a --kl-weight of 0."""
    eval_replies: int | None = None
    """Replies to each held-out prompt. By default one, or a whole group if a reward is your own function."""
    accept_reward_edit: bool = field(default=False, metadata={**FREE, "inherited": False, "accepts": "reward"})
    """Resume although a reward's file or function has been edited. status.json records the step."""
    accept_tool_edit: bool = field(default=False, metadata={**FREE, "inherited": False, "accepts": "tools environment"})
    """The same, for a tool or an environment."""

    def __post_init__(self) -> None:
        RecipeConfig.__post_init__(self)
        ToolsConfig.__post_init__(self)
        if not self.data:
            self.require_one_environment()
            if self.steps is None:
                raise InputError("A run without --data has no epochs. Give its length with --steps.")
            if self.eval_share:
                raise InputError("A run without --data has no rows to hold out. Name some with --eval-data.")
        RewardsConfig.__post_init__(self)
        RemoteConfig.__post_init__(self)
        for name in ("minibatches", "max_new_tokens", "eval_replies"):
            require(self, name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        require(self, "temperature", self.temperature > 0, "above 0, since the policy learns from replies that differ")
        require(self, "top_k", self.top_k >= 0, "at least 0")
        require(self, "top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        prompts = self.prompts_per_step
        require(self, "minibatches", self.minibatches <= prompts, f"at most the number of prompts in a step, {prompts}")

    @property
    def has_other_reward(self) -> bool:
        return bool(self.environment)

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size

    @property
    def prompts_are_optional(self) -> bool:
        return bool(self.environment)

    @property
    def blank_rows(self) -> int:
        return max(self.prompts_per_step, 1) if self.environment else 0

    def reply_budget(self, max_length: int) -> int:
        return sampled_reply_budget(self.max_new_tokens, max_length)


@dataclass(frozen=True, kw_only=True)
class PpoConfig(RolloutConfig):
    """Raise a reward with PPO, staying near the model as it starts. Run again, the same command resumes."""

    ppo_epochs: int = 1
    """Epochs of updates on each rollout."""
    kl_weight: float = 0.1
    """What each nat of KL from the reference (the starting model) costs in reward. At 0 no reference is kept."""
    gamma: float = 1.0
    """The discount from one token to the next."""
    gae_lambda: float = 0.95
    """GAE's lambda: advantages go from the critic's one-step estimate, at 0, to the whole return, at 1."""
    ratio_clip: float = 0.2
    """How far a token's probability ratio may leave 1 and still be pushed on."""
    value_clip: float = 0.2
    """How far a value may move within a rollout and still be pushed on; 0 does not clip."""
    score_clip: float = 5.0
    """Rewards are clipped to plus or minus this; 0 does not clip."""
    unended_penalty: float = 1.0
    """Taken from the reward of a reply that reaches --max-new-tokens without ending."""
    critic: str | None = None
    """The model that the critic starts from. By default the first reward model, if it has the policy's tokenizer,
    and otherwise the policy with a new head."""
    critic_lr: float | None = None
    """The critic's highest learning rate. By default --lr."""
    sft_data: tuple[str, ...] = ()
    """Conversations or text whose supervised loss is mixed into each update."""
    sft_columns: dict[str, str] = field(default_factory=dict)
    """As --columns, for --sft-data."""
    sft_weight: float = 0.1
    """The weight of that loss."""
    sft_batch_size: int | None = None
    """Its rows in an update. By default as many as the update has replies."""
    average_decay: float | None = None
    """Keep a moving average of the weights with this decay an update, such as 0.992, and export it too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        several = [self.sft_data] if isinstance(self.sft_data, str | PathLike) else self.sft_data
        object.__setattr__(self, "sft_data", tuple(map(str, several)))
        if self.critic:
            object.__setattr__(self, "critic", str(self.critic))
        for name in ("kl_weight", "value_clip", "score_clip", "unended_penalty", "sft_weight", "critic_lr"):
            require(self, name, (getattr(self, name) or 0) >= 0, "at least 0")
        for name in ("gamma", "gae_lambda"):
            require(self, name, 0 <= getattr(self, name) <= 1, "from 0 to 1")
        require(self, "ppo_epochs", self.ppo_epochs >= 1, "at least 1")
        require(self, "sft_batch_size", self.sft_batch_size is None or self.sft_batch_size >= 1, "at least 1")
        require(self, "ratio_clip", self.ratio_clip > 0, "above 0")
        require(self, "average_decay", self.average_decay is None or 0 < self.average_decay < 1, "between 0 and 1")
        if not self.sft_data and (self.sft_columns or self.sft_batch_size or self.sft_weight != PpoConfig.sft_weight):
            raise InputError("The supervised loss has settings but nothing to train on. Add --sft-data.")


@dataclass(frozen=True)
class GrpoLoss:
    """One of GRPO's losses: what it is a mean over, and its defaults."""

    mean_over: Literal["tokens", "replies", "budget"]
    """`budget` is all the tokens that the replies could have had."""
    scale_advantages: bool
    clip_low: float | None = None
    clip_high: float | None = None


GRPO_LOSSES = {
    "dapo": GrpoLoss("tokens", True, 0.2, 0.28),
    "grpo": GrpoLoss("replies", True, 0.2, 0.2),
    "dr_grpo": GrpoLoss("budget", False, 0.2, 0.2),
    "rloo": GrpoLoss("replies", False, 0.2, 0.2),
    "gspo": GrpoLoss("replies", True, 3e-4, 4e-4),
    "cispo": GrpoLoss("tokens", True, 1.0, 4.0),
}
_OWN_LOSS = GrpoLoss("tokens", True)
_FOLLOWS_LOSS = {"follows": "loss"}


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RolloutConfig):
    """Raise a reward with GRPO, which compares the replies to one prompt. Run again, the same command resumes."""

    group_size: int = 8
    """Replies to each prompt."""
    grpo_epochs: int = 1
    """Epochs of updates on each rollout."""
    loss: str = field(default="dapo", metadata={"takes_function": True})
    """dapo, grpo, dr_grpo (Dr. GRPO), rloo, gspo or cispo; or your function of one reply's log_probs, old_log_probs
    and advantages, as file.py:name."""
    scale_advantages: bool | None = field(default=None, metadata=_FOLLOWS_LOSS)
    """Divide a group's advantages by the standard deviation of its rewards. On by default, except in dr_grpo and
    rloo."""
    clip_low: float | None = field(default=None, metadata=_FOLLOWS_LOSS)
    """How far a probability ratio may fall below 1 before it is clipped. By default 0.2; 0.0003 in gspo; 1 in cispo."""
    clip_high: float | None = field(default=None, metadata=_FOLLOWS_LOSS)
    """How far it may rise above 1. By default 0.28 in dapo; 0.0004 in gspo; 4 in cispo; otherwise 0.2."""
    kl_weight: float = 0.0
    """The weight of the KL from the reference (the starting model) in the loss, or in rloo in the reward. At 0 no
    reference is kept."""
    mask_unended: bool = False
    """Leave replies that reach --max-new-tokens out of the loss. Their rewards still count in their group's mean."""
    refill_rounds: int = 0
    """Replace flat groups, whose rewards are all equal, by sampling further prompts up to this many times a step
    (DAPO's dynamic sampling)."""

    def __post_init__(self) -> None:
        require(self, "group_size", self.group_size >= 2, "at least 2, so that replies can be compared")
        whole_groups = self.batch_size % self.group_size == 0
        require(self, "batch_size", whole_groups, f"a multiple of --group-size {self.group_size}, as it counts replies")
        super().__post_init__()
        require(self, "grpo_epochs", self.grpo_epochs >= 1, "at least 1")
        require(self, "refill_rounds", self.refill_rounds >= 0, "at least 0")
        self._resolve_loss()
        require(self, "clip_low", self.clip_low is None or 0 < self.clip_low <= 1, "above 0 and at most 1")
        require(self, "clip_high", self.clip_high is None or self.clip_high > 0, "above 0")
        require(self, "kl_weight", self.kl_weight >= 0, "at least 0")

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size // self.group_size

    @property
    def blank_rows(self) -> int:
        return super().blank_rows * (1 + max(self.refill_rounds, 0))

    @property
    def has_own_loss(self) -> bool:
        return self.loss not in GRPO_LOSSES

    def _resolve_loss(self) -> None:
        """Check --loss, and fill in the defaults that follow from it, so that the run records their values."""
        object.__setattr__(self, "loss", named(self.loss))
        source, _, name = self.loss.rpartition(":")
        if self.has_own_loss and source != "python" and not (source.endswith(".py") and name.isidentifier()):
            known = f"{', '.join(GRPO_LOSSES)} or file.py:name"
            raise InputError(printable(f"--loss takes {known}, not {self.loss!r}.{suggestion(self.loss, GRPO_LOSSES)}"))
        for setting in ("scale_advantages", "clip_low", "clip_high"):
            default = getattr(GRPO_LOSSES.get(self.loss, _OWN_LOSS), setting)
            if getattr(self, setting) is None:
                object.__setattr__(self, setting, default)
            elif default is None:
                raise InputError(f"{flag(setting)} does not reach a loss of your own. Clip within the function.")

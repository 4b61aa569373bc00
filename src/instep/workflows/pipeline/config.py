"""The settings of a pipeline, and those that follow from them for each stage. Needs no torch."""

from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from instep.config.checks import require
from instep.data.config import check_encoding
from instep.errors import InputError
from instep.files import require_utf8
from instep.recipes.config import DpoConfig, KtoConfig, RecipeConfig, RewardConfig, SftConfig
from instep.recipes.lora_config import LoraConfig
from instep.recipes.online.config import GrpoConfig, PpoConfig
from instep.recipes.registry import RECIPES
from instep.text import flag, suggestion
from instep.training.config import HardwareConfig
from instep.workflows.compare.config import CompareConfig

STAGES = {name: RECIPES[name].config_class() for name in ("sft", "reward", "ppo", "grpo", "dpo", "kto")}
_SECTIONS: dict[str, type] = {**STAGES, "compare": CompareConfig}
_LAST_STAGES = ("ppo", "grpo", "dpo", "kto")
_SET_BY_THE_PIPELINE = {"out", "start_over", "from_", "models", "json"}
_SET_AT_LAUNCH = {"device", "processes", "max_memory", "max_restarts", "timeout"}
_CENTRING = 0.01
"""The reward stage's --centring. Rewards are clipped around 0, so that is where its scores should lie."""


@dataclass(frozen=True, kw_only=True)
class CommonConfig:
    """For every stage (a stage's own settings override these)."""

    steps: int | None = field(default=None, metadata={"instead_of": "epochs"})
    """The steps of each stage."""
    epochs: float | None = field(default=None, metadata={"instead_of": "steps"})
    """How often each stage goes through its data. Once, unless --steps is given."""
    batch_size: int | None = None
    """Rows, pairs or replies in a step."""
    lr: float | None = None
    """The learning rate. By default each stage has its own."""
    seed: int = 0
    """The random seed. It also decides which rows each stage gets."""
    max_length: int | None = None
    """The most tokens in a sequence."""
    max_new_tokens: int | None = None
    """The most tokens in a sampled reply."""
    system_prompt: str | None = None
    """A system turn for the conversations that have none."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, as in: enable_thinking=false"""
    encoding: str | None = None
    """The encoding of text files, such as cp1251 or shift_jis. By default Unicode and Windows-1252 are detected."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping at the first."""
    eval_every: int | None = None
    """Evaluate every so many steps."""
    save_every: int | None = None
    """Save a checkpoint every so many steps."""
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also log each stage's metrics to TensorBoard or to Weights & Biases."""


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(CommonConfig, LoraConfig, HardwareConfig):
    """From a base model to a chat model: SFT, a reward model, then PPO, GRPO, DPO or KTO, and a comparison of the
    models. Run again, the same command continues in the stage where it stopped."""

    model: str
    """The base model."""
    out: str
    """The pipeline's folder. Each stage is an ordinary run inside it."""
    data: tuple[str, ...] = ()
    """Preference pairs, divided by prompt among the stages that have no data of their own."""
    split: tuple[float, ...] = (2, 4, 4)
    """The shares of SFT, the reward model and the last stage. A 0 leaves out one of the first two."""
    eval_data: tuple[str, ...] = ()
    """Pairs to evaluate those stages on, in place of a held-out share."""
    eval_share: float | None = None
    """The share of rows that no stage trains on. By default 5%, at most 256 rows, and 10% of under 100 rows."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields of --data are, if their names are the file's own."""
    algorithm: Literal["ppo", "grpo", "dpo", "kto"] | None = None
    """The last stage. By default the one that has settings, or else ppo."""
    sft: dict[str, Any] = field(default_factory=dict, metadata={"section": SftConfig})
    """Settings of `instep sft`, as in: data=chats.jsonl epochs=2"""
    reward: dict[str, Any] = field(default_factory=dict, metadata={"section": RewardConfig})
    """Settings of `instep reward`."""
    ppo: dict[str, Any] = field(default_factory=dict, metadata={"section": PpoConfig})
    """Settings of `instep ppo`. With a reward of its own, as in reward=number, no reward model is trained."""
    grpo: dict[str, Any] = field(default_factory=dict, metadata={"section": GrpoConfig})
    """Settings of `instep grpo`, likewise."""
    dpo: dict[str, Any] = field(default_factory=dict, metadata={"section": DpoConfig})
    """Settings of `instep dpo`. The reward model then only judges the comparison."""
    kto: dict[str, Any] = field(default_factory=dict, metadata={"section": KtoConfig})
    """Settings of `instep kto`, likewise. With no reward stage, --data may hold single replies with labels."""
    compare: dict[str, Any] = field(default_factory=dict, metadata={"section": CompareConfig})
    """Settings of `instep compare`, as in: limit=16 temperature=0.7"""
    start_over: bool = False
    """Delete what the stages in --out have trained, and start again."""
    redo: Literal["sft", "reward", "ppo", "grpo", "dpo", "kto"] | None = None
    """Delete what this stage and those after it have trained, and keep the earlier ones."""

    def __post_init__(self) -> None:
        LoraConfig.__post_init__(self)
        HardwareConfig.__post_init__(self)
        for name in ("data", "eval_data"):
            given: Any = getattr(self, name)
            object.__setattr__(self, name, tuple(map(str, [given] if isinstance(given, str | PathLike) else given)))
        for name in ("model", "out"):
            object.__setattr__(self, name, str(getattr(self, name)))
        for name in _SECTIONS:
            object.__setattr__(self, name, _section(name, getattr(self, name)))
        require(self, "out", bool(self.out), "a folder's name")
        require_utf8(self.out)
        is_split = len(self.split) == 3 and min(self.split) >= 0 and self.split[2] > 0
        require(self, "split", is_split, "three numbers, none below 0 and the last above it, as in 2 4 4")
        require(self, "eval_share", 0 <= (self.eval_share or 0) < 1, "at least 0 and below 1")
        check_encoding(self.encoding)
        if self.eval_share and self.eval_data:
            raise InputError("The pipeline evaluates on --eval-data or on a held-out --eval-share, but not on both.")
        if unused := [name for name in _LAST_STAGES if getattr(self, name) and name != self.last_stage]:
            raise InputError(f"{unused[0]} has settings, but the last stage is {self.last_stage}. Keep one of the two.")
        if (self.data or self.eval_data or self.columns) and not self.shares:
            raise InputError("No stage takes a share of --data, so it, --eval-data and --columns would go unused.")
        require(self, "redo", self.redo in (None, *self.stages), f"one of the stages, {', '.join(self.stages)}")
        for name in self.stages:
            self.stage_config(name)

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()

    @property
    def last_stage(self) -> str:
        return self.algorithm or next((name for name in _LAST_STAGES if getattr(self, name)), "ppo")

    @property
    def stages(self) -> list[str]:
        """The stages that run, in order. One that is asked for or needed, but has no data, is refused."""
        last = self.last_stage
        has_own_reward = "reward" in getattr(self, last)
        stages = []
        for name, share in zip(("sft", "reward", last), self.split, strict=True):
            own = getattr(self, name)
            if name == "reward" and has_own_reward and not own:
                continue
            if "data" in own or (self.data and share > 0):
                stages.append(name)
            elif own or name == last or (name == "reward" and last in ("ppo", "grpo")):
                raise InputError(
                    f"The {name} stage has no data. Give it a share of --data, or its own: --{name} data=FILE."
                )
        return stages

    @property
    def discarded(self) -> list[str]:
        """The stages whose earlier work is to be deleted."""
        if self.start_over or self.redo == self.stages[0]:
            return list(STAGES)
        return self.stages[self.stages.index(self.redo) :] if self.redo else []

    @property
    def shares(self) -> dict[str, float]:
        """The stages that train on a share of `data`, each with its weight."""
        weights = dict(zip(("sft", "reward", self.last_stage), self.split, strict=True))
        return {name: weights[name] for name in self.stages if "data" not in getattr(self, name)}

    def stage_config(self, name: str, **defaults: Any) -> RecipeConfig:
        """A stage's config. Its own settings override the `defaults`, which override the common settings."""
        own = getattr(self, name)
        known = {setting.name for setting in fields(STAGES[name])}
        settings = {key: value for key, value in self.common_settings().items() if key in known} | defaults
        if own.keys() & {"steps", "epochs"}:
            settings |= {"steps": None, "epochs": None}
        settings["model"] = str(self.folder / "sft") if name != "sft" and "sft" in self.stages else self.model
        if name in self.shares:
            settings |= {"data": str(self.folder / "data" / f"{name}.jsonl"), "columns": self.columns}
            settings["encoding"] = None  # a share is UTF-8, whatever its source was
        elif not own.keys() & {"eval_data", "eval_share"} and self.eval_share is not None:
            settings["eval_share"] = self.eval_share
        if own.keys() & {"eval_data", "eval_share"}:
            settings |= {"eval_data": (), "eval_share": None}
        if name == "reward":
            settings["centring"] = _CENTRING
        if "reward" in known:
            settings["reward"] = str(self.folder / "reward")
        try:
            return STAGES[name](**settings | own, out=str(self.folder / name))
        except InputError as error:
            raise InputError(f"In the {name} stage: {error}") from error

    def common_settings(self) -> dict[str, Any]:
        names = [setting.name for part in (CommonConfig, LoraConfig, HardwareConfig) for setting in fields(part)]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def _section(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """A stage's own settings, checked, with underscores in their names."""
    known = [setting.name for setting in fields(_SECTIONS[name])]
    settings = {str(key).replace("-", "_"): value for key, value in given.items()}
    for key in settings:
        if key in _SET_AT_LAUNCH or key in _SET_BY_THE_PIPELINE:
            advice = f"Pass {flag(key)} to the pipeline." if key in _SET_AT_LAUNCH else "The pipeline sets it."
            if key == "start_over":
                advice = f"Pass --redo {name} to the pipeline."
            raise InputError(f"The {name} stage can't have its own {key}. {advice}")
        if key not in known:
            raise InputError(f"instep {name} has no setting {key!r} for the pipeline to pass.{suggestion(key, known)}")
    return settings

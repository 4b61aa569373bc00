"""The settings that `generate` and `compare` share. Needs no torch."""

import math
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

from instep.config.checks import above_zero, at_least, require
from instep.data.config import check_encoding, check_template_args
from instep.errors import InputError
from instep.rl.rewards.config import RewardsConfig
from instep.training.config import FREE
from instep.units import parse_bytes


@dataclass(frozen=True, kw_only=True)
class AnsweringConfig:
    """Prompts, sampling, rewards and hardware."""

    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets (hf:NAME) to take prompts from. Any replies in them are left out."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields are, if their names are the file's own, as in: prompt=question answer=solution"""
    encoding: str | None = None
    """The encoding of text files, such as cp1251 or shift_jis. By default Unicode and Windows-1252 are detected."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping at the first."""
    limit: int | None = None
    """Take only the first prompts, this many."""
    system_prompt: str | None = None
    """A system turn for the prompts that have none. By default the one that the run was trained with, if any."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, on top of those that the run trained with, as in: enable_thinking=false"""
    max_new_tokens: int = 256
    """The longest reply."""
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Sample among this many of the likeliest tokens. 0 is all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that hold this much probability together."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that the reply has used become less likely."""
    samples: int = 1
    """Replies to each prompt."""
    seed: int = 0
    """The same seed gives the same replies."""
    reward: tuple[str, ...] = ()
    """What scores the replies: a reward model, number, math, exact, tool_calls, regex:PATTERN, judge:URL or
    file.py:name. Several are added up."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each --reward value. By default each counts once."""
    reward_timeout: float = field(default=30.0, metadata=FREE)
    """Seconds that a function may take over one prompt's replies. It is then ended, and they are skipped."""
    reward_retries: int = field(default=RewardsConfig.reward_retries, metadata=FREE)
    """How often a call that raises is tried again, after waits that double or follow its Retry-After."""
    device: str = "auto"
    """The kind of device. `instep doctor` lists them."""
    processes: int | None = None
    """Processes on this machine. By default one for each accelerator, or one on CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto takes this chip's fastest."""
    strategy: Literal["auto", "replicate", "shard"] = "auto"
    """shard (FSDP) shards a model's weights among the processes. auto does so if they don't fit otherwise."""
    max_memory: str | None = None
    """The device memory that one process may use, as in 3GB."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", as_texts(self.data))
        at_least(self, 1, "limit", "max_new_tokens", "samples")
        at_least(self, 0, "top_k")
        require(self, "temperature", 0 <= self.temperature < math.inf, "at least 0")
        require(self, "top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        above_zero(self, "repetition_penalty")
        if not self.temperature and (self.samples > 1 or self.top_k or self.top_p < 1):
            raise InputError(
                "--samples, --top-k and --top-p do nothing at temperature 0, where the likeliest token is always "
                "taken. Add --temperature, as in --temperature 0.7."
            )
        if self.max_memory is not None:
            parse_bytes(self.max_memory)
        check_encoding(self.encoding)
        check_template_args(self.template_args)
        self.rewards()

    def rewards(self) -> RewardsConfig | None:
        if not self.reward and not self.reward_weights:
            return None
        return RewardsConfig(
            reward=self.reward,
            reward_weights=self.reward_weights,
            reward_timeout=self.reward_timeout,
            reward_retries=self.reward_retries,
        )

    def sampling_settings(self) -> dict[str, Any]:
        """The keywords of a `Sampling`."""
        names = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
        return {name: getattr(self, name) for name in names}


def as_texts(given: Any) -> tuple[str, ...]:
    """Strings or paths as a tuple of strings. One stands for a list of one."""
    return tuple(map(str, [given] if isinstance(given, str | PathLike) else given))

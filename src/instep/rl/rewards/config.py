"""What --reward names, and the settings around it. Needs no torch."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from instep.config.checks import require
from instep.errors import InputError
from instep.rl.rewards.judge_config import is_url, require_plain_url
from instep.training.config import FREE

RewardKind = Literal["model", "number", "math", "exact", "tool_calls", "regex", "judge", "file", "python"]
VERIFIERS: tuple[RewardKind, ...] = ("number", "math", "exact", "tool_calls")
"""The rewards that compare a reply with its row's answer."""
_FILE_AND_FUNCTION = re.compile(r"(?P<file>.+\.py)(?::(?P<function>.*))?", re.DOTALL)


class FunctionName(str):
    """The name, in a run's record, of a reward or a loss that was passed from Python. It carries the function."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class RewardTerm:
    """One --reward value, parsed: a term of the weighted sum."""

    given: str
    kind: RewardKind
    name: str
    """In the metrics, after `reward/`."""
    weight: float
    target: str = ""
    """The model, the pattern, the judge or the file."""
    function: str = ""


@dataclass(frozen=True, kw_only=True)
class RewardsConfig:
    """Rewards."""

    reward: tuple[str, ...] = ()
    """A reward model; a check of the reply: number, math, exact or tool_calls (against the row's answer), or
    regex:PATTERN; an LLM judge, as judge:URL or judge:FILE.yaml; or your function, as file.py:name, which may be one
    written for TRL. Several are added up."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each --reward value. By default each counts once."""
    reward_timeout: float = field(default=30.0, metadata=FREE)
    """Seconds that a function may take over one prompt's replies, or a judge over one of them. They are then all
    skipped."""
    reward_workers: int = field(default=1, metadata=FREE)
    """How many calls of a function may run at once for each process."""
    reward_retries: int = field(default=4, metadata=FREE)
    """How often a call that raises is tried again, after waits that double from half a second or follow its
    Retry-After. Then the run saves and stops."""

    def __post_init__(self) -> None:
        given: Any = self.reward if isinstance(self.reward, tuple | list) else [self.reward]
        object.__setattr__(self, "reward", tuple(map(named, given)))
        weights: Any = self.reward_weights
        object.__setattr__(self, "reward_weights", (weights,) if isinstance(weights, int | float) else tuple(weights))
        if not (self.reward or self.has_other_reward) or "" in self.reward:
            raise InputError(
                "--reward is empty. Name a model, number, math, exact, tool_calls, regex:PATTERN, judge:URL or "
                "file.py:name."
            )
        if len(self.reward_weights) not in (0, len(self.reward)):
            raise InputError(
                f"--reward-weights needs one weight for each --reward value: {len(self.reward)}, "
                f"not {len(self.reward_weights)}."
            )
        require(self, "reward_timeout", self.reward_timeout > 0, "above 0")
        require(self, "reward_workers", self.reward_workers >= 1, "at least 1")
        require(self, "reward_retries", self.reward_retries >= 0, "at least 0")
        self.reward_terms()

    @property
    def has_other_reward(self) -> bool:
        """Whether something else may give a reward, so that --reward can be left out."""
        return False

    def reward_terms(self) -> list[RewardTerm]:
        terms = []
        taken: Counter[str] = Counter()
        for given, weight in zip(self.reward, self.reward_weights or [1.0] * len(self.reward), strict=True):
            kind, target, function = _parse(given)
            name = function or kind
            taken[name] += 1
            if taken[name] > 1:
                name += f"_{taken[name]}"
            terms.append(RewardTerm(given, kind, name, weight, target, function))
        return terms


def names_code(given: str) -> bool:
    """Whether a --reward value is a function of the user's, or a judge, which would be sent rows and a key."""
    return given.startswith("python:") or _parse(given)[0] in ("file", "judge")


def named(reward: Any) -> str:
    """A setting's value as text. A function gets a name that carries it."""
    if not callable(reward):
        return reward if isinstance(reward, str) else str(reward)
    name = FunctionName("python:" + getattr(reward, "__name__", type(reward).__name__).strip("<>"))
    name.function = reward
    return name


def _parse(given: str) -> tuple[RewardKind, str, str]:
    """The kind, target and function name of a --reward value."""
    prefix, _, rest = given.partition(":")
    for kind in VERIFIERS:
        if given == kind:
            return kind, "", ""
    if prefix == "regex":
        try:
            if not re.compile(rest).pattern:
                raise re.error("it is empty")
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"--reward {given!r} has no valid pattern after regex: ({error}).") from error
        return "regex", rest, ""
    if given.startswith("judge:"):
        if is_url(rest):
            require_plain_url(rest)
        return "judge", rest, ""
    if isinstance(given, FunctionName):
        return "python", "", rest
    if prefix == "python":
        raise InputError(
            f"The reward {rest} was passed from Python. Pass it again there, or name it as file.py:{rest}."
        )
    if found := _FILE_AND_FUNCTION.fullmatch(given):
        if not (found["function"] or "").isidentifier():
            raise InputError(f"--reward {given} names a file but no function in it. Write {found['file']}:NAME.")
        return "file", str(Path(found["file"]).expanduser()), found["function"]
    if is_url(given):  # not shown, since it may hold a key
        raise InputError("--reward takes an address only for a judge, as judge:URL. Name a Hub model as OWNER/MODEL.")
    return "model", given, ""

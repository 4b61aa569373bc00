"""Where a run's rewards come from: finding them before anything loads, and their digest."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from functools import partial
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.lm.fingerprint import fingerprint
from instep.model_source import ModelSource, find_model
from instep.rl.rewards.config import VERIFIERS, FunctionName, RewardsConfig, RewardTerm
from instep.rl.rewards.judge_config import read_judge
from instep.rl.rewards.model import require_trained_head
from instep.text import suggestion


def require_extras(config: RewardsConfig) -> None:
    if "math" in config.reward and find_spec("math_verify") is None:
        raise InputError("--reward math needs the math-verify library. Install it with: pip install 'instep[math]'")


def find_reward_model(term: RewardTerm) -> ModelSource:
    source = find_model(model_name(term))
    require_trained_head(source)
    return source


def reward_models(config: RewardsConfig) -> Iterator[ModelSource]:
    return (find_reward_model(term) for term in config.reward_terms() if term.kind == "model")


def model_name(term: RewardTerm) -> str:
    if "/" not in term.target and not Path(term.target).expanduser().exists():
        raise InputError(
            f"--reward {term.target} is no model folder, and none of number, math, exact, tool_calls, regex:PATTERN, "
            f"judge:URL, file.py:name and OWNER/MODEL.{suggestion(term.target, VERIFIERS)}"
        )
    return term.target


def rewards_digest(config: RewardsConfig) -> str:
    """A digest of what the rewards are, wherever their files lie. That of any partials follows after a "+"."""
    functions = [given.function for given in config.reward if isinstance(given, FunctionName)]
    partials = [_described(function) for function in functions if isinstance(function, partial)]
    parts = filter(None, (list(map(_definition, config.reward_terms())), partials))
    return "+".join(hashlib.sha256("\0".join(texts).encode()).hexdigest() for texts in parts)


def function_digest(given: FunctionName) -> str:
    """A digest of one function's source. That of a partial's function and arguments follows after a "+"."""
    function = given.function
    texts = [_source(function) or given, *([_described(function)] if isinstance(function, partial) else [])]
    return "+".join(hashlib.sha256(text.encode()).hexdigest() for text in texts)


def _described(value: Any) -> str:
    """A partial or one of its arguments, in words that are the same in every process. Of an object, only its type."""
    if isinstance(value, partial):
        return _described([value.func, value.args, value.keywords])
    if isinstance(value, Mapping | Set):
        return ascii(sorted(map(_described, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, list | tuple):
        return ascii(list(map(_described, value)))
    if isinstance(value, str | bytes | Number | Path | Enum | re.Pattern | None):
        return ascii(value)
    return _source(value) or getattr(value, "__name__", type(value).__name__)


def _source(function: Any) -> str | None:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # typed at a prompt, or an object: only its name is known
        return None


def _definition(term: RewardTerm) -> str:
    if term.kind == "model":
        return fingerprint(find_reward_model(term))
    if term.kind == "judge":
        return read_judge(term.target).definition
    if term.kind == "file":
        try:
            return f"{hashlib.sha256(Path(term.target).read_bytes()).hexdigest()}:{term.function}"
        except OSError as error:
            raise InputError(f"Can't read the reward function's file {term.target}: {error.strerror}.") from error
    if isinstance(term.given, FunctionName):
        return _source(term.given.function) or term.given
    return term.given

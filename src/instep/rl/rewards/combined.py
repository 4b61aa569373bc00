"""The reward of a reply: a weighted sum of reward models, built-in verifiers and users' functions."""

import hashlib
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from instep.data.prompts import Prompt
from instep.data.schema.records import listed, quoted
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.hf.loading import fingerprint
from instep.lm.memory.planner import REPLICATED, Layout
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.rl.rewards.config import FunctionName, RewardsConfig, RewardTerm
from instep.rl.rewards.functions import RewardFunction
from instep.rl.rewards.model import RewardModel, require_trained_head
from instep.rl.rewards.verifiers import final_number, same_number, same_text
from instep.text import printable, suggestion

_VERIFIERS = {"number": same_number, "exact": same_text}

Groups = Sequence[tuple[Prompt, Sequence[str]]]


@dataclass(frozen=True)
class Scores:
    """The rewards of some replies: one number a reply, in the order given, and NaN where a reply was skipped."""

    total: NDArray[np.float64]
    parts: dict[str, NDArray[np.float64]]
    """Each term by name, before its weight."""
    timed_out: int = 0
    """How many of the skipped replies were skipped for a time-out."""


class Rewards:
    """All of a run's rewards, with the models and worker processes that they need.

    Use it in a `with` block, or `close` it. Every rank makes the same calls, and gets the same results.
    """

    def __init__(
        self,
        config: RewardsConfig,
        world: World,
        *,
        precision: str = "fp32",
        micro_tokens: int | None = None,
        layout: Layout = REPLICATED,
    ) -> None:
        self._terms, self._timeout = config.reward_terms(), config.reward_timeout
        self._world = world
        self._functions = {
            term.name: RewardFunction(term, timeout=config.reward_timeout, workers=config.reward_workers)
            for term in self._terms
            if term.kind in ("regex", "file", "python")
        }
        self._told: set[tuple[str, str]] = set()
        self.models: dict[str, RewardModel] = {}
        try:
            for term in self._terms:
                if term.name in self._functions:
                    errors = world.all_gather_object(self._functions[term.name].load())
                    if error := next(filter(None, errors), None):
                        raise InputError(printable(f"Can't load the reward function {term.given}: it {error}."))
            for term in self._terms:
                if term.kind == "model":
                    self.models[term.name] = RewardModel.open(
                        _model_name(term), world, precision=precision, micro_tokens=micro_tokens, layout=layout
                    )
        except BaseException:
            self.close()
            raise

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Sequence[str]]) -> Scores:
        """Every reply's reward. `replies` has a group for each prompt."""
        groups = list(zip(prompts, replies, strict=True))
        parts = {}
        timed_out: set[int] = set()
        for term in self._terms:
            if term.kind == "model":
                values = _model_scores(self.models[term.name], groups)
            elif term.kind in _VERIFIERS:
                values = self._verifier_scores(term, groups)
            else:
                values = self._function_scores(term, groups, timed_out)
            parts[term.name] = np.array([value if math.isfinite(value) else math.nan for value in values], np.float64)
        total = np.sum([term.weight * parts[term.name] for term in self._terms], axis=0)
        return Scores(total, parts, sum(len(replies[index]) for index in timed_out))

    def check_answers(self, prompts: Sequence[Prompt]) -> None:
        """Refuse data on which a built-in verifier could never give a reward."""
        for term in self._terms:
            if term.kind in _VERIFIERS and prompts and all(_answer_problem(term, prompt) for prompt in prompts):
                message = (
                    f"--reward {term.kind} compares each reply with its row's answer, but {prompts[0].origin} "
                    f"{_answer_problem(term, prompts[0])}, and the other rows are alike. Its columns are "
                    f"{listed(prompts[0].row)}. Name the right one with --columns answer=COLUMN."
                )
                raise InputError(printable(message))

    def close(self) -> None:
        for function in self._functions.values():
            function.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _verifier_scores(self, term: RewardTerm, groups: Groups) -> list[float]:
        values = []
        for prompt, replies in groups:
            if problem := _answer_problem(term, prompt):
                event = f"{prompt.origin} {problem}, so --reward {term.kind} skips its replies."
                self._tell_once(term, "answer", event)
            values += [math.nan if problem else _VERIFIERS[term.kind](reply, prompt.answer or "") for reply in replies]
        return values

    def _function_scores(self, term: RewardTerm, groups: Groups, timed_out: set[int]) -> list[float]:
        """The function's rewards, with the groups spread over the ranks. Adds groups that time out to `timed_out`."""
        world = self._world
        by_rank = world.all_gather_object(self._functions[term.name].call(groups[world.rank :: world.size]))
        calls = [by_rank[index % world.size][index // world.size] for index in range(len(groups))]
        for (prompt, _), call in zip(groups, calls, strict=True):
            if call.error:
                event = f"On the replies to {prompt.origin}, the reward function {term.given} {call.error}"
                raise InputError(printable(f"{event}. To skip a reply, return None for it."))
        values = []
        for index, ((prompt, replies), call) in enumerate(zip(groups, calls, strict=True)):
            if call.timed_out:
                timed_out.add(index)
                event = f"took over {self._timeout:g} seconds on the replies to {prompt.origin}, which are skipped"
                self._tell_once(term, "time", f"The reward {term.given} {event}.")
            elif None in (call.rewards or ()):
                event = f"gave None or no finite number for a reply to {prompt.origin}, which is skipped"
                self._tell_once(term, "none", f"The reward {term.given} {event}.")
            values += [math.nan if value is None else value for value in call.rewards or [None] * len(replies)]
        return values

    def _tell_once(self, term: RewardTerm, cause: str, message: str) -> None:
        if (term.name, cause) not in self._told:
            self._told.add((term.name, cause))
            notice(printable(f"{message} Further ones are only counted."))


def _model_scores(model: RewardModel, groups: Groups) -> list[float]:
    """The reward model's scores. Equal replies are scored once, which also keeps rounding from telling them apart."""
    keys = [(index, reply) for index, (_, replies) in enumerate(groups) for reply in replies]
    distinct = list(dict.fromkeys(keys))
    conversations = [groups[index][0].with_reply(reply) for index, reply in distinct]
    scores = dict(zip(distinct, model.score(conversations), strict=True))
    return [scores[key] for key in keys]


def _answer_problem(term: RewardTerm, prompt: Prompt) -> str | None:
    """Why the verifier can't use the prompt's answer, if it can't."""
    if prompt.answer is None:
        return "has no answer"
    if term.kind == "number" and final_number(prompt.answer) is None:
        return f"has no number in its answer, {quoted(prompt.answer)}"
    return None


def find_reward_model(term: RewardTerm) -> ModelSource:
    source = find_model(_model_name(term))
    require_trained_head(source)
    return source


def _model_name(term: RewardTerm) -> str:
    if "/" not in term.target and not Path(term.target).expanduser().exists():
        raise InputError(
            f"--reward {term.target} is no model folder, and none of number, exact, regex:PATTERN, file.py:name "
            f"and OWNER/MODEL.{suggestion(term.target, _VERIFIERS)}"
        )
    return term.target


def rewards_digest(config: RewardsConfig) -> str:
    """A digest of what the rewards are, wherever their files lie."""
    return hashlib.sha256("\0".join(map(_definition, config.reward_terms())).encode()).hexdigest()


def _definition(term: RewardTerm) -> str:
    if term.kind == "model":
        return fingerprint(find_reward_model(term))
    if term.kind == "file":
        try:
            return f"{hashlib.sha256(Path(term.target).read_bytes()).hexdigest()}:{term.function}"
        except OSError as error:
            raise InputError(f"Can't read the reward function's file {term.target}: {error.strerror}.") from error
    if isinstance(term.given, FunctionName):
        try:
            return inspect.getsource(term.given.function)
        except (OSError, TypeError):  # typed at a prompt, or an object: only its name is known
            pass
    return term.given

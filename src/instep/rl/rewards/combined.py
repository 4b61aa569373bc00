"""The reward of a reply: a weighted sum of reward models, built-in verifiers, judges and users' functions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from instep.data.prompts import Prompt
from instep.data.schema.records import listed, quoted
from instep.distributed.divided import map_divided
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.memory.layout import REPLICATED, Layout
from instep.notices import notice
from instep.rl.rewards.calling import Completion, Convention, TrainerState, choose_convention, is_conversational
from instep.rl.rewards.config import VERIFIERS, RewardsConfig, RewardTerm
from instep.rl.rewards.final_answer import final_answer
from instep.rl.rewards.functions import CallResult, Request, RewardFunction
from instep.rl.rewards.judging import JudgeReward
from instep.rl.rewards.model import RewardModel
from instep.rl.rewards.sources import model_name, require_extras
from instep.rl.rewards.tool_calls import expected_calls, same_calls
from instep.rl.rewards.verifiers import same_number, same_text
from instep.text import printable

_ANSWERS_CHECKED = 10_000

Groups = Sequence[tuple[Prompt, Sequence[Completion]]]

_FIRST_ROWS = 1000
"""Those that are searched for images before the run. Reading all of a large data set's would delay it."""


@dataclass(frozen=True)
class Scores:
    """The rewards of some replies: one number a reply, in the order given, and NaN where a reply was skipped."""

    total: NDArray[np.float64]
    parts: dict[str, NDArray[np.float64]]
    """Each term by name, before its weight. NaN where it gave no reward."""
    timed_out: int
    """How many of the skipped replies were skipped for a time-out."""
    gaps: list[str]
    """A sentence for each way in which a term gave no reward, with the first row that met it."""
    metrics: dict[str, float]
    """The means of what functions gave `log_metric`, as TERM/NAME."""
    extras: dict[int, dict[str, list[Any]]]
    """What they gave `log_extra`, by the prompt's place."""
    failed: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, bool))
    """Where a reply was skipped for more than that no term applied to it."""


@dataclass
class _Scoring:
    """What the terms note while they score some groups."""

    groups: Groups
    state: TrainerState
    timed_out: set[int] = field(default_factory=set)
    gaps: dict[tuple[str, str], str] = field(default_factory=dict)
    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: defaultdict[int, dict[str, list[Any]]] = field(default_factory=lambda: defaultdict(dict))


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
        require_extras(config)
        self._terms, self._timeout = config.reward_terms(), config.reward_timeout
        self._world = world
        trains_on_host = world.device.type == "cpu" or layout.offload
        self._functions = {
            term.name: RewardFunction(term, config, world, trains_on_host=trains_on_host)
            for term in self._terms
            if term.kind in ("math", "regex", "file", "python")
        }
        self._judges = {term.name: JudgeReward(term, config, world) for term in self._terms if term.kind == "judge"}
        self._conventions: dict[str, Convention] | None = None
        self._told: set[tuple[str, str]] = set()
        self.models: dict[str, RewardModel] = {}
        try:
            self._signatures = {name: function.load() for name, function in self._functions.items()}
            for judge in self._judges.values():
                judge.try_out()
            for term in self._terms:
                if term.kind == "model":
                    self.models[term.name] = RewardModel.open(
                        model_name(term), world, precision=precision, micro_tokens=micro_tokens, layout=layout
                    )
        except BaseException:
            self.close()
            raise

    def prepare(
        self, prompts: Sequence[Prompt] = (), held_out: Sequence[Prompt] = (), *, environments: bool = False
    ) -> None:
        """Refuse data that lacks what a reward reads, and settle how each function is called, before any `score`."""
        self._conventions = self._choose_conventions(prompts, held_out, {"environments"} if environments else set())
        for term in self._terms:
            for rows, which in ((prompts, "rows"), (held_out, "held-out rows")):
                if term.kind in VERIFIERS and rows:
                    _check_answers(term, rows, which)
        self._refuse_unseen_images(chain(islice(prompts, _FIRST_ROWS), islice(held_out, _FIRST_ROWS)))

    def _refuse_unseen_images(self, prompts: Iterable[Prompt]) -> None:
        blind = next((term for term in self._terms if term.kind in ("model", "judge")), None)
        if blind and (prompt := next((prompt for prompt in prompts if prompt.conversation.images), None)):
            raise InputError(
                printable(f"{prompt.origin} has an image, which --reward {blind.given} would not see. ")
                + "Use a verifier or a function of your own, which gets the images."
            )

    @property
    def reads_environments(self) -> bool:
        return any("environments" in convention.names for convention in (self._conventions or {}).values())

    def score(
        self,
        prompts: Sequence[Prompt],
        replies: Sequence[Sequence[Completion | str]],
        state: TrainerState | None = None,
    ) -> Scores:
        """Every reply's reward. `replies` has a group for each prompt.

        A reply is skipped if a term gives it no reward. But from a function in TRL's form, None only means that this
        term does not apply, and the reply is skipped if none does.
        """
        if self._conventions is None:
            self._conventions = self._choose_conventions(prompts, (), set())
        self._refuse_unseen_images(prompts)
        completions = [[Completion(one) if isinstance(one, str) else one for one in group] for group in replies]
        scoring = _Scoring(list(zip(prompts, completions, strict=True)), state or TrainerState())
        parts, addends = {}, []
        for term in self._terms:
            convention = self._conventions.get(term.name)
            if convention:
                values = np.array(self._function_scores(term, convention, scoring), np.float64)
            elif term.kind == "model":
                values = np.array(_model_scores(self.models[term.name], scoring.groups), np.float64)
            elif term.kind == "judge":
                values = np.array(self._judge_scores(term, scoring), np.float64)
            elif term.kind == "tool_calls":
                values = np.array(self._call_scores(term, scoring), np.float64)
            else:
                values = np.array(self._verifier_scores(term, scoring), np.float64)
            parts[term.name] = np.where(np.isfinite(values), values, math.nan)
            abstains = np.isnan(values) & (convention is not None and convention.style == "trl")
            addends.append(np.where(abstains, 0.0, term.weight * parts[term.name]))
        timed_out = np.repeat([n in scoring.timed_out for n in range(len(prompts))], list(map(len, replies)))
        none_applies = np.isnan(list(parts.values())).all(axis=0)
        total = np.where(none_applies | timed_out.astype(bool), math.nan, np.sum(addends, axis=0))
        for key, gap in scoring.gaps.items():
            self._tell_once(key, f"{gap} Further ones are only counted.")
        metrics = {name: fmean(values) for name, values in scoring.metrics.items()}
        failed = np.isnan(addends).any(axis=0) | timed_out.astype(bool)
        gaps = list(scoring.gaps.values())
        return Scores(total, parts, int(timed_out.sum()), gaps, metrics, dict(scoring.extras), failed)

    def close(self) -> None:
        for function in self._functions.values():
            function.close()
        for judge in self._judges.values():
            judge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _choose_conventions(
        self, prompts: Iterable[Prompt], held_out: Iterable[Prompt], supplied: set[str]
    ) -> dict[str, Convention]:
        """How each function is called. All rows are read, since a column that only some have is passed for all."""
        conventions = {term.name: Convention("keywords") for term in self._terms if term.kind == "regex"}
        if own := [term for term in self._terms if term.kind in ("file", "python")]:
            columns, held = ({str(name) for prompt in rows for name in prompt.row} for rows in (prompts, held_out))
            for term in own:
                signature = self._signatures[term.name]
                convention = conventions[term.name] = choose_convention(term.given, signature, columns | supplied)
                if held and convention.style == "trl" and (absent := (columns - held) & set(signature.names)):
                    notice(printable(f"No held-out row has {listed(sorted(absent))}, so {term.given} gets None there."))
        return conventions

    def _verifier_scores(self, term: RewardTerm, scoring: _Scoring) -> list[float]:
        pairs = [(prompt, reply.text) for prompt, replies in scoring.groups for reply in replies]
        answered = [(prompt, replies) for prompt, replies in scoring.groups if not _answer_problem(term, prompt)]
        usable = {(reply.text, prompt.answer or ""): prompt for prompt, replies in answered for reply in replies}
        if term.kind == "math":
            verdicts = self._math_verdicts(term, usable, scoring)
        else:
            same = same_number if term.kind == "number" else same_text
            verdicts = dict(zip(usable, map_divided(self._world, lambda pair: same(*pair), list(usable)), strict=True))
        values = [verdicts.get((text, prompt.answer or ""), math.nan) for prompt, text in pairs]
        if prompt := next((prompt for (prompt, _), v in zip(pairs, values, strict=True) if math.isnan(v)), None):
            problem = _answer_problem(term, prompt) or f"has no formula in its answer, {quoted(prompt.answer or '')}"
            scoring.gaps[term.name, "answer"] = f"{prompt.origin} {problem}, so --reward {term.kind} skips its replies."
        return values

    def _call_scores(self, term: RewardTerm, scoring: _Scoring) -> list[float]:
        def score(item: tuple[Prompt, Completion]) -> float:
            prompt, reply = item
            if (expected := expected_calls(prompt)) is None:
                return math.nan
            turn = reply.parser.parse(reply.text, prompt.conversation) if reply.parser else {}
            turn = reply.turns[0] if reply.turns else turn
            return same_calls(turn.get("tool_calls", ()), expected)

        if prompt := next((prompt for prompt, _ in scoring.groups if _answer_problem(term, prompt)), None):
            gap = f"{prompt.origin} has no answer, so --reward tool_calls skips its replies."
            scoring.gaps[term.name, "answer"] = gap
        return map_divided(self._world, score, [(prompt, one) for prompt, replies in scoring.groups for one in replies])

    def _judge_scores(self, term: RewardTerm, scoring: _Scoring) -> list[float]:
        """A time-out skips its whole group, or the policy would never hear of the replies that take longest."""
        places = [place for place, (_, replies) in enumerate(scoring.groups) for _ in replies]
        replies = [(prompt, reply) for prompt, replies in scoring.groups for reply in replies]
        calls = self._judges[term.name].verdicts(replies, scoring.state.global_step + 1)
        for place, (prompt, _), call in zip(places, replies, calls, strict=True):
            verdict, subject = call.extras.get("verdict", [""])[0], f"The judge of --reward {term.given}"
            scoring.extras[place].setdefault(term.name, []).append(verdict)
            if call.recovered_from:
                self._tell_once((term.name, "retry"), f"{subject} {call.recovered_from}. Such calls are tried again.")
            if call.timed_out:
                scoring.timed_out.add(place)
                event = f"took over {self._timeout:g} seconds on a reply to {prompt.origin}, whose replies are skipped"
                scoring.gaps.setdefault((term.name, "time"), f"{subject} {event} (see --reward-timeout).")
            elif math.isnan(call.result[0]):
                event = f"gave no score in its range for a reply to {prompt.origin}, which is skipped"
                scoring.gaps.setdefault((term.name, "none"), f"{subject} {event}: {quoted(verdict, 300)}.")
        return [math.nan if call.timed_out else call.result[0] for call in calls]

    def _math_verdicts(
        self, term: RewardTerm, pairs: dict[tuple[str, str], Prompt], scoring: _Scoring
    ) -> dict[tuple[str, str], float]:
        """A verdict for each reply and answer. One that times out is wrong: a skip would spare the policy its cost."""
        requests = [{"style": "keywords", "count": 1, "arguments": {"reply": r, "answer": a}} for r, a in pairs]
        calls = self._call(term, requests, list(pairs.values()), scoring)
        if any(call.timed_out for call in calls):
            message = f"--reward math took over {self._timeout:g} seconds on a reply. Such replies count as wrong."
            self._tell_once((term.name, "time"), message)
        return {pair: 0.0 if call.timed_out else call.result[0] for pair, call in zip(pairs, calls, strict=True)}

    def _function_scores(self, term: RewardTerm, convention: Convention, scoring: _Scoring) -> list[float]:
        """One call for each prompt's replies, so that what a call sees never depends on the number of processes."""
        world, groups = self._world, scoring.groups
        state = asdict(scoring.state)
        state |= {"is_world_process_zero": world.rank == 0, "is_local_process_zero": world.local_rank == 0}
        requests = [convention.request(prompt, replies, state) for prompt, replies in groups]
        calls = self._call(term, requests, [prompt for prompt, _ in groups], scoring)
        values: list[float] = []
        for place, ((prompt, replies), call) in enumerate(zip(groups, calls, strict=True)):
            values += call.result or [math.nan] * len(replies)
            scoring.extras[place] |= call.extras
            for name, value in call.metrics:
                scoring.metrics[f"{term.name}/{name}"].append(value)
            if call.timed_out:
                scoring.timed_out.add(place)
                cause = "time"
                event = f"took over {self._timeout:g} seconds on the replies to {prompt.origin}, which are skipped"
                event += " (see --reward-timeout)"
            elif all(map(math.isfinite, call.result)):
                continue
            elif convention.style == "trl" and not any(map(math.isinf, call.result)):
                cause, event = "abstains", f"gave None for a reply to {prompt.origin}, so it does not count there"
            else:
                cause, event = "none", f"gave None or no finite number for a reply to {prompt.origin}, which is skipped"
            scoring.gaps.setdefault((term.name, cause), f"The reward {term.given} {event}.")
        return values

    def _call(
        self, term: RewardTerm, requests: Sequence[Request], prompts: Sequence[Prompt], scoring: _Scoring
    ) -> list[CallResult]:
        calls = self._functions[term.name].call(requests, scoring.state.global_step + 1)
        for prompt, call in zip(prompts, calls, strict=True):
            event = f"On the replies to {prompt.origin}, the reward function {term.given}"
            if call.error:
                advice = "To skip a reply, return None for it."
                if "string indices" in call.error and not is_conversational(prompt):
                    advice = "This row's prompt is plain text, so its completions are too, as in TRL."
                raise InputError(printable(f"{event} {call.error}. {advice}"))
            if call.recovered_from:
                self._tell_once((term.name, "retry"), f"{event} {call.recovered_from}. Such calls are tried again.")
        return calls

    def _tell_once(self, key: tuple[str, str], message: str) -> None:
        if key not in self._told:
            self._told.add(key)
            notice(printable(message))


def _model_scores(model: RewardModel, groups: Groups) -> list[float]:
    """The reward model's scores. Equal replies are scored once, which also keeps rounding from telling them apart."""

    def parsed(item: tuple[int, Completion]) -> Any:
        index, reply = item
        return reply.parser.parse(reply.text, groups[index][0].conversation) if reply.parser else reply.text

    replies = [(index, reply) for index, (_, group) in enumerate(groups) for reply in group]
    keys, conversations = [], {}
    for (index, reply), turn in zip(replies, map_divided(model.lm.engine.world, parsed, replies), strict=True):
        whole = groups[index][0].with_reply(turn)
        if reply.prompt:  # an episode, up to the model's last turn
            last = max(place for place, one in enumerate(reply.turns) if one["role"] == "assistant")
            whole = replace(reply.prompt, messages=[*reply.prompt.messages, *reply.turns[: last + 1]])
        keys.append((index, repr(whole.messages)))
        conversations[keys[-1]] = whole
    scores = dict(zip(conversations, model.score(list(conversations.values())), strict=True))
    return [scores[key] for key in keys]


def _check_answers(term: RewardTerm, prompts: Sequence[Prompt], which: str) -> None:
    """Refuse rows of which a verifier can use none, and count those that it can't use, or only by their spelling."""
    checked = [prompts[index] for index in range(0, len(prompts), math.ceil(len(prompts) / _ANSWERS_CHECKED))]
    among = f"of {len(checked):,} {which}" + (" that were checked" if len(checked) < len(prompts) else "")
    unusable = [prompt for prompt in checked if _answer_problem(term, prompt)]
    if unusable:
        first = unusable[0]
        problem = f"{first.origin} {_answer_problem(term, first)}"
        advice = " For formulas use --reward math, and for words --reward exact." if first.answer else ""
        if len(unusable) == len(checked):
            message = (
                f"--reward {term.kind} compares each reply with its row's answer, but {problem}, and the other rows "
                f"are alike. Its columns are {listed(first.row)}. Name the right one with --columns answer=COLUMN."
            )
            raise InputError(printable(message + advice))
        notice(printable(f"--reward {term.kind} will skip {len(unusable):,} {among}: {problem}.{advice}"))
    if term.kind == "tool_calls" and (silent := sum(expected_calls(prompt) == [] for prompt in checked)):
        if silent + len(unusable) == len(checked):
            raise InputError(
                f"--reward tool_calls found no tool call to compare with in any {among}. It reads a conversation's "
                "last reply, or a column such as tool_calls or ground_truth."
            )
        notice(f"In {silent:,} {among} the answer calls no tool, so there a reply is right if it calls none.")
    if term.kind == "number" and (spelled := [p for p in checked if isinstance(_expected(p), str)]):
        message = (
            f"In {len(spelled):,} {among} the answer is no plain number, as in {spelled[0].origin}: "
            f"{quoted(str(_expected(spelled[0])))}. --reward number accepts only the same spelling of it, while "
            "--reward math accepts equal values."
        )
        notice(printable(message))


def _expected(prompt: Prompt) -> Fraction | str | None:
    return final_answer(prompt.answer or "", is_reference=True)


def _answer_problem(term: RewardTerm, prompt: Prompt) -> str | None:
    """Why the verifier can't use the prompt's answer, if that can be seen without a reply."""
    if (expected_calls(prompt) if term.kind == "tool_calls" else prompt.answer) is None:
        return "has no answer"
    if term.kind == "number" and _expected(prompt) is None:
        return f"has no number in its answer, {quoted(prompt.answer or '')}"
    return None

"""What a comparison found, and the figures that follow from it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from instep.data.prompts import Prompt
from instep.workflows.intervals import Interval, mean_of, share_of


@dataclass(frozen=True)
class Answer:
    """One model's reply to a prompt, with its reward."""

    reply: str
    tokens: int
    ended: bool
    reward: float | None = None
    """None without a reward, or where the reward skipped it."""
    reward_parts: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelStats:
    """One model's figures over all prompts."""

    model: str
    tokens: float
    """The mean length of its replies."""
    ended: float
    """The share of its replies that were not cut off."""
    reward: Interval | None


@dataclass(frozen=True)
class HeadToHead:
    """The figures of a model against one that was named before it, compared prompt by prompt."""

    model: str
    against: str
    win_rate: Interval
    """How often its reward is the higher. A tie is half a win."""
    ties: float
    gain: Interval
    """Its mean lead in reward."""


@dataclass(frozen=True)
class Comparison:
    """Several models' replies to the same prompts, and the figures that follow from them.

    Intervals are 95%, over prompts: the replies to one prompt are averaged first, as they are not independent.
    """

    models: list[str]
    prompts: list[Prompt]
    answers: list[list[list[Answer]]]
    """The replies, indexed by prompt, model and sample."""

    def scored(self) -> list[list[np.ndarray]]:
        """Each model's rewards, for the prompts on which every model has one."""
        rewards = ([_rewards(samples) for samples in by_model] for by_model in self.answers)
        return [by_model for by_model in rewards if all(map(len, by_model))]

    def model_stats(self) -> list[ModelStats]:
        scored = self.scored()
        stats = []
        for index, model in enumerate(self.models):
            own = [answer for by_model in self.answers for answer in by_model[index]]
            tokens, ended = np.mean([(answer.tokens, answer.ended) for answer in own], axis=0).tolist()
            reward = mean_of(np.array([by_model[index].mean() for by_model in scored])) if scored else None
            stats.append(ModelStats(model, tokens, ended, reward))
        return stats

    def head_to_heads(self) -> list[HeadToHead]:
        """One for each two models, or none if no prompt was scored."""
        scored = self.scored()
        if not scored:
            return []
        pairs = []
        for earlier, later in combinations(range(len(self.models)), 2):
            leads = [np.subtract.outer(by_model[later], by_model[earlier]) for by_model in scored]
            wins = share_of(np.array([(np.sign(lead).mean() + 1) / 2 for lead in leads]))
            ties = float(np.mean([(lead == 0).mean() for lead in leads]))
            gain = mean_of(np.array([lead.mean() for lead in leads]))
            pairs.append(HeadToHead(self.models[later], self.models[earlier], wins, ties, gain))
        return pairs

    standings, duels = model_stats, head_to_heads  # their names in release 0.1.0, where a pipeline's result has them

    def summary(self) -> dict[str, Any]:
        """The figures, as `instep compare --json` prints them."""
        return {
            "prompts": len(self.prompts),
            "scored_prompts": len(self.scored()),
            "models": [asdict(stats) for stats in self.model_stats()],
            "pairs": [asdict(pair) for pair in self.head_to_heads()],
        }

    def lines(self) -> Iterator[str]:
        """JSON Lines, one for each reply."""
        for index, (prompt, by_model) in enumerate(zip(self.prompts, self.answers, strict=True)):
            asked = {"index": index, "prompt": prompt.text, "messages": prompt.messages, **prompt.extras}
            for model, samples in zip(self.models, by_model, strict=True):
                for number, answer in enumerate(samples):
                    fields = {**asked, "model": model, "sample": number, **asdict(answer)}
                    line = json.dumps(fields, ensure_ascii=False, default=str)
                    yield line.encode(errors="backslashreplace").decode() + "\n"  # a lone surrogate, as JSON spells it


def are_replies(contents: bytes) -> bool:
    """Whether a file begins as `Comparison.lines` does."""
    try:
        return dict(json.loads(contents.partition(b"\n")[0])).keys() >= {"index", "prompt", "model", "sample", "reply"}
    except (ValueError, TypeError):
        return False


def _rewards(samples: list[Answer]) -> np.ndarray:
    return np.array([answer.reward for answer in samples if answer.reward is not None])

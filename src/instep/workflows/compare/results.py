"""What a comparison found, and the figures that follow from it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from instep.data.prompts import Prompt
from instep.workflows.intervals import Estimate, mean_of, share_of


@dataclass(frozen=True)
class Answer:
    reply: str
    tokens: int
    ended: bool
    reward: float | None = None
    """None without a reward, or where the reward skipped it."""
    reward_parts: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Standing:
    model: str
    tokens: float
    """The mean length of its replies."""
    ended: float
    """The share of its replies that were not cut off."""
    reward: Estimate | None


@dataclass(frozen=True)
class Duel:
    """A model against one that was named before it, prompt by prompt."""

    model: str
    against: str
    win_rate: Estimate
    """A tie is half a win."""
    ties: float
    gain: Estimate
    """In reward."""


@dataclass(frozen=True)
class Comparison:
    """Intervals are 95%, over prompts: the replies to one prompt are averaged first, as they are not independent."""

    models: list[str]
    prompts: list[Prompt]
    answers: list[list[list[Answer]]]
    """By prompt, model and sample."""

    def scored(self) -> list[list[np.ndarray]]:
        """Each model's rewards, for the prompts on which every model has one."""
        rewards = (
            [np.array([answer.reward for answer in samples if answer.reward is not None]) for samples in by_model]
            for by_model in self.answers
        )
        return [by_model for by_model in rewards if all(map(len, by_model))]

    def standings(self) -> list[Standing]:
        scored, standings = self.scored(), []
        for index, model in enumerate(self.models):
            own = [answer for by_model in self.answers for answer in by_model[index]]
            tokens, ended = np.mean([(answer.tokens, answer.ended) for answer in own], axis=0).tolist()
            reward = mean_of(np.array([by_model[index].mean() for by_model in scored])) if scored else None
            standings.append(Standing(model, tokens, ended, reward))
        return standings

    def duels(self) -> list[Duel]:
        scored, duels = self.scored(), []
        for earlier, later in combinations(range(len(self.models)) if scored else (), 2):
            leads = [np.subtract.outer(by_model[later], by_model[earlier]) for by_model in scored]
            wins = share_of(np.array([(np.sign(lead).mean() + 1) / 2 for lead in leads]))
            ties = float(np.mean([(lead == 0).mean() for lead in leads]))
            gain = mean_of(np.array([lead.mean() for lead in leads]))
            duels.append(Duel(self.models[later], self.models[earlier], wins, ties, gain))
        return duels

    def summary(self) -> dict[str, Any]:
        return {
            "prompts": len(self.prompts),
            "scored_prompts": len(self.scored()),
            "models": [asdict(standing) for standing in self.standings()],
            "pairs": [asdict(duel) for duel in self.duels()],
        }

    def lines(self) -> Iterator[str]:
        """JSON Lines, one for each reply."""
        for index, (prompt, by_model) in enumerate(zip(self.prompts, self.answers, strict=True)):
            asked = {"index": index, "prompt": prompt.text, "messages": prompt.messages}
            for model, samples in zip(self.models, by_model, strict=True):
                for number, answer in enumerate(samples):
                    line = json.dumps({**asked, "model": model, "sample": number, **asdict(answer)}, ensure_ascii=False)
                    yield line.encode(errors="backslashreplace").decode() + "\n"  # a lone surrogate, as JSON spells it

"""The figures of a file of replies: their length, their mean reward, and pass@k."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Self

import numpy as np

from instep.workflows.intervals import Interval, mean_of, share_of


@dataclass(frozen=True)
class Outcome:
    """What the figures need of one prompt's lines."""

    tokens: list[int]
    ended: int
    labelled_good: int
    rewards: list[float]
    """Of all its samples that got one, written or not."""

    @classmethod
    def of(cls, lines: Sequence[Mapping[str, Any]]) -> Self:
        rewards = lines[0].get("sample_rewards") or [line.get("reward") for line in lines]
        ended, good = (sum(bool(line[name]) for line in lines) for name in ("ended", "label"))
        return cls([line["tokens"] for line in lines], ended, good, [one for one in rewards if one is not None])


@dataclass(frozen=True)
class Generated:
    """The figures of all lines in the file, an earlier start's too.

    Intervals are 95%, over distinct prompts: the replies to one are averaged first, as they are not independent.
    """

    out: str
    prompts: int
    replies: int
    tokens: float
    """The mean length of a reply."""
    ended: float
    """The share of replies that were not cut off."""
    labelled_good: int
    """How many replies training would take."""
    scored_prompts: int
    reward: Interval | None
    pass_at: dict[int, Interval]
    """The chance that one of k samples passes, for each k. Empty unless rewards are 0 or 1, or have a pass mark."""


def summarize(
    out: str, outcomes: Sequence[Outcome], prompts: Sequence[str], passes: Callable[[float], bool], *, has_mark: bool
) -> Generated:
    """`prompts` are equal for outcomes that are answers to the same."""
    scored = defaultdict(list)
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        if outcome.rewards:
            scored[prompt].append(outcome.rewards)

    def estimate(of: Callable[[list[float]], float], *, is_share: bool, least: int = 1) -> Interval:
        values = ([of(rewards) for rewards in rows if len(rewards) >= least] for rows in scored.values())
        means = np.array([fmean(own) for own in values if own])
        # Wilson's interval is on the wide side for means between 0 and 1, but Student's can have no width at all.
        return share_of(means) if is_share else mean_of(means)

    groups = [rewards for rows in scored.values() for rewards in rows]
    is_binary = all(reward in (0, 1) for rewards in groups for reward in rewards)
    most = max(map(len, groups), default=0) if is_binary or has_mark else 0
    sizes = [k for k in range(1, most + 1) if k == most or not k & (k - 1)]
    pass_at = {k: estimate(partial(_pass_at_k, k, passes), is_share=True, least=k) for k in sizes}
    tokens = [count for outcome in outcomes for count in outcome.tokens]
    return Generated(
        out=out,
        prompts=len(outcomes),
        replies=len(tokens),
        tokens=fmean(tokens),
        ended=sum(outcome.ended for outcome in outcomes) / len(tokens),
        labelled_good=sum(outcome.labelled_good for outcome in outcomes),
        scored_prompts=len(scored),
        reward=estimate(fmean, is_share=is_binary) if scored else None,
        pass_at=pass_at,
    )


def _pass_at_k(k: int, passes: Callable[[float], bool], rewards: list[float]) -> float:
    """The unbiased estimate (Chen et al., 2021): the share of all draws of k samples that hold one that passed."""
    return 1 - math.comb(len(rewards) - sum(map(passes, rewards)), k) / math.comb(len(rewards), k)

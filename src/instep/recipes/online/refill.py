"""DAPO's dynamic sampling (Yu et al. 2025): groups with no spread in reward give way to groups for further prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from instep.rl.episodes import Episode, groups_of


@dataclass
class Refill:
    """A step's groups after refilling, and what that took."""

    episodes: list[Episode]
    """The rewarded episodes of the groups that the step trains on."""
    replaced: int = 0
    prompts: int = 0
    sampled: list[Episode] = field(default_factory=list)
    """The episodes for all further prompts, used or not."""


def groups_with_spread(episodes: Sequence[Episode]) -> set[int]:
    return {group[0].group for group in groups_of(episodes) if len({episode.reward for episode in group}) > 1}


def spare_rows(rows: int, taken: Sequence[int], count: int, seed: int) -> list[int]:
    """Up to `count` rows other than `taken`. They leave the order of the data alone, so a resume needs no state."""
    # RandomState's streams, unlike Generator's, are promised to stay as they are in later numpy releases.
    drawn = np.random.RandomState(seed % 2**32).permutation(rows)[: count + len(taken)]
    return drawn[~np.isin(drawn, taken)][:count].tolist()


def refill(
    rewarded: list[Episode],
    size: int,
    spares: Sequence[int],
    rounds: int,
    sample: Callable[[Sequence[int], int], list[Episode]],
) -> Refill:
    """Replace the flat ones among `size` groups, in at most `rounds` calls of `sample(rows, round)`.

    A round asks for as many prompts as should fill the places, going by the step's groups so far, and `size` at most.
    A flat group for which no other is found stays.
    """
    result = Refill(rewarded)
    groups = {group[0].group: group for group in groups_of(rewarded)}
    vacant = sorted(set(range(size)) - groups_with_spread(rewarded))
    for number in range(rounds):
        prompts_per_find = (size + result.prompts) / max(size - len(vacant), 1)
        rows = spares[result.prompts :][: min(size, math.ceil(len(vacant) * prompts_per_find))]
        if not rows:
            break
        sampled = sample(rows, number)
        result.prompts += len(rows)
        result.sampled += sampled
        scored = [episode for episode in sampled if not math.isnan(episode.reward)]
        found = [group for group in groups_of(scored) if groups_with_spread(group)]
        for group in found[: len(vacant)]:
            place = vacant.pop(0)
            for episode in group:
                episode.group = place
            groups[place] = group
            result.replaced += 1
    result.episodes = [episode for place in sorted(groups) for episode in groups[place]]
    return result

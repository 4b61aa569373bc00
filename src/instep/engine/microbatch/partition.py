"""Divide a batch among ranks, and a share among passes. Pure arithmetic, so every rank gets the same answer."""

import heapq
import math
from collections.abc import Sequence


def balance(indices: Sequence[int], costs: Sequence[float], hands: int) -> list[list[int]]:
    """Hands of nearly equal cost, each in the batch's order. Some may be empty; the first never is, if any is not."""
    loads = [(0.0, 0, hand) for hand in range(hands)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for index in sorted(indices, key=lambda index: -costs[index]):
        load, count, hand = loads[0]
        dealt[hand].append(index)
        heapq.heapreplace(loads, (load + costs[index], count + 1, hand))
    return [sorted(hand) for hand in dealt]


def split(indices: Sequence[int], costs: Sequence[float], budget: float | None) -> list[list[int]]:
    """Few passes of nearly equal cost, none over the budget unless it holds a single item.

    The costliest comes first, so that one which does not fit is met before other work is done.
    """
    if not indices:
        return []
    if budget is None:
        return [list(indices)]
    passes = [[index] for index in indices if costs[index] >= budget]
    rest = [index for index in indices if costs[index] < budget]
    count = max(1, math.ceil(cost_of(rest, costs) / budget))
    hands = balance(rest, costs, count)
    while any(cost_of(hand, costs) > budget for hand in hands):
        hands = balance(rest, costs, math.ceil(len(hands) * 1.05))
    return sorted(filter(None, passes + hands), key=lambda hand: -cost_of(hand, costs))


def cost_of(indices: Sequence[int], costs: Sequence[float]) -> float:
    return sum(costs[index] for index in indices)

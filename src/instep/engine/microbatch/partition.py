"""The partition of a global batch into local batches, and of those into micro-batches.

It is pure arithmetic, so every rank gets the same answer.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.errors import InputError


def item_costs(items: Sequence[Any], cost: Callable[[Any], float] | None) -> list[float]:
    costs = [float(cost(item)) for item in items] if cost else [1.0] * len(items)
    if not all(0 <= value < math.inf for value in costs):
        raise InputError("An item's cost is negative or not finite, so the batch can't be balanced.")
    return costs


def balance(indices: Sequence[int], costs: Sequence[float], count: int) -> list[list[int]]:
    """`count` parts of nearly equal cost, each in the batch's order. Some may be empty; the first only if all are."""
    heap = [(0.0, 0, number) for number in range(count)]
    parts: list[list[int]] = [[] for _ in range(count)]
    for index in sorted(indices, key=lambda index: -costs[index]):
        cost, length, number = heap[0]
        parts[number].append(index)
        heapq.heapreplace(heap, (cost + costs[index], length + 1, number))
    return [sorted(part) for part in parts]


def split(indices: Sequence[int], costs: Sequence[float], budget: float | None) -> list[list[int]]:
    """Few micro-batches of nearly equal cost, none over the budget unless it holds a single item.

    The costliest comes first, so that one which does not fit is met before other work is done.
    """
    if not indices:
        return []
    if budget is None:
        return [list(indices)]
    singles = [[index] for index in indices if costs[index] >= budget]
    rest = [index for index in indices if costs[index] < budget]
    parts = balance(rest, costs, max(1, math.ceil(cost_of(rest, costs) / budget)))
    while any(cost_of(part, costs) > budget for part in parts):
        parts = balance(rest, costs, math.ceil(len(parts) * 1.05))
    return sorted(filter(None, singles + parts), key=lambda part: -cost_of(part, costs))


def cost_of(indices: Sequence[int], costs: Sequence[float]) -> float:
    return sum(costs[index] for index in indices)

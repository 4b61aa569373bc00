"""A loss function's named sums over items, each divided by the global total of its weight."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep.errors import InputError


@dataclass(frozen=True)
class Counts:
    """A metric's sum that is a whole tensor. Its mean is a NumPy array."""

    values: Tensor


ItemWeight = Callable[[Any], float]
"""An item's weight in the loss, or its cost."""
LossResult = Tensor | Mapping[str, Tensor | float | Counts]
LOSS = "loss"


def trained_names(names: Iterable[str]) -> list[str]:
    """The sums to train: `loss` if there is one, so that its terms can be logged beside it, or else every `*_loss`."""
    names = list(names)
    return [LOSS] if LOSS in names else [name for name in names if name.endswith("_loss")]


class Totals:
    """The global batch's total weight for each named sum. Every rank knows the batch, so it takes no collective."""

    def __init__(self, items: Sequence[Any], weight: ItemWeight | Mapping[str, ItemWeight] | None) -> None:
        self._named: dict[str, float] = {}
        self._default = float(len(items))
        if isinstance(weight, Mapping):
            self._named = {name: _total(items, function) for name, function in weight.items()}
        elif weight is not None:
            self._default = _total(items, weight)

    def factor(self, name: str) -> float:
        total = self._named.get(name, self._default)
        return 1 / total if total else 0.0

    def means(self, sums_by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
        names = dict.fromkeys(name for sums in sums_by_rank for name in sums)
        unmatched = [name for name, total in self._named.items() if total and name not in names]
        if names and unmatched:
            raise InputError(f"`weight` names {unmatched}, but the loss function returned only {list(names)}.")
        return {name: sum(sums.get(name, 0.0) for sums in sums_by_rank) * self.factor(name) for name in names}


def _total(items: Sequence[Any], weight: ItemWeight) -> float:
    total = math.fsum(float(weight(item)) for item in items)
    if not 0 <= total < math.inf:
        raise InputError(f"The batch's weights add up to {total}. They must be finite and not negative.")
    return total


def named_sums(result: LossResult) -> dict[str, Any]:
    """A loss function's result as a dict of scalars, of which at least one is trained."""
    sums: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {LOSS: result}
    for name, value in sums.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | Counts)):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
            raise InputError(f"The loss function's {name!r} has {found}. Return its sum over the micro-batch.")
    if not trained_names(sums):
        raise InputError(f"The loss function returned {list(sums)}. Name the sum to train 'loss', or several '*_loss'.")
    return sums


class Tally:
    """A rank's running sums. They stay on the device until `read`, so that no micro-batch waits for the one before."""

    def __init__(self) -> None:
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self._numbers: dict[str, float] = defaultdict(float)

    def add(self, sums: Mapping[str, Tensor | float | Counts]) -> None:
        for name, value in sums.items():
            if isinstance(value, Tensor):
                self._tensors[name].append(value.detach().reshape(()).float())
            elif isinstance(value, Counts):
                self._tensors[name].append(value.values.float())
            else:
                self._numbers[name] += value

    def read(self, beside: Sequence[Tensor]) -> tuple[dict[str, float], float]:
        """The sums, and the total of some other scalars, which come from the device in the same copy."""
        *totals, other = _totals([*self._tensors.values(), beside])
        sums = dict(zip(self._tensors, totals, strict=True))
        return {name: sums.get(name, 0.0) + self._numbers.get(name, 0.0) for name in {**sums, **self._numbers}}, other


def _totals(groups: Sequence[Sequence[Tensor]]) -> list[Any]:
    """The total of each group of tensors, with one copy from each device that holds any."""
    by_device = defaultdict(list)
    for index, group in enumerate(groups):
        for tensor in group:
            by_device[tensor.device].append((index, tensor))
    totals: list[Any] = [0.0] * len(groups)
    for entries in by_device.values():
        flats = [tensor.flatten() for _, tensor in entries]
        on_host = torch.cat(flats).cpu().double().split([len(flat) for flat in flats])
        for (index, tensor), values in zip(entries, on_host, strict=True):
            totals[index] += values.view(tensor.shape).numpy() if tensor.dim() else values.item()
    return totals

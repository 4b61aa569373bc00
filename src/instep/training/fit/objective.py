"""A user's loss on a user's dataset, in the engine's terms."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from instep.engine.engine import Engine
from instep.engine.microbatch import partition
from instep.engine.microbatch.budget import Verb
from instep.engine.microbatch.loss_sums import LOSS, Totals, Weight, named_sums, trained_names
from instep.engine.report import ItemTooLargeError, StepReport
from instep.errors import InputError
from instep.notices import notice
from instep.training.fit.loader import Errand, Feed, Rows, with_tensors

Split = Literal["passes", "ranks", "never"]
RowMeasure = Callable[[Any, int], float]
"""Takes the dataset and a row's index, and should not read the row."""
OUTPUTS = "outputs"
_MEAN = 1  # of torch's reductions


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Any, Any], Any]
    weight: RowMeasure | Mapping[str, RowMeasure] | None
    cost: RowMeasure | None
    split: Split


class DatasetPasses:
    """The engine's items are groups of rows that stay together: single rows, each rank's share, or the whole batch."""

    def __init__(self, engine: Engine, objective: Objective, dataset: Any, feed: Feed) -> None:
        self._engine, self._objective, self._dataset, self._feed = engine, objective, dataset, feed
        self._has_checked_for_mean = False

    def expect(self, verb: Verb, batches: Iterable[tuple[int, int | None, Sequence[int]]]) -> None:
        """The number, the epoch and the rows of the batches to come, for the workers."""
        self._feed.expect(Errand(number, epoch, self._own_passes(verb, rows)) for number, epoch, rows in batches)

    def step(self, number: int, epoch: int, rows: Sequence[int]) -> StepReport:
        weight: Any = self._weight()
        if isinstance(weight, Mapping):
            weight = {name: partial(_total, each) for name, each in weight.items()}
        else:
            weight = partial(_total, weight)
        return self._run(partial(self._engine.step, weight=weight), self._sums, number, epoch, rows)

    def evaluate(self, batch_size: int, *, with_outputs: bool) -> tuple[dict[str, float], list[Tensor]]:
        """The mean of each of the loss's sums, and its outputs in the dataset's order."""
        every_row = range(len(self._dataset))
        batches = [every_row[start : start + batch_size] for start in every_row[::batch_size]]
        self.expect("map", ((number, None, rows) for number, rows in enumerate(batches)))
        measure, passes = partial(self._measure, with_outputs), list[Any]()
        for number, rows in enumerate(batches):
            passes += filter(None, self._run(self._engine.map, measure, number, None, rows))
        sums = [{name: float(value) for name, value in sums.items()} for _, sums, _ in passes]
        means = Totals(every_row, self._weight()).means(sums)
        order = torch.tensor([row for rows, _, _ in passes for row in rows]).argsort()
        outputs = [_joined_outputs(parts)[order] for parts in zip(*(own for _, _, own in passes), strict=True)]
        return {LOSS: sum(means[name] for name in trained_names(means)), **means}, outputs

    def _run(self, verb: Callable[..., Any], function: Any, number: int, epoch: int | None, rows: Sequence[int]) -> Any:
        groups = self._groups(rows)
        try:
            return verb(groups, function, cost=self._cost, load=partial(self._load, number, epoch))
        except ItemTooLargeError as error:
            group = groups[error.index]
            if len(group) == 1:
                raise InputError(f"Row {group[0]} of the dataset does not fit in memory, even alone.") from None
            raise InputError(
                f"{len(group):,} rows don't fit in memory, and split={self._objective.split!r} keeps them in one pass. "
                "Lower batch_size, or use more memory or more processes with split='ranks'."
            ) from None

    def _groups(self, rows: Sequence[int]) -> list[Rows]:
        match self._objective.split:
            case "never":
                return [tuple(rows)]
            case "ranks":
                costs = [self._cost((row,)) for row in rows]
                shares = partition.balance(range(len(rows)), costs, self._engine.world.size)
                return [tuple(rows[place] for place in share) for share in shares if share]
        return [(row,) for row in rows]

    def _own_passes(self, verb: Verb, rows: Sequence[int]) -> list[Rows]:
        """As the engine will deal them, unless memory runs out first."""
        groups, world = self._groups(rows), self._engine.world
        costs = [self._cost(group) for group in groups]
        share = partition.balance(range(len(groups)), costs, world.size)[world.rank]
        passes = partition.split(share, costs, self._engine.memory_plan.budget(verb))
        return [_joined(groups[place] for place in places) for places in passes]

    def _weight(self) -> Any:
        weight = self._objective.weight
        if isinstance(weight, Mapping):
            return {name: partial(each, self._dataset) for name, each in weight.items()}
        return weight and partial(weight, self._dataset)

    def _cost(self, group: Rows) -> float:
        cost = self._objective.cost
        return _total(cost and partial(cost, self._dataset), group)

    def _load(self, number: int, epoch: int | None, groups: list[Rows]) -> tuple[list[Rows], Any]:
        world = self._engine.world
        batch = self._feed.read(number, epoch, _joined(groups))
        return groups, with_tensors(batch, partial(world.accelerator.send, device=world.device))

    def _named(self, model: Any, batch: Any) -> tuple[dict[str, Any], Any]:
        result = self._objective.loss(model, batch)
        named = dict(result) if isinstance(result, Mapping) else {LOSS: result}
        return named, named.pop(OUTPUTS, None)

    def _sums(self, model: Any, micro: tuple[list[Rows], Any]) -> dict[str, Any]:
        named, _ = self._named(model, micro[1])
        if not self._has_checked_for_mean:
            self._has_checked_for_mean = True
            if any(is_mean(named[name]) for name in trained_names(named)):
                notice(
                    "The loss seems to be a mean, which makes the result depend on how a batch is split. Return a sum "
                    "or a value for each row, as with reduction='sum' or reduction='none'."
                )
        return _summed(named)

    def _measure(self, with_outputs: bool, model: Any, micro: tuple[list[Rows], Any]) -> list[Any]:
        """The pass's first group carries the result of all."""
        groups, rows = micro[0], _joined(micro[0])
        named, outputs = self._named(model, micro[1])
        kept = _checked_outputs(outputs, len(rows)) if with_outputs else []
        return [(rows, named_sums(_summed(named)), kept), *[None] * (len(groups) - 1)]


def is_mean(value: Any) -> bool:
    """Whether the last operation that made this one number was a mean."""
    node = value.grad_fn if isinstance(value, Tensor) and value.dim() == 0 else None
    return node is not None and (node.name() == "MeanBackward0" or getattr(node, "_saved_reduction", None) == _MEAN)


def _summed(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _at_least_fp32(value).sum() if isinstance(value, Tensor) else value for name, value in named.items()}


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _checked_outputs(outputs: Any, rows: int) -> list[Tensor]:
    tensors = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if not all(isinstance(tensor, Tensor) and tensor.dim() and len(tensor) == rows for tensor in tensors):
        raise InputError(
            f"`metrics` needs the loss to return {OUTPUTS!r}: a tensor, or a tuple of tensors, whose first dimension "
            "is the batch's rows."
        )
    return [_at_least_fp32(tensor) for tensor in tensors]


def _joined_outputs(parts: Sequence[Tensor]) -> Tensor:
    if len(shapes := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
        raise InputError(
            f"The loss's {OUTPUTS!r} can't be joined: a row has shape {shapes[0]} in one batch and {shapes[1]} in "
            "another. Pad them to one length, or reduce them in the loss."
        )
    return torch.cat(list(parts))


def _joined(groups: Iterable[Rows]) -> Rows:
    return tuple(chain.from_iterable(groups))


def _total(function: Weight | None, group: Rows) -> float:
    return sum(float(function(row)) for row in group) if function else float(len(group))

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
from instep.engine.microbatch.loss_sums import LOSS, Totals, named_sums, trained_names
from instep.engine.report import ItemTooLargeError, StepReport
from instep.errors import InputError
from instep.notices import notice
from instep.training.fit.loader import MicroBatchLoader, PrefetchRequest, Rows, with_tensors

Split = Literal["passes", "ranks", "never"]
RowMeasure = Callable[[Any, int], float]
"""A row's weight or cost, from the dataset and the row's index. It should not read the row."""
OUTPUTS = "outputs"
_MEAN = 1  # of torch's reductions


@dataclass(frozen=True)
class Objective:
    """The arguments of `fit` that say what is minimised, and how a global batch may be split."""

    loss: Callable[[Any, Any], Any]
    weight: RowMeasure | Mapping[str, RowMeasure] | None
    cost: RowMeasure | None
    split: Split


@dataclass
class DatasetRunner:
    """An objective on one dataset, which it trains on or evaluates through the engine.

    The engine's items are groups of rows that stay together: single rows, each rank's local batch, or the global batch.
    """

    engine: Engine
    objective: Objective
    dataset: Any
    loader: MicroBatchLoader
    _has_checked_for_mean: bool = False

    def prefetch(self, verb: Verb, batches: Iterable[tuple[int, int | None, Sequence[int]]]) -> None:
        """Tell the workers the number, the epoch and the rows of the global batches to come."""
        requests = (PrefetchRequest(at, epoch, self._own_micro_batches(verb, rows)) for at, epoch, rows in batches)
        self.loader.prefetch(requests)

    def step(self, number: int, epoch: int, rows: Sequence[int]) -> StepReport:
        weight = self._weight(lambda measure: partial(self._total, measure))
        return self._run(partial(self.engine.step, weight=weight), self._sums, number, epoch, rows)

    def evaluate(self, batch_size: int, *, with_outputs: bool) -> tuple[dict[str, float], list[Tensor]]:
        """The mean of each of the loss's sums, and its outputs in the dataset's order."""
        every_row = range(len(self.dataset))
        batches = [every_row[start : start + batch_size] for start in every_row[::batch_size]]
        self.prefetch("map", ((number, None, rows) for number, rows in enumerate(batches)))
        results = []
        for number, rows in enumerate(batches):
            by_group = self._run(self.engine.map, partial(self._measure, with_outputs), number, None, rows)
            results += [result for result in by_group if result is not None]
        row_lists, sums, output_lists = zip(*results, strict=True)
        weight = self._weight(lambda measure: partial(measure, self.dataset) if measure else None)
        means = Totals(every_row, weight).means([{name: float(each[name]) for name in each} for each in sums])
        order = torch.tensor(_joined(row_lists)).argsort()
        outputs = [_joined_outputs(parts)[order] for parts in zip(*output_lists, strict=True)]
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
                f"{len(group):,} rows don't fit in memory, and split={self.objective.split!r} keeps them in one "
                "micro-batch. Lower batch_size, or use more memory or more processes with split='ranks'."
            ) from None

    def _groups(self, rows: Sequence[int]) -> list[Rows]:
        match self.objective.split:
            case "never":
                return [tuple(rows)]
            case "ranks":
                costs = [self._cost((row,)) for row in rows]
                local_batches = partition.balance(range(len(rows)), costs, self.engine.world.size)
                return [tuple(rows[place] for place in places) for places in local_batches if places]
        return [(row,) for row in rows]

    def _own_micro_batches(self, verb: Verb, rows: Sequence[int]) -> list[Rows]:
        """This rank's micro-batches as the engine will partition them, unless memory runs out first."""
        groups, world = self._groups(rows), self.engine.world
        costs = [self._cost(group) for group in groups]
        local_batch = partition.balance(range(len(groups)), costs, world.size)[world.rank]
        micro_batches = partition.split(local_batch, costs, self.engine.memory_plan.budget(verb))
        return [_joined(groups[place] for place in places) for places in micro_batches]

    def _weight(self, bind: Callable[[RowMeasure | None], Any]) -> Any:
        """The objective's weight, or its weight for each of the loss's sums, with `bind` applied."""
        weight = self.objective.weight
        return {name: bind(each) for name, each in weight.items()} if isinstance(weight, Mapping) else bind(weight)

    def _total(self, measure: RowMeasure | None, group: Rows) -> float:
        """A group's weight or cost. Without a measure, each row counts 1."""
        return sum(float(measure(self.dataset, row)) for row in group) if measure else float(len(group))

    def _cost(self, group: Rows) -> float:
        return self._total(self.objective.cost, group)

    def _load(self, number: int, epoch: int | None, groups: list[Rows]) -> tuple[list[Rows], Any]:
        world = self.engine.world
        batch = self.loader.read(number, epoch, _joined(groups))
        return groups, with_tensors(batch, partial(world.accelerator.send, device=world.device))

    def _named(self, model: Any, batch: Any) -> tuple[dict[str, Any], Any]:
        """Call the user's loss. Returns its values by name, and its outputs."""
        result = self.objective.loss(model, batch)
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
        """A micro-batch's rows, sums and outputs. `Engine.map` wants a result for each group, so the rest get None."""
        groups, batch = micro
        rows = _joined(groups)
        named, outputs = self._named(model, batch)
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

"""The tasks of `step` and `map`: what each does with a micro-batch.

An attempt at a local batch calls `begin`, which undoes any earlier attempt, then `run` for each micro-batch, then
`result` for what the other ranks need. A dummy micro-batch only keeps its rank in lockstep, and leaves no trace.

Under context parallelism the ranks of a task's `group` run the same micro-batches and get the same results, which the
first of them reports. Each trains an equal fraction of the loss, so that their gradients add up to its gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from instep.distributed.world import World
from instep.engine.events import EnginePhase
from instep.engine.microbatch.budget import Verb
from instep.engine.microbatch.loss_sums import Tally, Totals, named_sums, trained_names
from instep.engine.parallel.weights import Weights
from instep.errors import InputError

Function = Callable[[Any, Any], Any]
Load = Callable[[list[Any]], Any]


@dataclass
class Accumulation:
    """The task of `step`: forward and backward, adding to the gradients and to the loss function's sums."""

    forward: Callable[[Sequence[int]], Any]
    announce: Callable[[EnginePhase], None]
    weights: Weights
    group: World
    buffers_before: dict[str, Tensor]
    totals: Totals
    loss_scale: float
    verb: Verb = "step"
    tally: Tally = field(default_factory=Tally)

    def begin(self) -> None:
        self.weights.zero_gradients()
        self.weights.restore_buffers(self.buffers_before)
        self.tally = Tally()

    def run(self, indices: Sequence[int], *, dummy: bool) -> None:
        used_before = set(self.weights.used)
        self.announce("forward")
        with self.weights.micro_batch():
            sums = named_sums(self.forward(indices))
            scale = 0.0 if dummy else self.loss_scale / self.group.size
            objective = sum(sums[name] * (scale * self.totals.factor(name)) for name in trained_names(sums))
            self.announce("backward")
            try:
                self.weights.backward(objective)
            except Exception:
                # On the CPU, a failed backward's queue keeps the activations until another backward begins.
                torch.zeros((), requires_grad=True).clone().backward()
                raise
        self.announce("accumulate")
        if dummy:
            self.weights.used &= used_before
        elif self.group.rank == 0:
            self.tally.add(sums)

    def result(self) -> list[str]:
        """The parameters that got no gradient, of which there are usually none. The sums stay on the device."""
        return [name for name in self.weights.masters if name not in self.weights.used]


@dataclass
class Inference:
    """The task of `map`: forward alone, keeping each item's result."""

    forward: Callable[[Sequence[int]], Any]
    announce: Callable[[EnginePhase], None]
    weights: Weights
    group: World
    verb: Verb = "map"
    finished: list[tuple[Sequence[int], Any]] = field(default_factory=list)

    def begin(self) -> None:
        self.finished = []

    def run(self, indices: Sequence[int], *, dummy: bool) -> None:
        self.announce("map")
        with self.weights.micro_batch():
            # A copy, because a view would keep all of the activations that it was cut from.
            results = _copied(self.forward(indices), None)
        is_sized = results.dim() > 0 if isinstance(results, Tensor) else hasattr(results, "__len__")
        if not is_sized or len(results) != len(indices):
            found = len(results) if is_sized else "a single value"
            raise InputError(f"`map` needs a result for each item, but its function gave {found} for {len(indices)}.")
        if not dummy and self.group.rank == 0:
            self.finished.append((indices, results))

    def result(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for indices, results in self.finished:
            values = results.cpu() if isinstance(results, Tensor) else results
            found |= {index: _copied(value, "cpu") for index, value in zip(indices, values, strict=True)}
        return found


Task = Accumulation | Inference


def _copied(value: Any, device: str | None) -> Any:
    """The value with each tensor in it copied, to the device or where it is."""
    if isinstance(value, Tensor):
        return value.to(device or value.device, copy=True)
    if isinstance(value, dict):
        return {key: _copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_copied(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without gradients. Each module gets its own mode back, so one that was held in it stays so."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training

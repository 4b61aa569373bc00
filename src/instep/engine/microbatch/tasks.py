"""What the engine's two verbs do in one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from instep.engine.events import EnginePhase
from instep.engine.microbatch.budget import Verb
from instep.engine.microbatch.loss_sums import Tally, Totals, named_sums, trained_names
from instep.engine.parallel.weights import Weights
from instep.errors import InputError

Function = Callable[[Any, Any], Any]
Load = Callable[[list[Any]], Any]


@dataclass
class Accumulation:
    """Forward and backward, adding to the gradients and to the sums."""

    forward: Callable[[Sequence[int]], Any]
    announce: Callable[[EnginePhase], None]
    weights: Weights
    buffers_before: dict[str, Tensor]
    totals: Totals
    loss_scale: float
    verb: Verb = "step"
    tally: Tally = field(default_factory=Tally)

    def begin(self) -> None:
        self.weights.clear()
        self.weights.restore_buffers(self.buffers_before)
        self.tally = Tally()

    def run(self, indices: Sequence[int], *, filler: bool) -> None:
        used_before = set(self.weights.used) if filler else None
        self.announce("forward")
        with self.weights.one_pass():
            sums = named_sums(self.forward(indices))
            scale = 0.0 if filler else self.loss_scale
            objective = sum(sums[name] * (scale * self.totals.factor(name)) for name in trained_names(sums))
            self.announce("backward")
            with _leaving_no_graph():
                self.weights.backward(objective)
        self.announce("accumulate")
        if used_before is None:
            self.tally.add(sums)
        else:
            self.weights.used &= used_before

    def result(self) -> tuple[dict[str, float], list[str]]:
        """The sums, and the parameters that got no gradient, of which there are usually none."""
        return self.tally.read(), [name for name in self.weights.masters if name not in self.weights.used]


@dataclass
class Mapping:
    """Forward alone, keeping each item's result."""

    forward: Callable[[Sequence[int]], Any]
    announce: Callable[[EnginePhase], None]
    weights: Weights
    verb: Verb = "map"
    passes: list[tuple[Sequence[int], Any]] = field(default_factory=list)

    def begin(self) -> None:
        self.passes = []

    def run(self, indices: Sequence[int], *, filler: bool) -> None:
        self.announce("map")
        with self.weights.one_pass():
            # A copy, because a view would keep all of the activations that it was cut from.
            results = _copied(self.forward(indices), None)
        is_sized = results.dim() > 0 if isinstance(results, Tensor) else hasattr(results, "__len__")
        if not is_sized or len(results) != len(indices):
            found = len(results) if is_sized else "a single value"
            raise InputError(f"`map` needs a result for each item, but its function gave {found} for {len(indices)}.")
        if not filler:
            self.passes.append((indices, results))

    def result(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for indices, results in self.passes:
            rows = results.cpu() if isinstance(results, Tensor) else results
            found |= {index: _copied(row, "cpu") for index, row in zip(indices, rows, strict=True)}
        return found


@contextmanager
def _leaving_no_graph() -> Iterator[None]:
    """A backward that fails on the CPU leaves its queue, and with it the pass's activations, until the next begins."""
    try:
        yield
    except Exception:
        torch.zeros((), requires_grad=True).clone().backward()
        raise


def _copied(value: Any, device: str | None) -> Any:
    """With each tensor in it copied, to the device or where it is."""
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
    """Each module gets its own mode back, so one that was held in evaluation mode stays so."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training

"""This rank's limits on a micro-batch: how they tighten when memory runs out, and relax once that has passed."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Verb = Literal["step", "map"]
"""The engine's method that runs a micro-batch: `step` with gradients, or `map` without."""

_FIRST_PATIENCE, _LONGEST_PATIENCE, _BACKOFF = 8, 512, 4
_NEARLY_AS_COSTLY = 0.8
"""Items down to this fraction of one that did not fit are treated like it, so that they need not each fail first."""


class Savings(NamedTuple):
    """The ways in which a micro-batch trades time for memory, the cheapest first."""

    checkpointed: int = 0
    """How many blocks, from the first on, keep only their inputs and run again in backward."""
    offloaded: bool = False
    """Whether those inputs wait on the host."""
    tiled: bool = False
    """Whether the modules that treat each position alone run on a part of the row at a time."""

    def combined(self, other: "Savings") -> "Savings":
        return Savings(
            max(self.checkpointed, other.checkpointed), self.offloaded or other.offloaded, self.tiled or other.tiled
        )

    def names(self, blocks: int) -> list[str]:
        """The savings in words, for a model of so many blocks."""
        extent = "" if self.checkpointed >= blocks else f" in {self.checkpointed} of {blocks} layers"
        names = (f"activation checkpointing{extent}", "offloaded activations", "tiles")
        return [name for name, is_on in zip(names, self, strict=True) if is_on]


@dataclass(frozen=True)
class MemoryPlan:
    """One rank's limits on a micro-batch. It is all JSON values, since a run records it for its resume.

    What running out of memory changes is undone after `patience` steps, since the cause may have been another process
    or one odd batch. If memory then runs out again, the next wait is longer.
    """

    step_cost: float | None = None
    """The highest cost of a training micro-batch. None puts the whole local batch in one."""
    map_cost: float | None = None
    """The highest cost of a micro-batch without gradients."""
    recompute: bool = False
    """Activation checkpointing of every block in every micro-batch."""
    may_recompute: bool = True
    """Whether a micro-batch that does not fit otherwise may compute anything twice."""
    offload: bool | None = None
    """Whether checkpointed blocks' inputs wait on the host: always, never, or if a micro-batch needs that."""
    shortfalls: tuple[tuple[float, Savings], ...] = ()
    """What items that did not fit have shown: from which cost on a micro-batch needs which savings."""
    full_costs: tuple[float | None, float | None] | None = None
    """While the plan is tightened, the `step_cost` and `map_cost` that it returns to."""
    tightened_at: int = 0
    """The step in which memory last ran out."""
    patience: int = 0

    def __post_init__(self) -> None:  # JSON has only lists
        object.__setattr__(self, "shortfalls", tuple((cost, Savings(*needed)) for cost, needed in self.shortfalls))
        object.__setattr__(self, "full_costs", self.full_costs and tuple(self.full_costs))

    def budget(self, verb: Verb) -> float | None:
        return self.step_cost if verb == "step" else self.map_cost

    def resized(self, step_cost: float | None, map_cost: float | None) -> "MemoryPlan":
        """The plan with these limits for good."""
        return replace(self, step_cost=step_cost, map_cost=map_cost, shortfalls=(), full_costs=None)

    def halved(self, verb: Verb, failed_cost: float) -> "MemoryPlan":
        cost = min(failed_cost / 2, self.budget(verb) or failed_cost)
        return replace(self, step_cost=cost) if verb == "step" else replace(self, map_cost=cost)

    def saving(self, savings: Savings, failed_cost: float) -> "MemoryPlan":
        """The plan in which micro-batches about as costly as the failed one make these savings."""
        lowest = _NEARLY_AS_COSTLY * failed_cost
        kept = [(cost, old) for cost, old in self.shortfalls if cost < lowest or savings.combined(old) != savings]
        return replace(self, shortfalls=(*kept, (lowest, savings)))

    def set_back(self, step: int) -> "MemoryPlan":
        """The plan that is about to be tightened in this step, with a note of what to return to, and when."""
        if self.full_costs is not None:
            return replace(self, tightened_at=step)
        is_relapse = step < self.tightened_at + _BACKOFF * self.patience
        patience = min(_BACKOFF * self.patience, _LONGEST_PATIENCE) if is_relapse else _FIRST_PATIENCE
        return replace(self, full_costs=(self.step_cost, self.map_cost), tightened_at=step, patience=patience)

    def after(self, step: int) -> "MemoryPlan":
        """The plan once this step has succeeded."""
        if self.full_costs is None or step < self.tightened_at + self.patience:
            return self
        return self.resized(*self.full_costs)

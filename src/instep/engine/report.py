"""What the engine tells its caller: a step's report, and its errors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from instep.errors import InstepError


@dataclass(frozen=True)
class StepReport:
    """The outcome of one step, as every rank sees it."""

    loss: float
    grad_norm: float
    """The global gradient norm, before clipping."""
    retries: int = 0
    """How often work was redone, after running out of memory or an overflow in fp16."""
    skipped: bool = False
    """Whether the update was skipped on every rank, because the loss or the gradient was not finite."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The loss function's other named sums, each divided by the global total of its weight."""


class RankFailedError(InstepError):
    """The work raised on another rank. Nothing was updated, and the engine is still usable."""


class ItemTooLargeError(InstepError):
    """One item does not fit in memory on its own."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index
        """Its place in the batch."""

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.index)


class NonFiniteError(InstepError):
    """Too many updates in a row were skipped."""


class UpdateFailedError(InstepError):
    """A rank ran out of memory inside the update, so the weights must be loaded again from a checkpoint."""


class WorkDroppedError(InstepError):
    """A listener abandoned the current `step` or `map` by raising this. Every rank raises it; nothing was updated."""

"""A group's membership: who is in it, how long they wait for each other, and whether it can still be used."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from instep.distributed.errors import LostRankError, MissingRankError, PeerDiedError, name_ranks

POLL_SECONDS = 0.1
"""How often a waiting rank handles signals and looks for dead peers."""


def polls(seconds: float) -> range:
    """The polls that make up `seconds`. Waits count these, not the clock, so a suspended job does not time out."""
    return range(int(seconds / POLL_SECONDS) + 1)


@dataclass
class Members:
    """The ranks of a group, numbered from 0, and the errors that name them."""

    rank: int
    job_ranks: tuple[int, ...]
    """Each member's rank in the whole job, which is what errors name."""
    timeout: float
    error: LostRankError | None = None
    """Why the group can no longer be used."""
    on_leaving: list[Callable[[], None]] = field(default_factory=list)
    first_lost: list[int] = field(default_factory=list)
    """The job's rank that went first, where a watchdog knows it. It need not be a member."""

    def __post_init__(self) -> None:
        self.size = len(self.job_ranks)
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    def missing(self, operation: str, ranks: Iterable[int]) -> MissingRankError:
        named = [self.job_ranks[rank] for rank in ranks]
        who = name_ranks(named) if named else "a rank that could not be identified"
        return MissingRankError(
            f"{operation}: rank {self.job_ranks[self.rank]} waited {self.timeout:g} s for {who}, in vain. "
            "Look there for a process that is stuck, or for a call that it skipped.",
            named,
        )

    def dead(self, operation: str, ranks: Iterable[int]) -> PeerDiedError:
        named = self.first_lost or [self.job_ranks[rank] for rank in ranks]
        return PeerDiedError(f"{operation} can't finish: {name_ranks(named)} died or left the group.", named)

    def require_usable(self) -> None:
        if self.error is not None:
            raise type(self.error)(str(self.error), self.error.ranks)

    def leave(self, cause: BaseException | None = None) -> None:
        """End this rank's membership, so that peers which wait for it raise. Later calls raise too."""
        self.error = self.error or _error_after(cause)
        while self.on_leaving:
            self.on_leaving.pop()()


def _error_after(cause: BaseException | None) -> LostRankError:
    if isinstance(cause, LostRankError):
        return type(cause)(str(cause), cause.ranks)  # a copy: the original's traceback holds tensors
    if cause is not None:
        return LostRankError(f"The group is unusable: {type(cause).__name__} cut one of its collectives short.")
    return LostRankError("The group has been closed, so it runs no more collectives.")

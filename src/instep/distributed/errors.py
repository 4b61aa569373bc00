"""The errors that a collective raises. Importable without torch."""

from collections.abc import Iterable, Mapping

from instep.errors import InstepError


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, as "rank 1" or "ranks 0, 2, 3", with a long list cut short."""
    numbers = [str(rank) for rank in ranks]
    if len(numbers) > 12:
        return f"ranks {', '.join(numbers[:8])} and {len(numbers) - 8} more"
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


class MismatchError(InstepError):
    """Ranks made calls that don't fit together. All of them raise it, nothing was moved, and the group stays usable."""


class WorkFailedError(InstepError):
    """Some ranks called `mark_failed` instead of joining this collective. The group stays usable."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        self.reasons = dict(reasons)
        self.passed_on = False
        """Whether this rank has released the ranks that wait in the world's partitions."""
        super().__init__(self.reasons)

    def __str__(self) -> str:
        return " ".join(f"Rank {rank} marked its work as failed: {why}" for rank, why in self.reasons.items())


class LostRankError(InstepError):
    """A collective can't finish because of the ranks in `ranks`. The group is of no further use."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class MissingRankError(LostRankError):
    """The time-out passed before these ranks arrived."""


class PeerDiedError(LostRankError):
    """These ranks' processes have ended, or have left the group."""

"""Groups that fail together: a world and its partitions.

A failing rank can't know in which of its groups the others wait. So it takes a round of failure in each of them at
once, and so does every rank that learns of the failure in any. The earliest collective that still waits then always has
all its members, so the failure reaches every rank, and each group has had exactly one such round.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from instep.distributed.errors import LostRankError, WorkFailedError

if TYPE_CHECKING:
    from instep.distributed.collectives.group import Group

T = TypeVar("T")

_PASSING_ON = "it heard of a failure in another group"


def link(group: "Group", to: "Group") -> None:
    """From now on, a failure in `group` or in any group that is linked with `to` reaches all of them."""
    to.linked = to.linked or [to]
    to.linked.append(group)
    group.linked = to.linked
    for each in (group, to):  # Their threads start now: when one is needed, there may be no memory for its stack.
        each.queue.in_background(lambda: None).wait()
        each.queue.flush()


def fail_all(groups: list["Group"], reason: str) -> dict[int, str]:
    """Take a round of failure in each group. Returns the reasons of the ranks that failed by themselves."""
    rounds = [group.queue.in_background(partial(group.failure_round, reason)) for group in groups]
    reasons: dict[int, str] = {}
    for group, pending in zip(groups, rounds, strict=True):
        try:
            error = pending.wait()
        except WorkFailedError as earlier:  # An asynchronous call has already taken this rank's place in that round.
            error = earlier
        except LostRankError:
            raise
        except Exception:  # An asynchronous call failed on this rank, so the others are waiting in it.
            error = group.failure_round(reason)
        error.passed_on = True
        reasons |= error.reasons
    return _own_failures(reasons)


def pass_on(error: Exception, origin: "Group") -> Exception:
    """Release the ranks in the other groups, if this is the first that the caller hears of a failure in `origin`."""
    if origin.linked and isinstance(error, WorkFailedError) and not error.passed_on:
        error.passed_on = True
        others = [group for group in origin.linked if group is not origin]
        error.reasons = _own_failures(error.reasons | fail_all(others, _PASSING_ON))
    return error


def passing_on(origin: "Group", call: Callable[[], T]) -> T:
    try:
        return call()
    except WorkFailedError as error:
        pass_on(error, origin)
        raise


def _own_failures(reasons: dict[int, str]) -> dict[int, str]:
    return {rank: reasons[rank] for rank in sorted(reasons) if reasons[rank] != _PASSING_ON}

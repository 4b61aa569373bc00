"""A set of ranks with their routes. It runs operations in order, and finds out why a round went wrong."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from instep.distributed.collectives.async_ops import Lane, Pending
from instep.distributed.collectives.operations import Steps
from instep.distributed.collectives.send_recv import Pairs
from instep.distributed.errors import MismatchError, WorkFailedError
from instep.distributed.transport.base import Alone, Route, exchange
from instep.distributed.transport.connect import Transport, choose_transport, meet
from instep.distributed.transport.gloo import Gloo
from instep.distributed.transport.members import Members
from instep.distributed.transport.signature import Account, Disagreement, Refusal, call_site, describe, verdict

T = TypeVar("T")


class Group:
    def __init__(self, members: Members, store: dist.Store | None, *, serves_torch: bool = False) -> None:
        """Every member makes it at the same point. A group of one needs no store."""
        self.members, self.rank, self.size = members, members.rank, members.size
        self._serves_torch = serves_torch
        self.host: Route = Alone()
        self.transport = Transport("none", "there is one process")
        self.gloo: Gloo | None = None
        if store is not None and self.size > 1:
            self.gloo = meet(members, store)
            try:
                self.host, self.transport = choose_transport(members, self.gloo)
            except BaseException as error:
                members.leave(error)
                self.gloo.close()
                raise
        self.device_routes: dict[str, Route] = {}
        """By device type. Tensors of other types are staged through the host."""
        self.lane = Lane()
        self._pairs = Pairs(members, self.gloo) if self.gloo else None
        atexit.register(self.close)

    def close(self) -> None:
        """Leave without waiting for anyone."""
        atexit.unregister(self.close)
        self.members.leave()
        self.lane.close()
        if self._pairs is not None:
            self._pairs.close()
        if self.gloo is not None:
            self.gloo.close()

    @property
    def pairs(self) -> Pairs:
        if self._pairs is None:
            raise MismatchError(f"send and recv need a second rank, and this group has one ({call_site()}).")
        return self._pairs

    def release(self) -> None:
        """Close, unless this is the inside of a torch process group, which ends with that."""
        if not self._serves_torch:
            self.close()

    def run(self, operation: Callable[..., Steps[T]], *args: Any) -> T:
        if self.lane.in_use:
            self.lane.settle()
        return _conclude(self._launch(operation, args, None))

    def run_async(self, operation: Callable[..., Steps[T]], *args: Any) -> Pending[T]:
        site = call_site()
        if _all_on_host(args):
            return self.lane.submit(
                lambda: _conclude(self._launch(operation, args, site)), here=False, then=lambda result: result
            )
        # A device's work is queued by the caller's thread, on its stream and in its order among other backend calls.
        return self.lane.submit(lambda: self._launch(operation, args, site), here=True, then=_conclude)

    def mark_failed(self, reason: str) -> dict[int, str]:
        try:
            self.lane.settle()
        except WorkFailedError as earlier:
            return earlier.reasons  # An asynchronous call has already stood for this rank in that round.
        except Exception:
            pass  # An asynchronous call failed on this rank, so the others are waiting in it. Its handle raises that.
        error = self._stand_in(Account(describe("mark_failed"), call_site(), failure=str(reason)))
        assert isinstance(error, WorkFailedError)
        return error.reasons

    def explain(self, account: Account) -> WorkFailedError | MismatchError:
        """Follows a disagreement, on every rank."""
        accounts = exchange(self.host, self.size, describe("explaining a mismatch"), account)
        return verdict(dict(zip(self.members.job_ranks, accounts, strict=True)))

    def _stand_in(self, account: Account) -> WorkFailedError | MismatchError:
        """Take the place of a round, with a call that fits no collective."""
        with suppress(Disagreement):
            self.host.agree(describe("reporting a failure"))
        return self.explain(account)

    def _launch(
        self, operation: Callable[..., Steps[T]], args: tuple[Any, ...], site: str | None
    ) -> tuple[Steps[T], dist.Work | None]:
        steps = operation(self, *args)
        try:
            return steps, next(steps)
        except Disagreement as disagreement:
            raise self.explain(Account(disagreement.call, site or call_site())) from None
        except Refusal as refusal:
            raise self._stand_in(Account(describe(operation.__name__), site or call_site(), str(refusal))) from None


def _conclude(launched: tuple[Steps[T], dist.Work | None]) -> T:
    steps, work = launched
    if work is not None:
        work.wait()
    try:
        next(steps)
    except StopIteration as end:
        return end.value
    raise AssertionError("an operation yields once")


def _all_on_host(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(map(_all_on_host, values))
    return getattr(values, "is_cpu", True)

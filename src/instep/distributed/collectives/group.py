"""The group behind a world: its transports, the order of its operations, and the errors when ranks disagree."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from instep.distributed.collectives import linked
from instep.distributed.collectives.async_ops import AsyncQueue, Pending
from instep.distributed.collectives.operations import Steps
from instep.distributed.collectives.send_recv import SendRecv
from instep.distributed.errors import MismatchError, WorkFailedError
from instep.distributed.transport import signature
from instep.distributed.transport.base import SingleRankTransport, Transport, exchange
from instep.distributed.transport.connect import TransportInfo, choose_transport, fresh_store
from instep.distributed.transport.gloo import GlooTransport
from instep.distributed.transport.members import Members
from instep.distributed.transport.signature import BadCall, CallReport, SignatureMismatch, call_site, signature_of

T = TypeVar("T")


class Group:
    """A set of ranks with their transports. It runs operations in order, and finds out why a round went wrong.

    A round is one comparison of signatures, with the data that moves if they agree.
    """

    def __init__(self, members: Members, store: dist.Store | None, *, serves_torch: bool = False) -> None:
        """Every member makes it at the same point. A group of one needs no store."""
        self.members, self.rank, self.size = members, members.rank, members.size
        self._serves_torch = serves_torch
        self.host: Transport = SingleRankTransport()
        self.transport_info = TransportInfo("none", "there is one process")
        self.gloo: GlooTransport | None = None
        if store is not None and self.size > 1:
            self.gloo = GlooTransport(members, fresh_store(members, store, "group"))
            try:
                self.host, self.transport_info = choose_transport(members, self.gloo)
            except BaseException as error:
                members.leave(error)
                self.gloo.close()
                raise
        self.device_transports: dict[str, Transport] = {}
        """By device type. Tensors of other types are staged through the host."""
        self.queue = AsyncQueue()
        self.linked: list[Group] = []
        """The groups that fail together, with this one among them. Empty if it fails alone."""
        self._send_recv = SendRecv(members, self.gloo) if self.gloo else None
        atexit.register(self.close)

    def close(self) -> None:
        """Leave without waiting for anyone."""
        atexit.unregister(self.close)
        self.members.leave()
        self.queue.close()
        if self._send_recv is not None:
            self._send_recv.close()
        if self.gloo is not None:
            self.gloo.close()

    @property
    def send_recv(self) -> SendRecv:
        if self._send_recv is None:
            raise MismatchError(f"send and recv need a second rank, and this group has one ({call_site()}).")
        return self._send_recv

    def release(self) -> None:
        """Close, unless this group serves a torch process group, whose shutdown closes it."""
        if not self._serves_torch:
            self.close()

    def run(self, operation: Callable[..., Steps[T]], *args: Any) -> T:
        try:
            if self.queue.in_use:
                self.queue.flush()
            return _finish(self._launch(operation, args, None))
        except WorkFailedError as error:
            if not self.queue.on_own_thread():  # The caller's thread does that, or both might.
                linked.pass_on(error, self)
            raise

    def run_async(self, operation: Callable[..., Steps[T]], *args: Any) -> Pending[T]:
        pending = self._submit(operation, args)
        return Pending(pending.future, partial(linked.passing_on, self, pending.wait)) if self.linked else pending

    def _submit(self, operation: Callable[..., Steps[T]], args: tuple[Any, ...]) -> Pending[T]:
        launch = partial(self._launch, operation, args, call_site())
        if _all_on_host(args):
            return self.queue.in_background(lambda: _finish(launch()))
        # A device's work is queued by the caller's thread, on its stream and in its order among other backend calls.
        return self.queue.submit(launch, inline=True, then=_finish)

    def mark_failed(self, reason: str) -> dict[int, str]:
        if self.linked:
            return linked.fail_all(self.linked, reason)
        try:
            self.queue.flush()
        except WorkFailedError as earlier:
            return earlier.reasons  # An asynchronous call has already taken this rank's place in that round.
        except Exception:
            pass  # An asynchronous call failed on this rank, so the others are waiting in it. Its handle raises that.
        return self.failure_round(reason).reasons

    def failure_round(self, reason: str) -> WorkFailedError:
        """Take the place of this rank's next collective, in this group alone."""
        error = self._report_instead(CallReport(signature_of("mark_failed"), call_site(), failure=str(reason)))
        assert isinstance(error, WorkFailedError)
        return error

    def explain(self, report: CallReport) -> WorkFailedError | MismatchError:
        """Exchange every rank's report after a signature mismatch, and give the error. All ranks call it."""
        reports = exchange(self.host, self.size, signature_of("explaining a mismatch"), report)
        return signature.error_from(dict(zip(self.members.job_ranks, reports, strict=True)))

    def _report_instead(self, report: CallReport) -> WorkFailedError | MismatchError:
        """Take this rank's place in a round, with a signature that fits no collective, and then `explain`."""
        with suppress(SignatureMismatch):
            self.host.agree(signature_of("reporting a failure"))
        return self.explain(report)

    def _launch(
        self, operation: Callable[..., Steps[T]], args: tuple[Any, ...], site: str | None
    ) -> tuple[Steps[T], dist.Work | None]:
        steps = operation(self, *args)
        try:
            return steps, next(steps)
        except SignatureMismatch as mismatch:
            raise self.explain(CallReport(mismatch.call, site or call_site())) from None
        except BadCall as invalid:
            report = CallReport(signature_of(operation.__name__), site or call_site(), invalid=str(invalid))
            raise self._report_instead(report) from None


def _finish(launched: tuple[Steps[T], dist.Work | None]) -> T:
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

"""The collective calls that users make, under torch's names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep.distributed.collectives import linked, operations
from instep.distributed.collectives.buffers import Parts, is_plain_on_host
from instep.distributed.collectives.group import Group
from instep.distributed.transport.base import NATIVE_REDUCTIONS
from instep.distributed.transport.signature import CallReport, SignatureMismatch, call_site, signature_of


class Collectives:
    """A group's checked collectives, which `World` inherits.

    Each call returns its result. With `async_op=True` it returns a handle whose `wait()` does, and raises there.

    Ranks compare signatures before anything moves. If they differ, all raise MismatchError and the group stays usable.
    Buffers need the right number of elements and may have any shape and layout. A buffer with a part for each rank may
    be a list of tensors or one tensor.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank, self.size = group.rank, group.size
        self.transport = group.transport_info
        # Small messages in shared memory take less time than preparing their buffers would, so plain ones skip that.
        self._direct = group.host.reducible if self.transport.name == "shared memory" else frozenset()

    def all_reduce(self, tensor: Tensor, op: str = "sum", async_op: bool = False, check: bool = True) -> Any:
        """Reduce in place, by sum, avg, product, min, max, band, bor or bxor.

        `check=False`, on all ranks, saves the comparison where it costs a message: for calls already known to agree.
        """
        group = self._group
        if async_op:
            return group.run_async(operations.all_reduce, tensor, op, check)
        is_native = type(op) is str and op in NATIVE_REDUCTIONS
        if group.queue.in_use or not (is_native and is_plain_on_host(tensor) and tensor.dtype in self._direct):
            return group.run(operations.all_reduce, tensor, op, check)
        try:
            group.host.all_reduce(signature_of("all_reduce", tensor.dtype, tensor.numel(), op), tensor, op)
        except SignatureMismatch as mismatch:
            raise linked.pass_on(group.explain(CallReport(mismatch.call, call_site())), group) from None
        return tensor

    def all_gather(self, tensor: Tensor, out: Parts | None = None, async_op: bool = False) -> Any:
        """Every rank's tensor, in `out` or stacked in a new tensor of shape (size, *tensor.shape)."""
        group = self._group
        if async_op:
            return group.run_async(operations.all_gather, tensor, out)
        if group.queue.in_use or not (is_plain_on_host(tensor) and tensor.dtype in self._direct):
            return group.run(operations.all_gather, tensor, out)
        dtype, count = tensor.dtype, tensor.numel()
        if out is None:
            out = tensor.new_empty((self.size, *tensor.shape))
        elif not (is_plain_on_host(out) and out.dtype is dtype and out.numel() == self.size * count):
            return group.run(operations.all_gather, tensor, out)
        try:
            group.host.all_gather(signature_of("all_gather", dtype, count), tensor, out)
        except SignatureMismatch as mismatch:
            raise linked.pass_on(group.explain(CallReport(mismatch.call, call_site())), group) from None
        return out

    def all_gather_uneven(self, tensor: Tensor, out: Sequence[Tensor] | None = None, async_op: bool = False) -> Any:
        """A list of every rank's tensor, each in its own shape. They may differ in length, and be empty."""
        return self._run(async_op, operations.all_gather_uneven, tensor, out)

    def reduce(self, tensor: Tensor, dst: int = 0, op: str = "sum", async_op: bool = False) -> Any:
        """Reduce in place on `dst`. The other ranks keep their tensors as they are, and get None."""
        return self._run(async_op, operations.reduce, tensor, dst, op)

    def reduce_scatter(self, source: Parts, op: str = "sum", out: Tensor | None = None, async_op: bool = False) -> Any:
        """This rank's shard of the reduction. A tensor is split along its first dimension."""
        return self._run(async_op, operations.reduce_scatter, source, op, out)

    def broadcast(self, tensor: Tensor, src: int = 0, async_op: bool = False, check: bool = True) -> Any:
        """Overwrite `tensor` with that of `src`."""
        return self._run(async_op, operations.broadcast, tensor, src, check)

    def gather(self, tensor: Tensor, dst: int = 0, out: Parts | None = None, async_op: bool = False) -> Any:
        """As `all_gather` on `dst`. The other ranks get None."""
        return self._run(async_op, operations.gather, tensor, dst, out)

    def scatter(self, out: Tensor, source: Parts | None = None, src: int = 0, async_op: bool = False) -> Any:
        """Fill `out` with this rank's part of the `source` of `src`."""
        return self._run(async_op, operations.scatter, out, source, src)

    def all_to_all(self, source: Parts, out: Parts | None = None, async_op: bool = False) -> Any:
        """Send part r of `source` to rank r. A list may have parts of any length, and gives a list."""
        return self._run(async_op, operations.all_to_all, source, out)

    def barrier(self, async_op: bool = False) -> Any:
        """Wait until every rank's program has got here. Work queued on a device is not waited for."""
        return self._run(async_op, operations.barrier)

    def send(self, tensor: Tensor, dst: int, tag: int = 0, async_op: bool = False) -> Any:
        """Send `tensor` to `dst`, whose `recv` must name the same tag."""
        pending = self._group.send_recv.send(tensor, dst, tag)
        return pending if async_op else pending.wait()

    def recv(self, tensor: Tensor, src: int | None, tag: int = 0, async_op: bool = False) -> Any:
        """Fill `tensor` from `src`, or from any rank if that is None."""
        pending = self._group.send_recv.recv(tensor, src, tag)
        return pending if async_op else pending.wait()

    def all_gather_object(self, value: Any) -> list[Any]:
        """A copy of every rank's value. Objects are pickled, and travel on the host."""
        return self._group.run(operations.all_gather_object, value)

    def broadcast_object(self, value: Any, src: int = 0) -> Any:
        """The value of `src`, pickled to the other ranks."""
        return self._group.run(operations.broadcast_object, value, src)

    def mark_failed(self, reason: str) -> dict[int, str]:
        """Take the place of this rank's next collective, which then raises WorkFailedError on the other ranks.

        Returns the reasons of all ranks that marked in that round. Afterwards the ranks are in step again.
        """
        return self._group.mark_failed(reason)

    def has_backend_for(self, device: torch.device) -> bool:
        """Whether this device's tensors travel by its own backend, rather than through the host."""
        return device.type in self._group.device_transports

    def in_background(self, job: Callable[[], Any]) -> Any:
        """The handle of a function that makes blocking calls on another thread, in order with this world's others."""
        return self._group.queue.in_background(job)

    def _run(self, async_op: bool, operation: Any, *args: Any) -> Any:
        return (self._group.run_async if async_op else self._group.run)(operation, *args)

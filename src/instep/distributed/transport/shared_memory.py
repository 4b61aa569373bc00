"""The shared-memory transport, between the ranks of one host.

The segment is an anonymous file that peers open through its maker's descriptor. It has no name in any directory, so
only that user can reach it, nothing outlives the last rank, and the size of /dev/shm does not matter. Each rank holds a
lock on one byte of it, which the kernel drops when the process ends: that is how the others know.
"""

import fcntl
import mmap
import os
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from instep.distributed.transport import _channel
from instep.distributed.transport.base import Sizes
from instep.distributed.transport.members import Members
from instep.distributed.transport.signature import Signature, SignatureMismatch

SPIN_NS = 200_000
"""How long a rank with a core of its own polls before it sleeps. Being woken takes tens of microseconds."""

_REDUCERS = {(getattr(torch, dtype), name): index for index, (dtype, name) in enumerate(_channel.REDUCERS)}


def create_segment(size: int) -> int:
    """A file descriptor of new shared memory for `size` ranks."""
    if size > _channel.MOST_RANKS:
        raise OSError(f"a segment serves at most {_channel.MOST_RANKS} ranks")
    descriptor = os.memfd_create("instep")
    try:
        os.fchmod(descriptor, 0o600)
        # Taking the pages now turns a shortage into an error here, instead of a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size * _channel.BYTES_PER_RANK)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class SharedMemoryTransport:
    """A transport over a segment that all ranks map. `_channel.c` moves and reduces the data."""

    on_host = True
    reducible = frozenset(dtype for dtype, _ in _REDUCERS)

    def __init__(self, members: Members, descriptor: int, *, oversubscribed: bool) -> None:
        """Take over `descriptor`. `oversubscribed` says that the ranks outnumber their cores."""
        self._members, self._descriptor = members, descriptor
        self._operation = ""
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, members.rank)
            memory = mmap.mmap(descriptor, members.size * _channel.BYTES_PER_RANK)
        except OSError:
            os.close(descriptor)
            raise
        spin_ns = 0 if oversubscribed else SPIN_NS
        self._channel = _channel.Channel(memory, members.rank, members.size, spin_ns, self._on_wait)

    def close(self) -> None:
        os.close(self._descriptor)
        del self._channel  # It refers back to this object, in a way that the garbage collector can't follow.

    def agree(self, call: Signature) -> None:
        self._run(_channel.Channel.barrier, call)

    def all_reduce(self, call: Signature, data: Tensor, reduction: str) -> None:
        self._run(_channel.Channel.all_reduce, call, data.data_ptr(), data.nbytes, _REDUCERS[data.dtype, reduction])

    def reduce_scatter(self, call: Signature, source: Tensor, out: Tensor, reduction: str) -> None:
        reducer = _REDUCERS[out.dtype, reduction]
        self._run(_channel.Channel.reduce_scatter, call, source.data_ptr(), out.data_ptr(), out.nbytes, reducer)

    def all_gather(self, call: Signature, source: Tensor, out: Tensor) -> None:
        self._run(_channel.Channel.all_gather, call, source.data_ptr(), out.data_ptr(), source.nbytes)

    def broadcast(self, call: Signature, data: Tensor, root: int) -> None:
        self._run(_channel.Channel.broadcast, call, data.data_ptr(), data.nbytes, root)

    def all_to_all(self, call: Signature, source: Tensor, out: Tensor, sizes: Sizes) -> None:
        rank = self._members.rank
        own = array("Q", [*sizes[rank], *(row[rank] for row in sizes)])
        longest = max(map(max, sizes))
        self._run(_channel.Channel.all_to_all, call, source.data_ptr(), out.data_ptr(), own.buffer_info()[0], longest)

    def _run(self, collective: Callable[..., bool], call: Signature, *args: int) -> None:
        if self._members.error is not None:
            self._members.require_usable()
        self._operation = call.operation
        try:
            agreed = collective(self._channel, call.digest, *args)
        except BaseException as error:
            self._members.leave(error)
            raise
        if not agreed:
            raise SignatureMismatch(call)

    def _on_wait(self, seconds: float) -> None:
        members = self._members
        members.require_usable()
        # In this order, because a peer may take its last step and then end.
        gone = [rank for rank in members.peers if self._is_gone(rank)]
        behind = [rank for rank in members.peers if self._channel.is_behind(rank)]
        if dead := [rank for rank in gone if rank in behind]:
            raise members.dead(self._operation, dead)
        if behind and seconds >= members.timeout:
            raise members.missing(self._operation, behind)

    def _is_gone(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

"""The gloo transport, which works between hosts."""

import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from instep.distributed.errors import PeerDiedError
from instep.distributed.transport import primitives
from instep.distributed.transport.base import INLINE_BYTES, Sizes, host_bytes
from instep.distributed.transport.members import POLL_SECONDS, Members, polls
from instep.distributed.transport.signature import Signature, SignatureMismatch

FOREVER = timedelta(days=20)
"""The time-out that gloo is given. Its own error names no rank, so ours must come first."""

_PROBE_TAG = 2**31 - 1
_UNREACHABLE = "unreachable"
_HEADER_BYTES = 8 + INLINE_BYTES
_ASKING_SECONDS = 3.0
_RELEASE_SECONDS = 5.0
_PEER_CHECK_SECONDS = 5.0

_Start = Callable[[Tensor], dist.Work]
"""Starts a transfer, given its input."""


class GlooTransport:
    """A transport over gloo, with waits that can be interrupted and errors that name a rank."""

    on_host = True
    reducible = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int32, torch.int64})

    def __init__(self, members: Members, store: dist.Store) -> None:
        self._members = members
        self.backend: Any = _connect(members, store)
        self._primitives = primitives.Primitives(self.backend, FOREVER)
        self._process = os.getpid()
        self._lent: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """The inputs of transfers. An entry lasts as long as gloo holds that transfer's tensors."""
        self._failed: list[dist.Work] = []
        members.on_leaving.append(self._disconnect)

    def close(self) -> None:
        """Wait until gloo's threads have freed the tensors of finished transfers. Call it after leaving the group.

        That takes the GIL, and a thread that asks for it once the interpreter has begun to exit aborts the process.
        """
        if os.getpid() != self._process:
            return
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._lent and time.monotonic() < deadline:
            time.sleep(0.001)
        # They free them under the lock of their queue. This call takes that lock, has no tensors, and fails unseen.
        self.backend.barrier(dist.BarrierOptions())

    def all_peers_gone(self) -> bool:
        """Whether every peer has died or left."""
        return all(self._probe(rank) is None for rank in self._members.peers)

    def agree(self, call: Signature) -> None:
        if call.checked:
            self._compare(call)

    def all_reduce(self, call: Signature, data: Tensor, reduction: str) -> None:
        self._move(call, data.numel(), data, lambda lent: self._primitives.all_reduce(lent, reduction))

    def reduce_scatter(self, call: Signature, source: Tensor, out: Tensor, reduction: str) -> None:
        # gloo's own does the same, behind a wait that can't be interrupted.
        total = source.clone()
        self.all_reduce(call, total, reduction)
        out.copy_(total.view(self._members.size, out.numel())[self._members.rank])

    def all_gather(self, call: Signature, source: Tensor, out: Tensor) -> None:
        if source.numel() <= INLINE_BYTES:
            out.view(self._members.size, source.numel()).copy_(self._compare(call, source)[:, : source.numel()])
        else:
            self._move(call, source.numel(), source, lambda lent: self._primitives.all_gather(lent, out))

    def broadcast(self, call: Signature, data: Tensor, root: int) -> None:
        self._move(call, data.numel(), data, lambda lent: self._primitives.broadcast(lent, root))

    def all_to_all(self, call: Signature, source: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._move(call, max(map(max, sizes)), source, lambda lent: self._primitives.all_to_all(lent, out, sizes))

    def _compare(self, call: Signature, payload: Tensor | None = None) -> Tensor:
        """Send every peer the signature's digest, and `payload` with it. Returns the payloads, a row for each rank."""
        sent, headers = self._headers(call, payload)
        self._finish(call, sent, lambda lent: self._primitives.all_to_all(lent, headers, None), headers)
        if (_digests(headers) != call.digest).any():
            raise SignatureMismatch(call)
        return headers[:, 8:]

    def _headers(self, call: Signature, payload: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The headers to send, each a digest and a payload, and blank rows to receive the peers' in.

        Headers go straight to each peer, not round a ring, so a row that stays blank is a rank that has not arrived.
        """
        size = self._members.size
        sent, received = (host_bytes(bytearray(size * _HEADER_BYTES)).view(size, -1) for _ in range(2))
        _digests(sent).fill_(call.digest)
        if payload is not None:
            sent[:, 8 : 8 + payload.numel()] = payload
        return sent, received

    def _move(self, call: Signature, amount: int, source: Tensor, start: _Start) -> None:
        self.agree(call)
        if amount:
            self._finish(call, source, start, None)

    def _finish(self, call: Signature, source: Tensor, start: _Start, headers: Tensor | None) -> None:
        """Start a transfer and wait for it. Any failure makes this rank leave the group."""
        members = self._members
        members.require_usable()
        alias = source.detach()  # for gloo alone to hold
        key = id(alias)
        self._lent[key] = alias
        work = None
        try:
            work = start(alias)  # An interrupt just after this must leave the group too: the peers have the message.
            del alias
            left = members.timeout
            while not self._completes(work, min(_PEER_CHECK_SECONDS, left)):
                # A transfer that starts just as a connection closes may never be told.
                if self.all_peers_gone() and not self._completes(work, POLL_SECONDS):
                    raise members.dead(call.operation, members.peers)
                left -= _PEER_CHECK_SECONDS
                if left <= 0:
                    arrived = self._ask_who_waits(call) if headers is None else headers
                    raise members.missing(call.operation, _absent(arrived))
            try:
                work.wait()
            except RuntimeError as error:
                suspects = members.peers if headers is None else _absent(headers)
                if dead := self._disconnected(suspects) or self._disconnected(members.peers):
                    time.sleep(2 * POLL_SECONDS)  # Let the others see who died before this rank leaves too.
                    raise members.dead(call.operation, dead) from error
                raise
        except BaseException as error:
            # The traceback holds this work, so `close` can't wait for its end. Kept here, it is never gloo's to free.
            if work is not None:
                self._failed.append(work)
            self._lent.pop(key, None)
            members.leave(error)
            raise

    def _completes(self, work: dist.Work, seconds: float) -> bool:
        for _ in polls(seconds):
            with suppress(RuntimeError):  # Either the poll is over or the work has failed.
                work.wait(timedelta(seconds=POLL_SECONDS))
            if work.is_completed():
                return True
            self._members.require_usable()
        return False

    def _ask_who_waits(self, call: Signature) -> Tensor:
        """The headers of the ranks that are stuck in the same wait, after data has stopped flowing."""
        sent, headers = self._headers(call)
        work = self._primitives.all_to_all(sent, headers, None)
        self._failed.append(work)
        self._completes(work, _ASKING_SECONDS)
        return headers

    def _disconnected(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if self._probe(rank) is None]

    def _probe(self, rank: int) -> dist.Work | None:
        """A receive that nothing will match. gloo refuses it if the connection is closed."""
        try:
            return self.backend.recv([host_bytes(bytearray(1))], rank, _PROBE_TAG)
        except RuntimeError:
            return None

    def _disconnect(self) -> None:
        """Close every connection and fail all work. gloo has no abort, but does this when a receive times out."""
        if os.getpid() != self._process:
            return  # A forked child shares its parent's connections.
        for rank in self._members.peers:
            if probe := self._probe(rank):
                with suppress(RuntimeError):
                    probe.wait(timedelta(milliseconds=1))


def _connect(members: Members, store: dist.Store) -> Any:
    """A gloo backend that is connected to all members.

    It connects on a thread, because gloo waits many times its time-out for a peer that can't get through, and handles
    no signals meanwhile.
    """
    seconds = members.timeout + 60
    connecting: Future[Any] = Future()

    def connect() -> None:
        try:
            connecting.set_result(dist.ProcessGroupGloo(store, members.rank, members.size, timedelta(seconds=seconds)))
        except Exception as error:
            connecting.set_exception(error)

    threading.Thread(target=connect, name="instep-connect", daemon=True).start()
    who = f"Rank {members.job_ranks[members.rank]}"
    problem = f"{who} was not connected to the other ranks after {seconds:g} s"
    for _ in polls(seconds):
        if wait([connecting], POLL_SECONDS).done:
            if (error := connecting.exception()) is None:
                return connecting.result()
            reason = re.sub(r"\[[^]]*\.cc:\d+\] ", "", str(error).partition("\n")[0])
            problem = f"{who} could not connect to the other ranks ({reason})"
            with suppress(RuntimeError):
                store.set(_UNREACHABLE, problem)
                time.sleep(5 * POLL_SECONDS)  # this rank may hold the store
            break
        if store.check([_UNREACHABLE]):
            problem = store.get(_UNREACHABLE).decode()
            break
    raise PeerDiedError(
        f"{problem}. Unless one has died, check that the hosts can reach each other on any TCP port, and name the "
        "network interface for that in GLOO_SOCKET_IFNAME."
    )


def _digests(headers: Tensor) -> Tensor:
    return headers.view(torch.int64)[:, 0]


def _absent(headers: Tensor) -> list[int]:
    return [rank for rank, digest in enumerate(_digests(headers).tolist()) if not digest]

"""The route between hosts: gloo, with waits that can be interrupted and errors that name a rank."""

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
from instep.distributed.transport.base import NOTE_BYTES, Sizes, host_bytes
from instep.distributed.transport.members import SLICE, Members, slices
from instep.distributed.transport.signature import Call, Disagreement

FOREVER = timedelta(days=20)
"""gloo's own time-out names nobody, so ours comes first."""

_PROBE_TAG = 2**31 - 1
_UNREACHABLE = "unreachable"
_CARD_BYTES = 8 + NOTE_BYTES
_ROLL_CALL_SECONDS = 3.0
_RELEASE_SECONDS = 5.0
_LOOK_AROUND_SECONDS = 5.0

_Start = Callable[[Tensor], dist.Work]
"""Starts a transfer, given its input."""


class Gloo:
    on_host = True
    reducible = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int32, torch.int64})

    def __init__(self, members: Members, store: dist.Store) -> None:
        self._members = members
        self.backend: Any = _connect(members, store)
        self._primitives = primitives.Primitives(self.backend, FOREVER)
        self._process = os.getpid()
        self._lent: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """An entry lasts as long as gloo holds that transfer's tensors."""
        self._failed: list[dist.Work] = []
        members.on_leaving.append(self._hang_up)

    def close(self) -> None:
        """Call after leaving the group. Waits until gloo's threads have freed the tensors of finished transfers.

        That takes the GIL, and a thread that asks for it once the interpreter has begun to exit aborts the process.
        """
        if os.getpid() != self._process:
            return
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._lent and time.monotonic() < deadline:
            time.sleep(0.001)
        # They free them under the lock of their queue. This call takes that lock, has no tensors, and fails unseen.
        self.backend.barrier(dist.BarrierOptions())

    def is_deserted(self) -> bool:
        """Whether every peer has died or left."""
        return all(self._probe(rank) is None for rank in self._members.peers)

    def agree(self, call: Call) -> None:
        if call.checked:
            self._compare(call)

    def all_reduce(self, call: Call, data: Tensor, reduction: str) -> None:
        self._move(call, data.numel(), data, lambda lent: self._primitives.all_reduce(lent, reduction))

    def reduce_scatter(self, call: Call, source: Tensor, out: Tensor, reduction: str) -> None:
        # gloo's own does the same, behind a wait that can't be interrupted.
        total = source.clone()
        self.all_reduce(call, total, reduction)
        out.copy_(total.view(self._members.size, out.numel())[self._members.rank])

    def all_gather(self, call: Call, source: Tensor, out: Tensor) -> None:
        if source.numel() <= NOTE_BYTES:
            out.view(self._members.size, source.numel()).copy_(self._compare(call, source)[:, : source.numel()])
        else:
            self._move(call, source.numel(), source, lambda lent: self._primitives.all_gather(lent, out))

    def broadcast(self, call: Call, data: Tensor, root: int) -> None:
        self._move(call, data.numel(), data, lambda lent: self._primitives.broadcast(lent, root))

    def all_to_all(self, call: Call, source: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._move(call, max(map(max, sizes)), source, lambda lent: self._primitives.all_to_all(lent, out, sizes))

    def _compare(self, call: Call, note: Tensor | None = None) -> Tensor:
        """Send every peer the call's digest, and `note` with it. Returns the notes, a row for each rank."""
        sent, cards = self._cards(call, note)
        self._finish(call, sent, lambda lent: self._primitives.all_to_all(lent, cards, None), cards)
        if (_digests(cards) != call.digest).any():
            raise Disagreement(call)
        return cards[:, 8:]

    def _cards(self, call: Call, note: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cards go straight to each peer, not round a ring, so a blank row is a rank that has not arrived."""
        size = self._members.size
        sent, received = (host_bytes(bytearray(size * _CARD_BYTES)).view(size, -1) for _ in range(2))
        _digests(sent).fill_(call.digest)
        if note is not None:
            sent[:, 8 : 8 + note.numel()] = note
        return sent, received

    def _lend(self, source: Tensor) -> Tensor:
        """An alias for gloo alone to hold."""
        alias = source.detach()
        self._lent[id(alias)] = alias
        return alias

    def _move(self, call: Call, amount: int, source: Tensor, start: _Start) -> None:
        self.agree(call)
        if amount:
            self._finish(call, source, start, None)

    def _finish(self, call: Call, source: Tensor, start: _Start, cards: Tensor | None) -> None:
        members = self._members
        members.require_usable()
        key = id(alias := self._lend(source))
        work = None
        try:
            work = start(alias)  # An interrupt just after this must leave the group too: the peers have the message.
            del alias
            left = members.timeout
            while not self._completes(work, min(_LOOK_AROUND_SECONDS, left)):
                # A transfer that starts just as a connection closes may never be told.
                if self.is_deserted() and not self._completes(work, SLICE):
                    raise members.dead(call.operation, members.peers)
                if (left := left - _LOOK_AROUND_SECONDS) <= 0:
                    raise members.missing(call.operation, _blank(self._roll_call(call) if cards is None else cards))
            try:
                work.wait()
            except RuntimeError as error:
                suspects = members.peers if cards is None else _blank(cards)
                if dead := self._disconnected(suspects) or self._disconnected(members.peers):
                    time.sleep(2 * SLICE)  # Let the others see who died before this rank hangs up too.
                    raise members.dead(call.operation, dead) from error
                raise
        except BaseException as error:
            # The traceback holds this work, so `close` can't wait for its end. Kept here, it is never gloo's to free.
            self._failed += [] if work is None else [work]
            self._lent.pop(key, None)
            members.leave(error)
            raise

    def _completes(self, work: dist.Work, seconds: float) -> bool:
        for _ in slices(seconds):
            with suppress(RuntimeError):  # Either the slice is over or the work has failed.
                work.wait(timedelta(seconds=SLICE))
            if work.is_completed():
                return True
            self._members.require_usable()
        return False

    def _roll_call(self, call: Call) -> Tensor:
        """After data stopped flowing: the cards of those who are stuck in the same wait."""
        sent, cards = self._cards(call)
        self._failed.append(work := self._primitives.all_to_all(sent, cards, None))
        self._completes(work, _ROLL_CALL_SECONDS)
        return cards

    def _disconnected(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if self._probe(rank) is None]

    def _probe(self, rank: int) -> dist.Work | None:
        """A receive that nothing will match. gloo refuses it if the connection is closed."""
        try:
            return self.backend.recv([host_bytes(bytearray(1))], rank, _PROBE_TAG)
        except RuntimeError:
            return None

    def _hang_up(self) -> None:
        """gloo has no abort, but when a receive times out it closes every connection and fails all its work."""
        if os.getpid() != self._process:
            return  # A forked child shares its parent's connections.
        for rank in self._members.peers:
            if probe := self._probe(rank):
                with suppress(RuntimeError):
                    probe.wait(timedelta(milliseconds=1))


def _connect(members: Members, store: dist.Store) -> Any:
    """On a thread, because gloo waits many times its time-out for a peer that can't get through, deaf to signals."""
    connecting: Future[Any] = Future()

    def connect() -> None:
        patience = timedelta(seconds=members.timeout + 60)
        try:
            connecting.set_result(dist.ProcessGroupGloo(store, members.rank, members.size, patience))
        except Exception as error:
            connecting.set_exception(error)

    threading.Thread(target=connect, name="instep-connect", daemon=True).start()
    who = f"Rank {members.job_ranks[members.rank]}"
    problem = f"{who} was not connected to the other ranks after {members.timeout + 60:g} s"
    for _ in slices(members.timeout + 60):
        if wait([connecting], SLICE).done:
            if (error := connecting.exception()) is None:
                return connecting.result()
            reason = re.sub(r"\[[^]]*\.cc:\d+\] ", "", str(error).partition("\n")[0])
            problem = f"{who} could not connect to the other ranks ({reason})"
            with suppress(RuntimeError):
                store.set(_UNREACHABLE, problem)
                time.sleep(5 * SLICE)  # this rank may hold the store
            break
        if store.check([_UNREACHABLE]):
            problem = store.get(_UNREACHABLE).decode()
            break
    raise PeerDiedError(
        f"{problem}. Unless one has died, check that the hosts can reach each other on any TCP port, and name the "
        "network interface for that in GLOO_SOCKET_IFNAME."
    )


def _digests(cards: Tensor) -> Tensor:
    return cards.view(torch.int64)[:, 0]


def _blank(cards: Tensor) -> list[int]:
    return [rank for rank, digest in enumerate(_digests(cards).tolist()) if not digest]

"""Send and receive. Both ends swap a description first, and data moves only if the two fit."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from torch import Tensor

from instep.distributed import internals
from instep.distributed.collectives.async_ops import Pending, fulfil
from instep.distributed.collectives.buffers import HOST, as_bytes, deliver, flatten, landing, require_dense
from instep.distributed.errors import LostRankError, MismatchError
from instep.distributed.transport.base import host_bytes
from instep.distributed.transport.gloo import FOREVER, Gloo
from instep.distributed.transport.members import SLICE, Members, slices
from instep.distributed.transport.signature import Refusal, call_site, dtype_name

TAGS = range(2**29)
_OFFER, _ANSWER, _DATA = range(3)  # Each of the user's tags is three of gloo's.
_DESCRIPTION_BYTES = 1024
_SLICES_PER_PROBE = 5


class Pairs:
    """Each transfer has a thread, because gloo's waits for a single peer can't be interrupted or resumed."""

    def __init__(self, members: Members, gloo: Gloo) -> None:
        self._members, self._gloo = members, gloo
        self._latest: dict[tuple[str, int | None, int], Future[int]] = {}
        self._threads: list[threading.Thread] = []

    def send(self, tensor: Tensor, dst: int, tag: int) -> Pending[Tensor]:
        own = self._describe("send", tensor, dst, tag)
        data = as_bytes(flatten(tensor, HOST))

        def transfer() -> int:
            self._message("send", host_bytes(own), dst, 3 * tag + _OFFER)
            self._message("recv", host_bytes(theirs := bytearray(len(own))), dst, 3 * tag + _ANSWER)
            self._compare(self._members.rank, own, dst, theirs)
            return self._message("send", data, dst, 3 * tag + _DATA)

        return self._start("send", dst, tag, transfer, lambda: tensor)

    def recv(self, tensor: Tensor, src: int | None, tag: int) -> Pending[Tensor]:
        """The handle's future holds the sender, which is whoever comes first if `src` is None."""
        own = self._describe("recv", tensor, src, tag)
        flat = landing(tensor, HOST)

        def transfer() -> int:
            sender = self._message("recv", host_bytes(theirs := bytearray(len(own))), src, 3 * tag + _OFFER)
            self._message("send", host_bytes(own), sender, 3 * tag + _ANSWER)
            self._compare(sender, theirs, self._members.rank, own)
            return self._message("recv", as_bytes(flat), sender, 3 * tag + _DATA)

        def finish() -> Tensor:
            deliver(flat, tensor)
            return tensor

        return self._start("recv", src, tag, transfer, finish)

    def close(self) -> None:
        """Call after leaving the group, which makes the transfers fail."""
        for thread in self._threads:
            thread.join(timeout=1)

    def _describe(self, operation: str, tensor: Tensor, peer: int | None, tag: int) -> bytearray:
        members, site = self._members, call_site()
        members.require_usable()
        try:
            require_dense(tensor)
            if peer not in members.peers and not (peer is None and operation == "recv"):
                raise Refusal(f"{peer!r} is not another rank of this group of {members.size}.")
            if tag not in TAGS:
                raise Refusal(f"its tag, {tag!r}, is not between 0 and {TAGS[-1]}.")
        except Refusal as refusal:
            rank = members.job_ranks[members.rank]
            raise MismatchError(f"Rank {rank} called {operation} ({site}) but {refusal}") from None
        description = json.dumps([f"{tensor.numel()} of {dtype_name(tensor.dtype)}", site[-150:]])
        return bytearray(description.encode().ljust(_DESCRIPTION_BYTES))

    def _compare(self, sender: int, offer: bytearray, receiver: int, answer: bytearray) -> None:
        (sent, send_site), (expected, recv_site) = json.loads(offer), json.loads(answer)
        if sent != expected:
            ranks = self._members.job_ranks
            raise MismatchError(
                f"send and recv don't fit: rank {ranks[sender]} sent {sent} ({send_site}); "
                f"rank {ranks[receiver]} expected {expected} ({recv_site})."
            )

    def _message(self, direction: str, data: Tensor, peer: int | None, tag: int) -> int:
        """Move one message and return the peer."""
        backend = self._gloo.backend
        if peer is not None and not data.numel():
            return peer
        try:
            if peer is None:
                work = backend.recv_anysource([data], tag)
            else:
                work = getattr(backend, direction)([data], peer, tag)
            work.wait(FOREVER)
        except RuntimeError as error:
            self._members.require_usable()
            raise self._members.dead(direction, self._members.peers if peer is None else [peer]) from error
        return internals.sender_of(work) if peer is None else peer

    def _await(self, future: Future[int], operation: str, peer: int | None) -> None:
        members, deserted = self._members, False
        for count in slices(members.timeout):
            if wait([future], SLICE).done:
                return
            members.require_usable()
            if deserted:  # Only now, since the last peer may have finished the transfer and then left.
                raise members.dead(operation, members.peers)
            # gloo never fails a receive from any rank, even when none is left.
            deserted = peer is None and count % _SLICES_PER_PROBE == 0 and self._gloo.is_deserted()
        raise members.missing(operation, members.peers if peer is None else [peer])

    def _start(
        self, operation: str, peer: int | None, tag: int, transfer: Callable[[], int], finish: Callable[[], Tensor]
    ) -> Pending[Tensor]:
        members = self._members
        future: Future[int] = Future()
        self._latest = {key: each for key, each in self._latest.items() if not each.done()}
        before = self._latest.get((operation, peer, tag))
        self._latest[operation, peer, tag] = future

        def in_turn() -> int:
            wait([before] if before else [])
            return transfer()

        def waited() -> Tensor:
            try:
                self._await(future, operation, peer)
                future.result()
            except LostRankError as error:
                members.leave(error)
                raise
            return finish()

        thread = threading.Thread(target=fulfil, args=(future, in_turn), name=f"instep {operation}", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return Pending(future, waited)

"""Point-to-point send and recv. Both ends swap a description first, and data moves only if the two fit."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from torch import Tensor

from instep.distributed import internals
from instep.distributed.collectives.async_ops import Pending, fulfil
from instep.distributed.collectives.buffers import HOST, as_bytes, copy_back, flatten, recv_buffer, require_dense
from instep.distributed.errors import LostRankError, MismatchError
from instep.distributed.transport.base import host_bytes
from instep.distributed.transport.gloo import FOREVER, GlooTransport
from instep.distributed.transport.members import POLL_SECONDS, Members, polls
from instep.distributed.transport.signature import BadCall, call_site, dtype_name

TAGS = range(2**29)
_OFFER, _ANSWER, _DATA = range(3)  # Each of the user's tags is three of gloo's.
_DESCRIPTION_BYTES = 1024
_POLLS_PER_PROBE = 5


class SendRecv:
    """A group's sends and receives, over gloo.

    Each transfer has a thread, because gloo's waits for a single peer can't be interrupted or resumed.
    """

    def __init__(self, members: Members, gloo: GlooTransport) -> None:
        self._members, self._gloo = members, gloo
        self._latest: dict[tuple[str, int | None, int], Future[int]] = {}
        self._threads: list[threading.Thread] = []

    def send(self, tensor: Tensor, dst: int, tag: int) -> Pending[Tensor]:
        own = self._describe("send", tensor, dst, tag)
        data = as_bytes(flatten(tensor, HOST))

        def transfer() -> int:
            self._message("send", host_bytes(own), dst, 3 * tag + _OFFER)
            theirs = bytearray(len(own))
            self._message("recv", host_bytes(theirs), dst, 3 * tag + _ANSWER)
            self._compare(self._members.rank, own, dst, theirs)
            return self._message("send", data, dst, 3 * tag + _DATA)

        return self._start("send", dst, tag, transfer, lambda: tensor)

    def recv(self, tensor: Tensor, src: int | None, tag: int) -> Pending[Tensor]:
        """Receive into `tensor`. The handle's future holds the sender: whoever comes first, if `src` is None."""
        own = self._describe("recv", tensor, src, tag)
        flat = recv_buffer(tensor, HOST)

        def transfer() -> int:
            theirs = bytearray(len(own))
            sender = self._message("recv", host_bytes(theirs), src, 3 * tag + _OFFER)
            self._message("send", host_bytes(own), sender, 3 * tag + _ANSWER)
            self._compare(sender, theirs, self._members.rank, own)
            return self._message("recv", as_bytes(flat), sender, 3 * tag + _DATA)

        def finish() -> Tensor:
            copy_back(flat, tensor)
            return tensor

        return self._start("recv", src, tag, transfer, finish)

    def close(self) -> None:
        """Wait for the transfers' threads. Call it after leaving the group, which makes the transfers fail."""
        for thread in self._threads:
            thread.join(timeout=1)

    def _describe(self, operation: str, tensor: Tensor, peer: int | None, tag: int) -> bytearray:
        members = self._members
        members.require_usable()
        try:
            require_dense(tensor)
            if peer not in members.peers and not (peer is None and operation == "recv"):
                raise BadCall(f"{peer!r} is not another rank of this group of {members.size}.")
            if tag not in TAGS:
                raise BadCall(f"its tag, {tag!r}, is not between 0 and {TAGS[-1]}.")
        except BadCall as invalid:
            rank = members.job_ranks[members.rank]
            raise MismatchError(f"Rank {rank} called {operation} ({call_site()}) but {invalid}") from None
        description = json.dumps([f"{tensor.numel()} of {dtype_name(tensor.dtype)}", call_site()[-150:]])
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
        members = self._members
        peers_gone = False
        for count in polls(members.timeout):
            if wait([future], POLL_SECONDS).done:
                return
            members.require_usable()
            if peers_gone:  # Only now, since the last peer may have finished the transfer and then left.
                raise members.dead(operation, members.peers)
            # gloo never fails a receive from any rank, even when none is left.
            peers_gone = peer is None and count % _POLLS_PER_PROBE == 0 and self._gloo.all_peers_gone()
        raise members.missing(operation, members.peers if peer is None else [peer])

    def _start(
        self, operation: str, peer: int | None, tag: int, transfer: Callable[[], int], finish: Callable[[], Tensor]
    ) -> Pending[Tensor]:
        future: Future[int] = Future()
        self._latest = {key: each for key, each in self._latest.items() if not each.done()}
        before = self._latest.get((operation, peer, tag))
        self._latest[operation, peer, tag] = future

        def in_order() -> int:
            wait([before] if before else [])
            return transfer()

        def waited() -> Tensor:
            try:
                self._await(future, operation, peer)
                future.result()
            except LostRankError as error:
                self._members.leave(error)
                raise
            return finish()

        thread = threading.Thread(target=fulfil, args=(future, in_order), name=f"instep {operation}", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return Pending(future, waited)

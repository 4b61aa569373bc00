"""The simulated device's collectives while they are under way, which is until someone waits for them.

gloo works on copies. Meanwhile the outputs hold NaN, so code that reads a result too early gets a wrong one each time,
where on a real device it would win the race on most days.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from instep.testing.sim.interconnect import interconnect
from instep.testing.sim.memory import on_host

_LOST_PEER = re.compile("Connection closed|Connection reset|Broken pipe|Timed out|Read error|transport/tcp")
_aborted: WeakSet[dist.ProcessGroup] = WeakSet()
_queues: WeakKeyDictionary[dist.ProcessGroup, deque["Collective"]] = WeakKeyDictionary()
"""Each group's unfinished collectives, in the order in which its stream runs them."""
_recent: deque["Collective"] = deque(maxlen=256)
"""torch's C++ side may still wait for these, which works only while their Python objects live."""


class Buffer:
    """A device tensor that a collective reads or writes, and the copy that gloo gets in its place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # A backend keeps a buffer's memory for as long as it uses it.
        self.memory = _as_bytes(on_host(tensor))
        self.copy = on_host(tensor).clone()

    def overlaps(self, other: "Buffer") -> bool:
        ours, theirs = self.memory.data_ptr(), other.memory.data_ptr()
        return ours < theirs + len(other.memory) and theirs < ours + len(self.memory)

    def take_copy(self) -> None:
        _as_bytes(self.copy).copy_(self.memory)

    def write_back(self) -> None:
        self.memory.copy_(_as_bytes(self.copy))


class Collective(dist.Work):
    """One collective on a group's stream. No signal ends a wait for it, and an abort ends it with no error."""

    def __init__(
        self,
        operator: str,
        group: dist.ProcessGroup,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        start: Callable[[], dist.Work],
    ) -> None:
        """`inputs` are only read. `start` gives the buffers' copies to gloo."""
        super().__init__()
        self._operator, self._inputs, self._outputs = operator, inputs, outputs
        self._queue = _queues.setdefault(group, deque())
        self._follow_earlier_users()
        self._link = interconnect()
        self._moved: torch.futures.Future[bool] = torch.futures.Future()
        """Whether gloo moved the data. Unlike a wait in Python, a wait for this runs no signal handlers."""
        self._error: RuntimeError | None = None
        if not self._link.stalled:
            threading.Thread(target=self._await, args=(start(),), name="simulated collective", daemon=True).start()
        size = max(sum(len(buffer.memory) for buffer in side) for side in (inputs, outputs))
        self._arrival = self._link.send(operator, size)
        for buffer in outputs:
            buffer.memory.fill_(0xFF)
        for buffer in inputs:  # which may lie inside an output
            buffer.write_back()
        self._queue.append(self)
        if group in _aborted:
            self.end(moved=False)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Hold up computation until this and the group's earlier collectives are done. Kernels run on the host here."""
        self._link.wait_until(self._arrival)
        self._deliver_in_order()
        return True

    def is_completed(self) -> bool:
        return self._moved.done() and (self._link.clock is not None or self._link.now() >= self._arrival)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        results = [buffer.tensor for buffer in self._outputs or self._inputs]
        self.wait()
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(results)
        return future

    def end(self, *, moved: bool) -> None:
        with suppress(RuntimeError):  # it has ended already
            self._moved.set_result(moved)

    def _follow_earlier_users(self) -> None:
        """A collective may use the buffers of an earlier one of its group with no wait, since they share a stream."""
        own = [*self._inputs, *self._outputs]
        for earlier in reversed(self._queue):
            if any(buffer.overlaps(other) for buffer in own for other in (*earlier._inputs, *earlier._outputs)):
                earlier._deliver_in_order()
                for buffer in own:
                    buffer.take_copy()
                return

    @torch.inference_mode()
    def _await(self, work: dist.Work) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            if _LOST_PEER.search(str(error)):
                return  # A device's kernel just goes on waiting for that rank.
            self._error = error
        del work
        self.end(moved=self._error is None)

    def _deliver_in_order(self) -> None:
        while self in self._queue:
            moved = self._queue[0]._moved.wait()
            _recent.append(first := self._queue.popleft())
            first._deliver(moved)

    @torch.inference_mode()
    def _deliver(self, moved: bool) -> None:
        inputs, outputs = self._inputs, self._outputs
        self._inputs = self._outputs = ()
        if self._error is not None:
            raise self._error
        if not moved:
            return
        if not all(torch.equal(buffer.memory, _as_bytes(buffer.copy)) for buffer in inputs):
            raise RuntimeError(f"{self._operator}: its input was changed before anything had waited for it.")
        for buffer in outputs:
            buffer.write_back()


def finish_all() -> None:
    """Wait for every group's collectives, as synchronizing a whole device does."""
    for last in [queue[-1] for queue in _queues.values() if queue]:
        last.wait()


def abort(group: dist.ProcessGroup) -> None:
    """End the group's collectives, from any thread. Their outputs keep what they hold."""
    _aborted.add(group)
    for collective in list(_queues.get(group, ())):
        collective.end(moved=False)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

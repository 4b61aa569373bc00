"""The progress of one group's collectives on the device: how many have started, and which have not finished."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from instep.devices.contract import Accelerator
from instep.distributed.errors import MissingRankError, PeerDiedError
from instep.distributed.transport.members import Members


@dataclass
class Started:
    """A collective that was given to the device."""

    operation: str
    number: int
    """Its place among the group's, from 1."""
    patience: float
    """The seconds that it may take, once those before it have finished."""
    waited: float = 0.0
    asked_at: float | None = None
    """How long it had waited when the watchdog asked who has joined it."""
    has_finished: Callable[[], bool] = lambda: False


class Progress:
    """The record of a group's collectives, which the watchdog's thread reads, and the means to abort them."""

    def __init__(self, members: Members, group: dist.ProcessGroup, accelerator: Accelerator) -> None:
        self.members, self.name = members, group.group_name
        self.count = 0
        self.unfinished: deque[Started] = deque()
        self._accelerator = accelerator
        # A thread for each group, since a backend's abort waits for the device, and so for the other groups' aborts.
        self.aborting = threading.Thread(
            target=accelerator.abort_collectives, args=(group,), name="instep-abort", daemon=True
        )
        members.on_leaving.append(self._abort_if_a_rank_is_lost)

    @property
    def has_lost_a_rank(self) -> bool:
        return isinstance(self.members.error, PeerDiedError | MissingRankError)

    def start(self, operation: str, launch: Callable[[], dist.Work]) -> dist.Work:
        """Launch a collective, on the record. The launch itself may block, while a backend connects."""
        self.members.require_usable()
        self.count += 1
        self.unfinished.append(started := Started(operation, self.count, self.members.timeout))
        try:
            return _WatchedWork(launch(), started, self.members, self._accelerator)
        except BaseException:
            started.has_finished = lambda: True
            self.members.require_usable()
            raise

    def oldest(self) -> Started | None:
        """The first collective that has not finished."""
        while self.unfinished:
            with suppress(RuntimeError):  # The device has failed, and tells the program so too.
                if not self.unfinished[0].has_finished():
                    return self.unfinished[0]
            self.unfinished.popleft()
        return None

    def abort(self) -> None:
        with suppress(RuntimeError):  # it has been started before
            self.aborting.start()

    def _abort_if_a_rank_is_lost(self) -> None:
        """The host may be the first to notice. Its error must not then unwind into a wait for the device."""
        if self.has_lost_a_rank:
            self.abort()


class _WatchedWork(dist.Work):
    """A backend's work. That holds its tensors, so the record refers to it only weakly, and later to a marker."""

    def __init__(self, work: dist.Work, started: Started, members: Members, accelerator: Accelerator) -> None:
        super().__init__()
        self._work, self._started, self._members, self._accelerator = work, started, members, accelerator
        reference = weakref.ref(self)
        started.has_finished = lambda: (alive := reference()) is None or alive.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Make the device's later work wait for this. On most backends the host goes on."""
        try:
            self._work.wait()
        finally:
            self._members.require_usable()
        self._started.has_finished = self._accelerator.marker()
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()

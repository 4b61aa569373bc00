"""The watchdog: a thread that aborts a device's collectives once they can't finish, and names the rank to blame.

Any call to a device can block behind such a collective, be it `.item()`, a copy or a launch into a full queue, and
signal handlers don't run there. So the waits are left as they are, and this thread ends them from outside.
"""

import atexit
import ctypes
import os
import signal
import socket
import sys
import threading
import weakref
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector
from time import monotonic

import torch

from instep.devices.contract import Accelerator
from instep.distributed.collectives.api import Collectives
from instep.distributed.errors import LostRankError, MissingRankError, PeerDiedError, name_ranks
from instep.distributed.launch.supervisor import STOP_SIGNALS
from instep.distributed.transport.progress import Progress, Started
from instep.distributed.watchdog.lifeline import Lifeline, Message
from instep.errors import EXIT_FAULT

TICK_SECONDS = 0.25
"""Waits count ticks, not the clock, so a suspended job does not time out."""
GRACE_SECONDS = 2.0
"""After a rank has gone, for the collectives in which it has done its part."""
ROLL_CALL_SECONDS = 3.0
SIGNAL_SECONDS = 20.0
"""How long a collective may keep a stop signal from its handler. torchrun and Slurm kill after 30."""
ABORT_SECONDS = 10.0


class Watchdog:
    """The watchdog of a world and its subgroups. All ranks make it together."""

    def __init__(self, ranks: Collectives, accelerator: Accelerator, device: torch.device) -> None:
        self._rank, self._accelerator, self._device = ranks.rank, accelerator, device
        self._groups: list[Progress] = []
        self._lost: list[int] = []
        """The first rank to go. The groups name it in place of those that left because of it."""
        self._lost_for, self._lost_silently = 0.0, False
        self._counts: dict[int, dict[str, int]] = {}
        """The answers to a roll call: by rank and group, the collectives that it has started."""
        self._asked = False
        self._ended = False
        self._closed = threading.Event()
        self._program = threading.current_thread()
        self._selector = DefaultSelector()
        self._lifeline = Lifeline(ranks, self._selector, self._hear)
        self._signals = _StopSignals()
        self._selector.register(self._signals.reader, EVENT_READ, self._read_signals)
        self._thread = threading.Thread(target=self._run, name="instep-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)
        _watchdogs.add(self)

    def watch(self, group: Progress) -> None:
        group.members.first_lost = self._lost
        self._groups = [*self._groups, group]

    def forget(self, group: Progress) -> None:
        self._groups = [each for each in self._groups if each is not group]

    def close(self, *, orderly: bool) -> None:
        """Unless it is `orderly`, the other ranks count this one as lost, and what it has under way is aborted."""
        atexit.unregister(self._close_at_exit)
        self._ended = True
        self._closed.set()
        self._signals.wake()
        self._thread.join(ABORT_SECONDS)
        self._disconnect(goodbye=orderly)
        for group in self._groups:
            if not orderly and group.unfinished:
                group.abort()
        for group in self._groups:
            if group.aborting.is_alive():
                group.aborting.join(ABORT_SECONDS)

    def _close_at_exit(self) -> None:
        self.close(orderly=not hasattr(sys, "last_value"))

    def _disconnect(self, *, goodbye: bool) -> None:
        _watchdogs.discard(self)
        self._lifeline.close(goodbye=goodbye)
        self._signals.close()
        self._selector.close()

    def _run(self) -> None:
        self._accelerator.use_in_thread(self._device)
        next_tick = monotonic()
        while not self._ended:
            for key, _ in self._selector.select(max(0.0, next_tick - monotonic())):
                key.data()
            if monotonic() >= next_tick and not self._ended:
                next_tick = monotonic() + TICK_SECONDS
                self._tick()

    def _tick(self) -> None:
        waiting = self._waiting()
        if self._lost:
            self._lost_for += TICK_SECONDS
            if self._lost_for >= GRACE_SECONDS:
                self._end(self._loss_error(waiting[0][1].operation if waiting else "A collective"))
            return
        for group, started in waiting:
            started.waited += TICK_SECONDS
            if started.asked_at is None and started.waited >= started.patience:
                started.asked_at, self._asked = started.waited, True
                self._counts.clear()
                self._lifeline.tell({"roll call": True})
            elif started.asked_at is not None and started.waited >= started.asked_at + ROLL_CALL_SECONDS:
                error = self._stall_error(group, started)
                self._lifeline.tell({"stalled": str(error), "ranks": error.ranks})
                self._end(error)
                return
        if self._asked:  # One answer serves all who asked in this tick.
            self._asked, self._counts[self._rank] = False, {group.name: group.count for group in self._groups}
            self._lifeline.tell({"counts": self._counts[self._rank], "of": self._rank})

    def _waiting(self) -> list[tuple[Progress, Started]]:
        return [(group, started) for group in self._groups if (started := group.oldest()) is not None]

    def _hear(self, message: Message) -> None:
        if "lost" in message and not self._lost:
            self._lost.append(message["lost"])
            self._lost_silently = message["silent"]
        elif "roll call" in message:
            self._asked = True
        elif "counts" in message:
            self._counts[message["of"]] = message["counts"]
        elif "stalled" in message and not self._ended:
            self._end(MissingRankError(message["stalled"], message["ranks"]))

    def _read_signals(self) -> None:
        if self._signals.has_stop_signal():
            for started in (started for group in self._groups for started in list(group.unfinished)):
                started.patience = min(started.patience, started.waited + SIGNAL_SECONDS)

    def _loss_error(self, operation: str) -> PeerDiedError:
        fate = "has a host that no longer answers" if self._lost_silently else "died or left the job"
        text = f"{operation} was aborted on the device: {name_ranks(self._lost)} {fate}."
        return PeerDiedError(text, self._lost)

    def _stall_error(self, group: Progress, started: Started) -> MissingRankError:
        counts = self._counts
        behind = [rank for rank in group.members.job_ranks if counts.get(rank, {}).get(group.name, 0) < started.number]
        if 0 not in counts:  # It passes on the others' answers.
            behind = [0]
        what = f"{started.operation} was aborted on rank {self._rank}'s device after {started.waited:.0f} s"
        if behind:
            return MissingRankError(f"{what}: {name_ranks(behind)} had not joined it, or did not answer.", behind)
        return MissingRankError(f"{what}, though all ranks had joined it. Run instep doctor on the devices' links.")

    def _end(self, error: LostRankError) -> None:
        """Fail every group. An abort leaves rubbish in the results, so the error must be in place before it."""
        self._ended = True
        unaware = bool(self._waiting()) and not any(group.has_lost_a_rank for group in self._groups)
        raised = _raise_in(self._program, error) if unaware else None
        for group in self._groups:
            group.members.error = group.members.error or error
        for group in self._groups:
            group.abort()
        for _ in range(int(ABORT_SECONDS / TICK_SECONDS)):
            if self._closed.wait(TICK_SECONDS) or not (self._waiting() or (raised and not raised.is_set())):
                return
        # Not every backend can be aborted.
        print(f"error: {error} Rank {self._rank} stays blocked, and exits.", file=sys.stderr, flush=True)
        os._exit(EXIT_FAULT)


class _StopSignals:
    """The signals that the process gets, as they arrive, whether or not its main thread is free to handle them."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._listens = threading.current_thread() is threading.main_thread()
        if self._listens and (before := signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(before)  # An event loop has it, and there is only one.
            self._listens = False

    def has_stop_signal(self) -> bool:
        return any(number in STOP_SIGNALS for number in self.reader.recv(4096))

    def wake(self) -> None:
        with suppress(OSError):  # It is closed in a forked child.
            self._writer.send(b"\0")

    def close(self) -> None:
        if self._listens and threading.current_thread() is not threading.main_thread():
            self._writer.detach()  # Signals are still written to it, so no other file may get its number.
        elif self._listens and (other := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(other)
        self.reader.close()
        self._writer.close()


def _raise_in(thread: threading.Thread, error: LostRankError) -> threading.Event:
    """Make `thread` raise as soon as it is back in Python, before it can use a result. The event is set when it has."""
    raised = threading.Event()

    def fill(self: LostRankError, *_: object) -> None:
        LostRankError.__init__(self, str(error), error.ranks)
        raised.set()

    # The call takes a class, not an instance.
    kind = type(type(error).__name__, (type(error),), {"__init__": fill, "__reduce__": lambda _: error.__reduce__()})
    if not ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(kind)):
        raised.set()  # The thread has ended.
    return raised


def _disconnect_child() -> None:
    """A forked child would keep its parent's lifeline open after that has died."""
    for watchdog in list(_watchdogs):
        atexit.unregister(watchdog._close_at_exit)
        watchdog._disconnect(goodbye=False)


_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disconnect_child)

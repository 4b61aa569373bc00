"""The supervisor: instep's own launcher, for the ranks of one host. Imports no torch.

Each rank holds one end of a socket pair. It sends the cause of its exit through it, and learns from it that the
supervisor is gone.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any, Protocol

from instep.errors import EXIT_BAD_INPUT, EXIT_FAULT, EXIT_OUTPUT_LOST, EXIT_STOPPED

_HANG_UP = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_HANG_UP)
"""The signals on which a run saves and stops. A closed terminal sends SIGHUP, which stays ignored under nohup."""
STACK_SIGNAL = signal.SIGUSR2
"""A rank that gets this writes its stack to standard error."""
EXIT_INTERRUPTED = 128 + signal.SIGINT
RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
LAUNCH_ID = "TORCHELASTIC_RUN_ID"
_LINK = "INSTEP_SUPERVISOR_FD"
_FINAL_STATUSES = (0, EXIT_BAD_INPUT, EXIT_OUTPUT_LOST, EXIT_STOPPED)
"""The statuses that a restart would not change."""
_POLL_SECONDS = 0.05
_FIRST_CAUSE_SECONDS = 2.0
"""How long to wait for the first cause, while the only failures are of ranks that saw a peer vanish."""


@dataclass(frozen=True)
class ExitCause:
    """Why a rank ended: its exit status, and the message for the user."""

    status: int
    text: str = ""
    secondary: bool = False
    """Whether it ended because another rank did."""
    stuck: Sequence[int] = ()
    """The ranks that it waited for in vain."""


def restart_count() -> int:
    return int(os.environ.get(RESTART_COUNT, "0"))


class Rank(Protocol):
    """A rank as a supervisor sees it, on this host or on a Ray worker."""

    rank: int

    def cause(self) -> ExitCause | None:
        """Why it ends, or None while it runs and has reported nothing."""

    def has_ended(self) -> bool: ...

    def send_signal(self, number: int) -> None: ...


class LocalRank:
    """A rank that is a child of this process."""

    def __init__(self, command: Sequence[str], rank: int, environment: Mapping[str, str], **options: Any) -> None:
        self.rank = rank
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        self._received = b""
        environment = {**environment, "RANK": str(rank), _LINK: str(theirs.fileno())}
        with theirs, _signals_blocked():
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], **options
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def cause(self) -> ExitCause | None:
        status = self._process.poll()
        with suppress(OSError):
            while chunk := self._link.recv(1 << 16):
                self._received += chunk
        if self._received.endswith(b"\n"):
            return ExitCause(**json.loads(self._received.splitlines()[0]))
        if status is None:
            return None
        if status >= 0:
            return ExitCause(status)
        name = signal.Signals(-status).name
        hint = " The kernel does that when memory runs out; see --max-memory." if name == "SIGKILL" else ""
        return ExitCause(128 - status, f"error: Rank {self.rank} was killed by {name}.{hint}")

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()


def _threads_per_rank(size: int) -> int:
    import psutil

    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(usable, psutil.cpu_count(logical=False) or os.cpu_count() or 1) // size)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block the stop signals. A child inherits that, so a signal to a starting rank waits for its handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, STACK_SIGNAL))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Supervisor:
    """A launcher that starts a job's ranks, watches them, restarts them if asked, and ends with the first cause."""

    def __init__(self, command: Sequence[str], size: int, *, max_restarts: int, say: Callable[[str], None]) -> None:
        self._command, self._size = command, size
        self._max_restarts = max_restarts
        self._say = say
        self._signals: list[int] = []
        self._id = uuid.uuid4().hex

    def run(self) -> int:
        """Run the job, and give its exit status. No rank is left when it returns."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note_signal) for number in numbers}
        try:
            return self._run_until_done()
        finally:
            for number, handler in previous.items():
                # Launchers repeat their signal, which must not interrupt a command that is on its way out.
                repeated = self._signals and handler is signal.default_int_handler and number != signal.SIGINT
                signal.signal(number, signal.SIG_IGN if repeated else handler or signal.SIG_DFL)

    def _run_until_done(self) -> int:
        restarts = 0
        while True:
            status = self._attempt(restarts)
            if status in _FINAL_STATUSES or self._signals or restarts == self._max_restarts:
                return status
            restarts += 1
            self._say(f"Restarting from the last checkpoint ({restarts} of {self._max_restarts}).")

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    def _attempt(self, restarts: int) -> int:
        with self._started({RESTART_COUNT: str(restarts), LAUNCH_ID: self._id}) as ranks:
            cause = self._watch(ranks)
            if cause.text:
                self._say(cause.text)
            for rank in cause.stuck:
                self._say(f"Rank {rank} is at:")
                ranks[rank].send_signal(STACK_SIGNAL)
                time.sleep(0.5)
            return cause.status

    @contextmanager
    def _started(self, shared: Mapping[str, str]) -> Iterator[Sequence[Rank]]:
        """All ranks, with `shared` in their environment. None is left afterwards."""
        with tempfile.TemporaryDirectory(prefix="instep-") as folder, ExitStack() as cleanup:
            environment = {"OMP_NUM_THREADS": str(_threads_per_rank(self._size)), **os.environ, **shared}
            environment |= {"WORLD_SIZE": str(self._size), "LOCAL_WORLD_SIZE": str(self._size)}
            environment |= {"MASTER_ADDR": "127.0.0.1", "INSTEP_STORE_FILE": os.path.join(folder, "store")}
            ranks = []
            for rank in range(self._size):
                ranks.append(LocalRank(self._command, rank, environment | {"LOCAL_RANK": str(rank)}))
                cleanup.callback(ranks[-1].end)
            yield ranks

    def _watch(self, ranks: Sequence[Rank]) -> ExitCause:
        causes: dict[int, ExitCause] = {}
        asked_to_stop = False
        first_failure_at = None
        while True:
            if self._signals.count(signal.SIGINT) > 1:
                return ExitCause(EXIT_INTERRUPTED, "Interrupted twice: stopped without saving.")
            for rank in ranks:
                if rank.rank not in causes and (cause := rank.cause()):
                    causes[rank.rank] = cause
            stopped = [cause for cause in causes.values() if cause.status == EXIT_STOPPED]
            failed = [cause for cause in causes.values() if cause.status not in (0, EXIT_STOPPED)]
            if first := next((cause for cause in failed if not cause.secondary), None):
                return first
            if all(rank.has_ended() and rank.rank in causes for rank in ranks):
                return next(iter(stopped + failed), ExitCause(0))
            if (self._signals or stopped) and not asked_to_stop:
                # Always SIGTERM: a terminal has sent its Ctrl-C to the ranks already, and a second would end them.
                for rank in ranks:
                    rank.send_signal(signal.SIGTERM)
                asked_to_stop = True
            if failed:
                first_failure_at = first_failure_at or time.monotonic()
                if time.monotonic() - first_failure_at > _FIRST_CAUSE_SECONDS:
                    return next(iter(stopped + failed))
            time.sleep(_POLL_SECONDS)


class SupervisorLink:
    """A rank's end of the connection to its supervisor."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        if sys.platform == "linux":  # this also ends a rank that is stopped, or stuck without releasing the GIL
            set_parent_death_signal = 1
            ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        threading.Thread(target=self._die_with_supervisor, name="instep-lifeline", daemon=True).start()

    @classmethod
    def inherited(cls) -> "SupervisorLink | None":
        descriptor = os.environ.pop(_LINK, None)
        return None if descriptor is None else cls(int(descriptor))

    def send(self, cause: ExitCause) -> None:
        self._socket.sendall(json.dumps(asdict(cause)).encode() + b"\n")

    def _die_with_supervisor(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        os._exit(EXIT_FAULT)

"""The fork server, which starts and ends a rank's tool workers.

It is forked from the rank, so it has the user's functions, even those of a notebook. When the rank ends, however that
happens, it ends the workers and what they have started.
"""

import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

from instep.errors import InstepError

_FAREWELL_SECONDS = 1.0
"""How long workers get to clean up when the rank has ended."""


class ForkServer:
    """Starts processes that each run `serve` on a connection. Neither starting nor killing one waits for it."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self._control, theirs = Pipe()
        self._numbers = count()
        with theirs:
            self._pid = _fork(partial(_run, theirs, serve), closing=self._control)

    def start(self) -> tuple[int, Connection]:
        """A new process's number, and the connection to it."""
        number, (ours, theirs) = next(self._numbers), Pipe()
        try:
            with theirs:
                self._control.send(("start", number))
                send_handle(self._control, theirs.fileno(), self._pid)
        except OSError as error:
            raise InstepError("The process that starts the tools' workers has been killed.") from error
        return number, ours

    def kill(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(("kill", number))

    def close(self) -> None:
        if not self._control.closed:
            with suppress(OSError):
                self._control.send(("close", 0))  # a later fork of this rank may hold the connection open
            self._control.close()
            os.waitpid(self._pid, 0)


def _run(control: Connection, serve: Callable[[Connection], None]) -> None:
    signal.set_wakeup_fd(-1)
    # A scheduler signals every process of a job, and the rank decides when to stop.
    _handle_stops(lambda *_: None)
    if torch := sys.modules.get("torch"):  # it would wait for threads that did not survive the fork
        torch.set_num_threads(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # standard output is for the command's results
    gc.freeze()  # a collection would copy every page that holds one of the rank's objects
    pids: dict[int, int] = {}
    try:
        while (message := control.recv())[0] != "close":
            verb, number = message
            if verb == "kill":
                _kill(pids.pop(number))
                continue
            with Connection(recv_handle(control)) as connection:
                os.set_inheritable(connection.fileno(), False)  # or a program that a tool starts would hide its end
                pids[number] = _fork(partial(_work, serve, connection), closing=control)
    finally:
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for pid in pids.values():
            while time.monotonic() < deadline and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                time.sleep(0.002)
            _kill(pid)


def _work(serve: Callable[[Connection], None], connection: Connection) -> None:
    # A tool that runs code in a process of its own ends that with SIGTERM, and then waits for it.
    os.register_at_fork(after_in_child=partial(_handle_stops, signal.SIG_DFL))
    serve(connection)


def _handle_stops(handler: Callable[..., None] | signal.Handlers) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(stop, handler)


def _fork(function: Callable[[], None], closing: Connection) -> int:
    """Run the function in a child that leads a process group, so that what it starts can be ended with it."""
    sys.stdout.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about the other threads
        pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            closing.close()
            function()
        finally:
            os._exit(0)
    return pid


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have its group yet
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)

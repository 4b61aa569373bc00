"""Reward functions, each in processes of its own, so that one that never returns can be ended."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from instep.distributed.world import World
from instep.engine.events import WaitEvent
from instep.engine.report import WorkDroppedError
from instep.errors import InputError
from instep.rl.rewards import worker as worker_script
from instep.rl.rewards.calling import Signature
from instep.rl.rewards.config import FunctionName, RewardsConfig, RewardTerm
from instep.text import counted, printable

Request = Mapping[str, Any]

_LOADING_SECONDS = 300.0
"""The least time that loading a function is given. Its imports may take far longer than a call."""
_HEARTBEAT_SECONDS = 0.25
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.5, 60.0
_LONGEST_RETRY_AFTER = 600.0


@dataclass(frozen=True)
class CallResult:
    """The outcome of one call of a reward function: a result, a time-out or an error."""

    result: Any = None
    """A reward for each reply, with NaN for None."""
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    timed_out: bool = False
    error: str | None = None
    """Completes "The reward function NAME ..."."""
    retry_after: float | None = None
    """The least seconds to wait before another try, if one could mend the error."""
    recovered_from: str | None = None
    """The error of an earlier try."""


class RewardFunction:
    """A reward function, with this rank's pool of worker processes. Every rank makes the same calls."""

    def __init__(
        self, term: RewardTerm, config: RewardsConfig, world: World, *, trains_on_host: bool, at_once: int | None = None
    ) -> None:
        """`at_once` is the most calls that run on all ranks together. By default each has --reward-workers."""
        self._term, self._world, self._retries = term, world, config.reward_retries
        # A fork that stayed would come to hold an old copy of every weight that training changes in host memory.
        self._forks_anew = isinstance(term.given, FunctionName) and trains_on_host
        at_once = at_once or config.reward_workers * world.size
        self._calling_ranks = min(at_once, world.size)
        own = len(range(world.rank, at_once, world.size))
        self._workers = [_Worker(term, config.reward_timeout) for _ in range(own)]

    def load(self) -> Signature:
        """Import the function, and refuse one that can't be."""
        if isinstance(self._term.given, FunctionName):
            return Signature(**worker_script.describe(self._term.given.function))
        worker = self._workers[0]
        worker.begin(None)
        while (loaded := worker.poll()) is None:
            wait([worker.connection], _HEARTBEAT_SECONDS)
        if error := next(filter(None, self._world.all_gather_object(loaded.error)), None):
            raise InputError(printable(f"Can't load the reward function {self._term.given}: it {error}."))
        return Signature(**loaded.result)

    def call(self, requests: Sequence[Request], step: int) -> list[CallResult]:
        """The result of each request, with the calls spread over the ranks. After an error, the rest are left undone.

        The ranks meet at each heartbeat. So none waits out a time limit for another, and all hear of a stop at once.
        """
        world, ranks = self._world, self._calling_ranks
        own = requests[world.rank :: ranks] if self._workers else ()
        results: dict[int, CallResult] = {}
        with closing(self._working(own, results)) as heartbeats:
            while True:
                next(heartbeats, None)
                failed = any(result.error for result in results.values())
                states = world.all_gather_object((len(results) == len(own), failed, self._is_dropped(step)))
                done, failures, drops = zip(*states, strict=True)
                if any(drops):
                    raise WorkDroppedError("The current rewards were dropped on request.")
                if all(done) or any(failures):
                    break
        by_rank = world.all_gather_object(results)
        return [by_rank[n % ranks].get(n // ranks, CallResult()) for n in range(len(requests))]

    def close(self) -> None:
        for worker in self._workers:
            worker.end()

    def _is_dropped(self, step: int) -> bool:
        try:
            self._world.hooks.emit(WaitEvent("wait", step))
        except WorkDroppedError:
            return True
        return False

    def _working(self, requests: Sequence[Request], results: dict[int, CallResult]) -> Generator[None, None, None]:
        """Fill `results`, and yield at each heartbeat. A back-off holds all new calls, as a rate limit does."""
        waiting = deque(range(len(requests)))
        running: dict[_Worker, int] = {}
        errors: list[list[str]] = [[] for _ in requests]
        held_until, heartbeat = 0.0, time.monotonic() + _HEARTBEAT_SECONDS
        try:
            while waiting or running:
                for worker in self._workers:
                    if waiting and worker not in running and time.monotonic() >= held_until:
                        running[worker] = waiting.popleft()
                        worker.begin(requests[running[worker]])
                wait([worker.connection for worker in running], max(0.0, heartbeat - time.monotonic()))
                for worker in list(running):
                    if (result := worker.poll()) is None:
                        continue
                    index = running.pop(worker)
                    if (delay := self._delay(result, len(errors[index]))) is None:
                        results[index] = _after(errors[index], result)
                        if result.error:
                            return
                    else:
                        errors[index].append(result.error or "")
                        waiting.appendleft(index)
                        held_until = max(held_until, time.monotonic() + delay)
                if time.monotonic() >= heartbeat:
                    yield
                    heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
        finally:
            for worker in self._workers:
                if worker in running or self._forks_anew:
                    worker.end()

    def _delay(self, result: CallResult, retries: int) -> float | None:
        """The seconds until the call is tried again, if it is."""
        if result.retry_after is None or result.retry_after > _LONGEST_RETRY_AFTER or retries >= self._retries:
            return None
        return max(result.retry_after, min(_FIRST_BACK_OFF * 2 ** min(retries, 20), _LONGEST_BACK_OFF))


def _after(errors: Sequence[str], result: CallResult) -> CallResult:
    """A call's last result, with what its earlier tries met."""
    if result.error and (result.retry_after or 0) > _LONGEST_RETRY_AFTER:
        return replace(result, error=f"{result.error}, and asked to wait {result.retry_after:,.0f} seconds")
    if result.error and errors:
        return replace(result, error=f"{result.error}, after {counted(len(errors), 'retry', 'retries')}")
    return replace(result, recovered_from=errors[0] if errors else None)


class _Worker:
    """A process that starts when it is needed. It leads a process group, so that what it starts ends with it."""

    def __init__(self, term: RewardTerm, timeout: float) -> None:
        self._term, self._timeout = term, timeout
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0
        self._deadline = 0.0
        self._is_loading = False
        self._after_loading: Request | None = None

    @property
    def connection(self) -> Connection:
        assert self._connection is not None
        return self._connection

    def begin(self, request: Request | None) -> None:
        """Start a call, after loading the function if need be. Without a request, only load it."""
        term = self._term
        if self._connection is None and isinstance(term.given, FunctionName):
            self._fork(term.given.function)
        self._is_loading = self._connection is None
        seconds = self._timeout
        if self._is_loading:
            self._spawn()
            self._after_loading, seconds = request, max(_LOADING_SECONDS, seconds)
            request = {"kind": term.kind, "target": term.target, "function": term.function, "path": sys.path}
        with suppress(OSError):  # `poll` finds that the process has ended
            self.connection.send_bytes(json.dumps({**(request or {}), "seconds": seconds}).encode())
        self._deadline = time.monotonic() + seconds

    def poll(self) -> CallResult | None:
        """The result of what was begun, or None if that is still running."""
        try:
            if self.connection.poll():
                result = CallResult(**json.loads(self.connection.recv_bytes()))
            elif time.monotonic() < self._deadline:
                return None
            else:
                self.end()
                slow_import = f"was still being imported after {max(_LOADING_SECONDS, self._timeout):g} seconds"
                return CallResult(error=slow_import) if self._is_loading else CallResult(timed_out=True)
        except (EOFError, OSError):
            is_late = time.monotonic() >= self._deadline and not self._is_loading  # it ended itself
            status = self.end()
            return (
                CallResult(timed_out=True) if is_late else CallResult(error=f"ended its process, with status {status}")
            )
        if self._is_loading and result.error:
            self.end()
        elif self._is_loading and self._after_loading is not None:
            self.begin(self._after_loading)
            return None
        return result

    def end(self) -> int | None:
        """Kill the process and its group. Gives its exit status, or None if there was no process."""
        if self._connection is None:
            return None
        for kill in (os.killpg, os.kill):  # a fork may not have its group yet
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        self._connection.close()
        self._connection = None
        return self._process.wait() if self._process else os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _spawn(self) -> None:
        """Start the worker script. -P keeps its folder off sys.path, where it would shadow a user's modules."""
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", worker_script.__file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._pid = self._process.pid

    def _fork(self, function: Callable[..., Any]) -> None:
        """Start the process by forking. A function from a script or a notebook can't be imported again."""
        ours, theirs = Pipe()
        sys.stdout.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about the other threads
            self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                signal.set_wakeup_fd(-1)
                ours.close()
                if torch := sys.modules.get("torch"):  # it would wait for threads that did not survive the fork
                    torch.set_num_threads(1)
                worker_script.serve(theirs, function)
            finally:
                os._exit(0)
        theirs.close()
        self._connection = ours

"""Users' reward functions, each in processes of its own, so that one that never returns can be ended."""

import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from instep.data.prompts import Prompt
from instep.rl.rewards import worker as worker_script
from instep.rl.rewards.config import FunctionName, RewardTerm

_LOADING_SECONDS = 300.0
"""The least time that loading a function is given. Its imports may take far longer than a call."""


@dataclass(frozen=True)
class CallResult:
    """The outcome of one call of a reward function: rewards, a time-out or an error."""

    rewards: list[float | None] | None = None
    timed_out: bool = False
    error: str | None = None
    """Completes "The reward function NAME ..."."""


class RewardFunction:
    """A user's reward function, with the pool of worker processes that run it."""

    def __init__(self, term: RewardTerm, *, timeout: float, workers: int) -> None:
        self._workers = [_Worker(term, timeout) for _ in range(workers)]

    def load(self) -> str | None:
        """What is wrong with the function, if anything can be seen before it is called."""
        return self._workers[0].load()

    def call(self, groups: Sequence[tuple[Prompt, Sequence[str]]]) -> list[CallResult]:
        """One call for each prompt's replies, so that what a call sees never depends on the number of processes."""
        idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)
        failed = False

        def call_one(group: tuple[Prompt, Sequence[str]]) -> CallResult:
            nonlocal failed
            worker = idle.get()
            try:
                result = CallResult() if failed else worker.call(*group)
            finally:
                idle.put(worker)
            failed |= result.error is not None
            return result

        try:
            if len(self._workers) == 1:
                return list(map(call_one, groups))
            with ThreadPoolExecutor(len(self._workers)) as threads:
                return list(threads.map(call_one, groups))
        finally:
            for worker in self._workers:
                worker.end_if_forked()

    def close(self) -> None:
        for worker in self._workers:
            worker.end()


class _Worker:
    """A process that starts when it is needed. It leads a process group, so that what it starts ends with it."""

    def __init__(self, term: RewardTerm, timeout: float) -> None:
        self._term, self._timeout = term, timeout
        self._inherited = term.given.function if isinstance(term.given, FunctionName) else None
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0

    def load(self) -> str | None:
        """Start the worker script and have it import the function. Gives what went wrong, if anything.

        Python's -P keeps the script's folder off sys.path, where config.py and model.py would shadow a user's modules.
        """
        if self._connection is not None or self._inherited is not None:
            return None
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", worker_script.__file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._pid = self._process.pid
        seconds = max(_LOADING_SECONDS, self._timeout)
        term = self._term
        request = {"kind": term.kind, "target": term.target, "function": term.function, "path": sys.path}
        result = self._ask(request, seconds)
        return f"was still being imported after {seconds:g} seconds" if result.timed_out else result.error

    def call(self, prompt: Prompt, replies: Sequence[str]) -> CallResult:
        if error := self.load():
            return CallResult(error=error)
        if self._connection is None and self._inherited is not None:
            self._fork(self._inherited)
        count = len(replies)
        request = {"prompts": [prompt.text] * count, "replies": list(replies), "rows": [prompt.row] * count}
        return self._ask(request, self._timeout)

    def end_if_forked(self) -> None:
        """End a forked process, which would come to hold an old copy of every weight that training changes."""
        if self._inherited is not None:
            self.end()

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

    def _ask(self, request: dict[str, Any], seconds: float) -> CallResult:
        assert self._connection is not None
        try:
            self._connection.send_bytes(json.dumps(request | {"seconds": seconds}).encode())
            if not self._connection.poll(seconds):
                self.end()
                return CallResult(timed_out=True)
            answer = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return CallResult(error=f"ended its process, with status {self.end()}")
        except BaseException:
            self.end()
            raise
        if "error" in answer:
            self.end()
        return CallResult(answer.get("result"), error=answer.get("error"))

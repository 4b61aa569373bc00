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
from instep.rl.rewards import worker as reward_worker
from instep.rl.rewards.config import FunctionName, RewardTerm

# Its imports may take far longer than a call.
_LOADING_SECONDS = 300.0


@dataclass(frozen=True)
class Called:
    """What came of one call."""

    rewards: list[float | None] | None = None
    timed_out: bool = False
    error: str | None = None
    """Completes "The reward function NAME ..."."""


class RewardFunction:
    def __init__(self, term: RewardTerm, *, timeout: float, workers: int) -> None:
        self._workers = [_Worker(term, timeout) for _ in range(workers)]

    def load(self) -> str | None:
        """What is wrong with the function, if anything can be seen before it is called."""
        return self._workers[0].load()

    def call(self, groups: Sequence[tuple[Prompt, Sequence[str]]]) -> list[Called]:
        """One call for each prompt's replies, so that what a call sees never depends on the number of processes."""
        idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)
        failed = False

        def call_one(group: tuple[Prompt, Sequence[str]]) -> Called:
            nonlocal failed
            worker = idle.get()
            try:
                called = Called() if failed else worker.call(*group)
            finally:
                idle.put(worker)
            failed |= called.error is not None
            return called

        try:
            if len(self._workers) == 1:
                return list(map(call_one, groups))
            with ThreadPoolExecutor(len(self._workers)) as threads:
                return list(threads.map(call_one, groups))
        finally:
            for worker in self._workers:
                worker.rest()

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
        if self._connection is not None or self._inherited is not None:
            return None
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", reward_worker.__file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._pid, term, seconds = self._process.pid, self._term, max(_LOADING_SECONDS, self._timeout)
        request = {"kind": term.kind, "target": term.target, "function": term.function, "path": sys.path}
        called = self._ask(request, seconds)
        return f"was still being imported after {seconds:g} seconds" if called.timed_out else called.error

    def call(self, prompt: Prompt, replies: Sequence[str]) -> Called:
        if error := self.load():
            return Called(error=error)
        if self._connection is None and self._inherited is not None:
            self._fork(self._inherited)
        count = len(replies)
        request = {"prompts": [prompt.text] * count, "replies": list(replies), "rows": [prompt.row] * count}
        return self._ask(request, self._timeout)

    def rest(self) -> None:
        """A fork that stayed would come to hold an old copy of every weight that training changes."""
        if self._inherited is not None:
            self.end()

    def end(self) -> int | None:
        """Gives the process's status."""
        if self._connection is None:
            return None
        for kill in (os.killpg, os.kill):  # a fork may not have its group yet
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        self._connection.close()
        self._connection = None
        return self._process.wait() if self._process else os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _fork(self, function: Callable[..., Any]) -> None:
        """A function from a script or a notebook can't be imported again, so the process inherits it."""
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
                reward_worker.serve(theirs, function)
            finally:
                os._exit(0)
        theirs.close()
        self._connection = ours

    def _ask(self, request: dict[str, Any], seconds: float) -> Called:
        assert self._connection is not None
        try:
            self._connection.send_bytes(json.dumps(request | {"seconds": seconds}).encode())
            if not self._connection.poll(seconds):
                self.end()
                return Called(timed_out=True)
            answer = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return Called(error=f"ended its process, with status {self.end()}")
        except BaseException:
            self.end()
            raise
        if "error" in answer:
            self.end()
        return Called(answer.get("result"), error=answer.get("error"))

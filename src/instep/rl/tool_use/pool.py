"""A rank's pool of tool workers. Nothing here waits for a tool, so the decoder goes on while they run."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, wait

from instep.rl.tool_use.forks import ForkServer
from instep.rl.tool_use.worker import Host, Request, Response, serve

_GRACE_SECONDS = 2.0
"""A worker interrupts a request that takes too long. If that has no effect for this long, it is killed."""


@dataclass(eq=False)
class Job:
    """A request, and in time its response."""

    request: Request
    response: Response | None = None

    @property
    def done(self) -> bool:
        return self.response is not None


@dataclass(eq=False)
class Lease:
    """A claim on one worker, which answers its jobs in order. An episode with an environment holds one throughout."""

    jobs: deque[Job] = field(default_factory=deque)
    released: bool = False
    """Whether the worker returns to the pool once the jobs are done."""
    lost: Response | None = None
    """How the worker ended, if it has. Every later job gets this."""

    def submit(self, request: Request) -> Job:
        job = Job(request, self.lost)
        if not job.done:
            self.jobs.append(job)
        return job


@dataclass(eq=False)
class _Worker:
    number: int
    connection: Connection
    is_busy: bool = False
    deadline: float = math.inf


class Pool:
    """Up to `size` worker processes, which start when they are needed and stay."""

    def __init__(self, host: Host, size: int) -> None:
        self._server, self._size = ForkServer(partial(serve, host=host)), size
        self._idle: list[_Worker] = []
        self._held: dict[Lease, _Worker] = {}
        self._waiting: deque[Lease] = deque()

    def lease(self) -> Lease:
        self._waiting.append(lease := Lease())
        return lease

    def submit(self, request: Request) -> Job:
        """A job for any worker."""
        lease = self.lease()
        lease.released = True
        return lease.submit(request)

    def poll(self, seconds: float) -> None:
        """Start the jobs that have a worker, and take the responses that have come. Waits this long for the first."""
        self._dispatch()
        busy = {worker.connection: lease for lease, worker in self._held.items() if worker.is_busy}
        if not busy:
            return
        ready = wait(list(busy), seconds)
        for connection, lease in busy.items():
            if connection in ready:
                self._receive(lease)
            elif time.monotonic() > self._held[lease].deadline:
                self._lose(lease, Response(seconds=lease.jobs[0].request.seconds, timed_out=True))
        self._dispatch()

    def cancel(self) -> None:
        """Drop all leases and their jobs."""
        self._waiting.clear()
        for worker in self._held.values():
            if worker.is_busy:
                self._kill(worker)
            else:
                self._idle.append(worker)
        self._held.clear()

    def close(self) -> None:
        self.cancel()
        while self._idle:
            self._idle.pop().connection.close()
        self._server.close()

    def _dispatch(self) -> None:
        for lease in [lease for lease in self._held if lease.released and not lease.jobs]:
            self._idle.append(self._held.pop(lease))
        while self._waiting and len(self._held) < self._size:
            self._held[self._waiting.popleft()] = self._idle.pop() if self._idle else _Worker(*self._server.start())
        for lease, worker in self._held.items():
            if lease.jobs and not worker.is_busy:
                worker.is_busy, worker.deadline = True, math.inf
                with suppress(OSError):  # `_receive` finds that it has ended
                    worker.connection.send(lease.jobs[0].request)

    def _receive(self, lease: Lease) -> None:
        worker = self._held[lease]
        try:
            while (response := worker.connection.recv()) is None:
                worker.deadline = time.monotonic() + lease.jobs[0].request.seconds + _GRACE_SECONDS
                if not worker.connection.poll():
                    return
        except (EOFError, OSError):
            self._lose(lease, Response(error="its process ended"))
            return
        if response.timed_out and lease.released:  # with no state to keep, all that the call started is ended too
            self._lose(lease, response)
        else:
            lease.jobs.popleft().response, worker.is_busy = response, False

    def _lose(self, lease: Lease, response: Response) -> None:
        self._kill(self._held.pop(lease))
        lease.lost = response
        while lease.jobs:
            lease.jobs.popleft().response = response

    def _kill(self, worker: _Worker) -> None:
        self._server.kill(worker.number)
        worker.connection.close()

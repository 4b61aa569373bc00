"""Asynchronous collectives: their handles, and the queue that runs them in the order they were called."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from instep.distributed.errors import MismatchError

T = TypeVar("T")


class Pending(Generic[T]):
    """The handle of an asynchronous call. Leave its tensors alone until `wait` has returned."""

    def __init__(self, future: Future[Any], finish: Callable[[], T]) -> None:
        """`future` is the part that runs in the background. `finish` waits for it, and does the rest."""
        self.future, self._finish = future, finish
        self._outcome: Future[T] = Future()
        self._lock = threading.RLock()  # Callbacks wait from the background thread.

    def wait(self) -> T:
        """Return what the blocking call would have returned, or raise what it would have raised."""
        with self._lock:
            if not self._outcome.done():
                fulfil(self._outcome, self._finish)
        return self._outcome.result()


def fulfil(future: Future[T], job: Callable[[], T]) -> None:
    """Run `job`, and put its result or its exception in `future`."""
    try:
        result = job()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


@dataclass
class _FailureScope:
    """The calls made until the caller learns of a failure.

    Those after the one that failed must not reach the other ranks: `mark_failed` takes the place of one call only, and
    after an error here they would be matched with the wrong call.
    """

    failure: Exception | None = None

    def run(self, job: Callable[[], T]) -> T:
        if self.failure is not None:
            raise self.failure
        try:
            return job()
        except MismatchError:
            raise  # It took one call from every rank.
        except Exception as error:
            self.failure = error
            raise


class AsyncQueue:
    """A group's queue of asynchronous collectives, and the background thread that runs them in order."""

    def __init__(self) -> None:
        self.in_use = False
        """Whether a blocking call must `flush` first."""
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[None] | None = None
        self._scope = _FailureScope()

    def submit(self, job: Callable[[], Any], *, inline: bool, then: Callable[[Any], T]) -> Pending[T]:
        """Run `job` after all earlier ones, `inline` or in the background. `wait` passes its result through `then`."""
        future: Future[Any] = Future()
        scope = self._scope
        inference = torch.is_inference_mode_enabled()
        self.in_use = True
        if inline or self.on_own_thread():
            self._drain()
            fulfil(future, lambda: scope.run(job))
        else:
            done: Future[None] = Future()  # Unlike `future`, it is set only after that one's callbacks have run.
            self._last = done

            def run() -> None:
                with torch.inference_mode(inference):
                    fulfil(future, lambda: scope.run(job))
                done.set_result(None)

            self._jobs.put(run)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="instep collectives", daemon=True)
                self._thread.start()

        def finish() -> T:
            error = future.exception()
            if error is not None and error is self._scope.failure:
                self._scope = _FailureScope()
            return then(future.result())

        return Pending(future, finish)

    def in_background(self, job: Callable[[], T]) -> Pending[T]:
        return self.submit(job, inline=False, then=lambda result: result)

    def flush(self) -> None:
        """Wait for all earlier calls, and raise the failure that one of them met if the caller hasn't seen it yet."""
        if self.on_own_thread():
            return
        self._drain()
        self.in_use = False
        if failure := self._scope.failure:
            self._scope = _FailureScope()
            raise failure

    def close(self) -> None:
        if self._thread is not None and not self.on_own_thread():
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def on_own_thread(self) -> bool:
        """True inside a job, or a callback such as a communication hook, whose collectives can't wait in the queue."""
        return threading.current_thread() is self._thread

    def _drain(self) -> None:
        if self._last is not None and not self.on_own_thread():
            wait([self._last])

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # Its tensors must not live until the next call.

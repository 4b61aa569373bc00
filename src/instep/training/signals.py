"""Turn a stop signal into a request that the loop honours at a safe place."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from instep.distributed.hooks import Event, Hooks
from instep.distributed.launch.supervisor import EXIT_INTERRUPTED, STOP_SIGNALS
from instep.engine.report import WorkDroppedError


class StopRequest:
    """Whether this rank has had a stop signal, and whether the step under way may be dropped for it."""

    def __init__(self) -> None:
        self.made = False
        self.may_drop = True
        """False while a step that has already updated is under way, which must then be finished."""
        self._interrupted = False

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._interrupted:
            if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # a prompt or a notebook has more to lose
                raise KeyboardInterrupt
            os._exit(EXIT_INTERRUPTED)
        self._interrupted |= number == signal.SIGINT
        self.made = True

    def _drop_work(self, event: Event) -> None:
        """Drop the step at its next micro-batch, since a whole step can take longer than a job scheduler waits."""
        if self.made and self.may_drop and event.phase in ("forward", "map", "wait"):
            raise WorkDroppedError


@contextmanager
def stop_requests(hooks: Hooks) -> Iterator[StopRequest]:
    """Catch the stop signals while inside. Only the main thread can, so on another the request is never made."""
    request = StopRequest()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request._on_signal) for number in numbers}
    try:
        with hooks.listening(Event, request._drop_work):
            yield request
    finally:
        for number, handler in previous.items():
            # Launchers repeat their signal, which must not interrupt a process that is on its way out.
            repeated = request.made and handler is signal.default_int_handler and number != signal.SIGINT
            signal.signal(number, signal.SIG_IGN if repeated else handler)

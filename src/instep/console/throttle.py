"""Throttled progress for a Python call, whose steps may take a millisecond."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from instep.console.progress import showing_progress
from instep.training.loop import Observer
from instep.training.run import metrics

_REDRAW_SECONDS, _NEW_LINE_SECONDS = 0.1, 5.0


class _Throttled:
    """An observer that forwards the first and the last step, evaluations, and now and then a step between."""

    def __init__(self, display: Observer) -> None:
        self._display = display
        self.sampled = getattr(display, "sampled", None)
        self._steps = 0
        self._next_at = 0.0

    def started(self, summary: Mapping[str, str], step: int, steps: int) -> None:
        self._steps = steps
        self._next_at = 0.0
        self._display.started(summary, step, steps)

    def stepped(self, line: Mapping[str, Any]) -> None:
        if time.monotonic() >= self._next_at or line["step"] == self._steps or metrics.evaluation(line):
            self._next_at = time.monotonic() + (_REDRAW_SECONDS if sys.stdout.isatty() else _NEW_LINE_SECONDS)
            self._display.stepped(line)


@contextmanager
def throttled_progress(unit: str, *, shown: bool) -> Iterator[Observer | None]:
    """A throttled progress display, or None if it is not `shown`."""
    if not shown:
        yield None
        return
    with showing_progress(unit) as display:
        yield _Throttled(display)

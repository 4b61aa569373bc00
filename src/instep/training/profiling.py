"""A torch profiler trace of a few steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.profiler

_TRACED_STEPS = 3


@contextmanager
def profiling(trace: Path | None, steps_left: int) -> Iterator[Callable[[], None]]:
    """Profile into the file `trace`, if there is one. Yields a function to call after each step.

    The first step is left out if there are others: it warms up.
    """
    if trace is None or steps_left < 1:
        yield lambda: None
        return
    trace.parent.mkdir(exist_ok=True)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=int(steps_left > 1), active=_TRACED_STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(trace)),
    ) as profiler:
        yield profiler.step

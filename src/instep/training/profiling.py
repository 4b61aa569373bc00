"""A torch profiler trace of a few steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.profiler

from instep.ledger import Ledger

_TRACED_STEPS = 3


@contextmanager
def profiling(ledger: Ledger, trace: str | None, steps_left: int) -> Iterator[Callable[[], None]]:
    """Profile into the output `trace`, if there is one. Yields a function to call after each step.

    The first step is left out if there are others: it warms up.
    """
    if trace is None or steps_left < 1:
        yield lambda: None
        return

    def save(profiler: torch.profiler.profile) -> None:
        with TemporaryDirectory(prefix="instep-") as scratch:
            profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
            ledger.write(trace, file.read_bytes())

    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=int(steps_left > 1), active=_TRACED_STEPS, repeat=1),
        on_trace_ready=save,
    ) as profiler:
        yield profiler.step

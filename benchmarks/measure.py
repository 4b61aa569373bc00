"""Time a command and watch its memory."""

import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

# Reading PSS walks a process's page tables, which takes time from the cores under test.
SAMPLE_SECONDS = 0.25
PSS_ON_GROWTH = 1.01


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    """The highest PSS, summed over the process and all its descendants."""
    stdout: str


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Measurement:
    """`env` is added to this process's environment. A command that fails raises, with its last words."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = psutil.Popen(words, env={**os.environ, **(env or {})}, stdout=stdout, stderr=stderr)
        peak = resident_at_peak = 0
        while (status := _wait(process)) is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                resident = sum(member.memory_info().rss for member in family)
                if resident > resident_at_peak * PSS_ON_GROWTH:
                    peak, resident_at_peak = max(peak, sum(map(_proportional_bytes, family))), resident
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if status != 0:
            raise RuntimeError(f"{' '.join(words)} ended with status {status}:\n{stderr.read()[-4000:]}")
        return Measurement(seconds, peak, stdout.read())


def spread(values: Sequence[float], digits: int) -> str:
    """The median, and the range if there is one."""
    extremes = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.{digits}f}{extremes}"


def _wait(process: psutil.Popen) -> int | None:
    try:
        return process.wait(SAMPLE_SECONDS)
    except psutil.TimeoutExpired:
        return None


def _proportional_bytes(process: psutil.Process) -> int:
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.uss)

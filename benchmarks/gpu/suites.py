"""The part `tests`: the tests that need a card, and the Triton kernels' tests on it."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.runner import Bench, Result, Row

_SUITES = ("tests/kernels", "tests/gpu")
_WORKERS = 6


def part(bench: Bench) -> Iterator[Row]:
    """A rehearsal only collects the tests, since CI runs them in its own way."""
    flags = ["--collect-only"] if bench.is_toy else ["--numprocesses", str(_WORKERS)]
    found = bench.measure("tests", _pytest, [*_SUITES, "-m", "not compiled", *flags], limit=460)
    yield Row(" and ".join(_SUITES), found[0]["summary"] if found else "see gpu.log", "all pass", bool(found))


def _pytest(arguments: list[str]) -> Iterator[Result]:
    """Each test's outcome reaches the log as it comes, so a run that is cut short still shows them."""
    command = [sys.executable, "-u", "-m", "pytest", "--verbose", "--tb=short", *arguments]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        summary = ""
        for line in process.stdout:
            print(line, end="", flush=True)
            summary = line.strip("=\n ") or summary
    if process.returncode:
        raise RuntimeError(summary)
    yield {"summary": summary}

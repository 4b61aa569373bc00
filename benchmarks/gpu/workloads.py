"""A training workload, and instep's side of it: the real recipe, which is left before it saves and exports."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import instep
from benchmarks.gpu.models import Shape, model_folder, write_rows
from benchmarks.gpu.runner import Bench, Result
from benchmarks.switches import switched_off
from instep.recipes.harness.run import run_recipe
from instep.recipes.registry import RECIPES

WARM_UP_STEPS, TIMED_STEPS = 2, 3
_TOY_LENGTH = 32

Line = Mapping[str, Any]


@dataclass(frozen=True)
class Workload:
    """A recipe on rows of one length, which need no padding."""

    name: str
    command: str
    shape: Shape
    length: int
    """The tokens of a row, or of each side of a pair."""
    batch_size: int
    lora_rank: int | None = None
    steps: int = WARM_UP_STEPS + TIMED_STEPS

    @property
    def tokens(self) -> int:
        """Of a step. A pair's prompt counts for both sides, whoever computes it."""
        return self.batch_size * self.length * (2 if self.command == "dpo" else 1)

    def sized_for(self, bench: Bench) -> "Workload":
        if not bench.is_toy:
            return self
        shape, batch_size = self.shape.sized_for(bench), min(self.batch_size, 2)
        return replace(self, shape=shape, length=_TOY_LENGTH, batch_size=batch_size, steps=min(self.steps, 3))

    def settings(self, bench: Bench) -> dict[str, Any]:
        """Those of instep's command, which leave all that decides its speed on the default."""
        count, pairs = self.steps * self.batch_size, self.command == "dpo"
        file = bench.scratch / f"{self.command}-{count}x{self.length}.jsonl"
        return {
            "model": str(model_folder(bench, self.shape)),
            "data": str(write_rows(file, count, self.length, pairs=pairs)),
            "device": bench.device,
            "max_length": self.length,
            "batch_size": self.batch_size,
            "steps": self.steps,
            "eval_share": 0,
            **({"lora_rank": self.lora_rank, "merge": False} if self.lora_rank else {}),
        }

    def speed(self, seconds: list[float]) -> float:
        """Tokens a second, from each step's time."""
        return self.tokens / statistics.median(seconds[WARM_UP_STEPS:] or seconds[-1:])


def measure_recipe(
    bench: Bench, name: str, workload: Workload, off: Iterable[str] = (), *, limit: float, **changes: Any
) -> Result:
    """The speed, MFU and peak memory of the workload with some settings changed. Empty if the run failed."""
    settings = workload.settings(bench) | changes
    return next(iter(bench.measure(name, _timed, workload, settings, tuple(off), limit=limit)), {})


def _timed(workload: Workload, settings: dict[str, Any], off: tuple[str, ...]) -> Iterator[Result]:
    lines = train(workload.command, settings, off)
    if {line["tokens"] for line in lines} != {workload.tokens}:
        raise ValueError(f"A step had {lines[0]['tokens']} tokens instead of {workload.tokens}.")
    timed = lines[WARM_UP_STEPS:] or lines[-1:]
    yield {
        "tokens_per_second": round(workload.speed([line["seconds"] for line in lines])),
        "mfu": statistics.median(line["mfu"] for line in timed) if "mfu" in timed[0] else None,
        "peak_gb": lines[-1]["peak_memory"] / 1e9,
        **{key: [line[key] for line in lines] for key in ("seconds", "retries", "loss")},
    }


def train(
    command: str, settings: Mapping[str, Any], off: Iterable[str] = (), stepped: Callable[[Line], object] = id
) -> list[Line]:
    """The metrics of a run's steps, with the fast paths named in `off` switched off."""
    observer = _Observer(stepped)
    with (
        tempfile.TemporaryDirectory(dir=Path(settings["model"]).parent) as out,
        instep.start(settings["device"], max_memory=settings.get("max_memory")) as world,
        switched_off(world.accelerator, off),
        suppress(_LastStep),
    ):
        world.accelerator.tune()
        run_recipe(command, RECIPES[command].config_class()(**settings, out=out), world, observer)
    return observer.lines


class _LastStep(Exception):
    """Ends a run before its checkpoint and export, which would take longer than its steps."""


class _Observer:
    def __init__(self, stepped: Callable[[Line], object]) -> None:
        self.lines: list[Line] = []
        self._stepped, self._steps, self._last_end = stepped, 0, 0.0

    def started(self, summary: Mapping[str, str], step: int, steps: int) -> None:
        self._steps = steps
        print(*(f"{name}: {value}" for name, value in summary.items()), sep="\n", file=sys.stderr, flush=True)

    def stepped(self, line: Line) -> None:
        """A step's time is taken from the end of the one before, since an update may still run when its step ends."""
        seconds = round(time.perf_counter() - self._last_end, 4) if self.lines else line["seconds"]
        share = {"mfu": line["mfu"] * line["seconds"] / seconds} if "mfu" in line else {}
        self.lines.append({**line, "seconds": seconds, **share})
        self._stepped(line)
        self._last_end = time.perf_counter()
        if line["step"] == self._steps:
            raise _LastStep

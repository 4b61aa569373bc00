"""What a report reads from a run's folder. The job may still be writing there."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.training.run import metrics
from instep.training.run.folder import RunFolder
from instep.training.run.record import RunRecord
from instep.workflows.pipeline.folder import REPLIES

Curve = list[tuple[int, float]]
_START_KEYS = {"after_step", "time", "processes"}
_STAGE_ORDER = ("sft", "reward")


@dataclass(frozen=True)
class RunHistory:
    """What a run has recorded so far: its settings, status, metrics and sample replies."""

    name: str
    record: RunRecord
    finished: bool
    starts: list[dict[str, Any]]
    """When and on what hardware it began, and each time that it resumed."""
    lines: list[metrics.Line]
    curves: dict[str, Curve]
    samples: list[dict[str, Any]]

    def total(self, metric: str) -> float:
        return sum(value for _, value in self.curves.get(metric, []))


def read_runs(names: Sequence[str]) -> list[RunHistory]:
    """The runs in those folders. A folder of runs, such as a pipeline's, stands for the runs in it."""
    folders = list({run.path.resolve(): run for name in names for run in _runs_in(name)}.values())
    paths = [Path(os.path.abspath(run.path)) for run in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [_read(run, str(path.relative_to(shared))) for run, path in zip(folders, paths, strict=True)]


def _runs_in(name: str) -> list[RunFolder]:
    folder = RunFolder(name)
    inside = [RunFolder(path) for path in sorted(folder.path.glob("*/"), key=_stage_first)]
    if folder.read_record() is not None and folder.metrics.exists():
        return [folder]
    if runs := [run for run in inside if run.read_record() is not None]:
        return runs
    folder.require_record()
    return [folder]


def _stage_first(path: Path) -> tuple[int, str]:
    return _STAGE_ORDER.index(path.name) if path.name in _STAGE_ORDER else len(_STAGE_ORDER), path.name


def _read(run: RunFolder, name: str) -> RunHistory:
    lines = metrics.read(run.metrics)
    curves = defaultdict(list)
    for line in lines:
        for step, numbers in metrics.numbers_by_step(line).items():
            for metric, value in numbers.items():
                curves[metric].append((step, value))
            for unit in ("tokens", "rows"):
                if unit in numbers and numbers.get("seconds"):
                    curves[f"{unit} a second"].append((step, numbers[unit] / numbers["seconds"]))
    samples = read_samples(run.samples) if run.samples.exists() else []
    status = run.read_status()
    starts = [start for start in status.get("starts", []) if isinstance(start, dict) and start.keys() >= _START_KEYS]
    finished = status.get("finished") is not None
    return RunHistory(name, run.require_record(), finished, starts, lines, dict(curves), samples)


def comparisons_in(names: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """The replies that pipelines' closing comparisons have left, by file."""
    paths = [Path(name).expanduser() / REPLIES for name in names]
    found = {str(path): read_samples(path) for path in paths if path.is_file()}
    return {name: samples for name, samples in found.items() if samples}


def read_samples(path: Path) -> list[dict[str, Any]]:
    """The lines that hold a reply, as reinforcement runs and `instep compare --out` write them."""
    try:
        texts = path.read_text(encoding="utf-8", errors="replace").split("\n")
    except OSError as error:
        raise InputError(f"Can't read the replies in {path}: {error.strerror}.") from error
    samples = []
    for text in texts:
        with suppress(ValueError):
            if isinstance(sample := json.loads(text), dict) and sample.keys() >= {"prompt", "reply"}:
                samples.append(sample)
    return samples

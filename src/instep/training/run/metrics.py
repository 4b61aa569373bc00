"""metrics.jsonl: one line a step, with no gap or repeat after a resume."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from instep.notices import notice
from instep.text import counted
from instep.training.run.folder import RunFolder

Line = dict[str, Any]
BEFORE_TRAINING = "eval_start_"
"""The first line also holds the evaluation that came before it, under names that start like this."""


def append(path: Path, line: Mapping[str, Any]) -> None:
    """Add a step's line. JSON has no NaN or infinity, so they are written as null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def read(path: Path) -> list[Line]:
    """The file's whole lines. A kill, or a job that is still writing, may have left half of one at the end."""
    content = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    lines = []
    for text in content.split("\n"):
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if isinstance(line["step"], int):
                lines.append(line)
    return lines


def evaluation(line: Mapping[str, Any]) -> dict[str, Any]:
    """What was measured on held-out rows after this line's step, by names without `eval_`."""
    names = [name for name in line if name.startswith("eval_") and not name.startswith(BEFORE_TRAINING)]
    return {name.removeprefix("eval_"): line[name] for name in names}


def numbers_by_step(line: Mapping[str, Any]) -> dict[int, dict[str, float]]:
    """A line as points of curves. The evaluation before training becomes step 0 of its metric."""
    points: dict[int, dict[str, float]] = {}
    for name, value in line.items():
        if name != "step" and isinstance(value, int | float) and math.isfinite(value):
            step = 0 if name.startswith(BEFORE_TRAINING) else line["step"]
            points.setdefault(step, {})[name.replace(BEFORE_TRAINING, "eval_", 1)] = value
    return dict(sorted(points.items()))


def rewind(run: RunFolder, step: int, source: RunFolder | None = None) -> None:
    """Leave only the lines up to `step`: the run's own on a resume, or those of `source` for a branch."""
    lines = [line for line in read((source or run).metrics) if 0 < line["step"] <= step]
    run.ledger.write(run.metrics.name, "".join(json.dumps(line) + "\n" for line in lines).encode(), growing=True)


def report_gaps(path: Path, step: int) -> None:
    """Give a notice if any line up to `step` is lost."""
    if lost := sorted(set(range(1, step + 1)) - {line["step"] for line in read(path)}):
        notice(
            f"{path} has lost the lines of {counted(len(lost), 'step')}, from step {lost[0]} to {lost[-1]}, "
            "which can't be restored. The weights are not affected."
        )

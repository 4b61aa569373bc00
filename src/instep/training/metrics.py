"""metrics.jsonl: one line a step, with no gap or repeat after a resume."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instep import files

Line = dict[str, Any]


def append(path: Path, line: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def lines_until(path: Path, step: int) -> str:
    """The lines up to that step. A kill may have left half a line after them."""
    kept = []
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []:
        try:
            if json.loads(text)["step"] <= step:
                kept.append(text + "\n")
        except (ValueError, KeyError, TypeError):
            continue
    return "".join(kept)


def rewind(path: Path, step: int) -> None:
    files.write_text(path, lines_until(path, step))

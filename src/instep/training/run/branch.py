"""`--from RUN@STEP`: the run that a branch starts from. Needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instep.errors import InputError


def split_branch_point(text: str) -> tuple[str, str]:
    """The run and the step of `RUN@STEP`."""
    run, _, step = text.rpartition("@")
    if not run:
        raise InputError(f"--from takes a run and a step, as in runs/sft@100 or runs/sft@best, not {text!r}.")
    return run, step


def branched_config(settings: Mapping[str, Any]) -> Path | None:
    """The config.yaml of the run that `--from` names, which gives a branch its defaults."""
    if not settings.get("from_"):
        return None
    run, _ = split_branch_point(settings["from_"])
    if not (file := Path(run).expanduser() / "config.yaml").is_file():
        raise InputError(f"--from names {run}, which is not a run folder.")
    return file

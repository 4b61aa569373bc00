"""Write a model from any checkpoint of a run, also while its job is running."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from instep.devices.contract import DTYPES
from instep.errors import InputError
from instep.files import require_utf8
from instep.recipes.export.gap import Gap
from instep.recipes.export.writing import ExportOptions
from instep.recipes.harness.export import export_checkpoint
from instep.training.run.folder import RunFolder


def export(
    run_path: str,
    which: str | None,
    *,
    out: str | None,
    model: str | None,
    merge: bool = True,
    average: bool = False,
    dtype: str | None = None,
    check: bool = True,
    merge_into: str | None = None,
    measured: Callable[[Mapping[str, Gap]], object] = lambda gaps: None,
) -> tuple[int, Path]:
    """Export a checkpoint, and return its step and the folder that was written. `measured` is given its gaps."""
    run = RunFolder(run_path)
    if run.require_record().command == "fit":
        raise InputError(f"The run in {run.path} was made by instep.fit, whose model only your own code can build.")
    step = run.find_step(which)
    name = f"step-{step}-average" if average else f"step-{step}"
    target = Path(out).expanduser().absolute() if out else run.path / "exports" / name
    require_utf8(target)
    if out and target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{out} already holds something, which an export would replace. Name a new or empty folder.")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if os.path.lexists(folder))).close()
    except OSError as error:
        raise InputError(f"Can't export to {target}: {error.strerror}. Name another folder with --out.") from error
    if not out and not run.ledger.knows(f"exports/{name}") and (earlier := run.files_of(f"exports/{name}")):
        run.ledger.adopt(f"exports/{name}", earlier)
    options = ExportOptions(dtype=DTYPES[dtype] if dtype else None, check=check, merge_into=merge_into)
    measured(export_checkpoint(run, step, target, options, model=model, merge=merge, average=average))
    return step, target

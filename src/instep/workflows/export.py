"""Write a model from any checkpoint of a run, also while its job is running."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from instep.devices.contract import DTYPES
from instep.distributed.divided import alone
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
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
    world: World | None = None,
) -> tuple[int, Path]:
    """Export a checkpoint, and return its step and the folder that was written. `measured` is given its gaps.

    With a `world`, all its ranks call it, and divide the work.
    """
    run = RunFolder(run_path)
    options = ExportOptions(dtype=DTYPES[dtype] if dtype else None, check=check, merge_into=merge_into)
    with nullcontext(world) if world else alone() as ranks:
        step = on_rank_zero(ranks, partial(_find_step, run, which))
        name = f"step-{step}-average" if average else f"step-{step}"
        target = Path(out).expanduser().absolute() if out else run.path / "exports" / name
        on_rank_zero(ranks, partial(_prepare_target, run, target, out))
        measured(export_checkpoint(run, step, target, options, ranks, model=model, merge=merge, average=average))
    return step, target


def _find_step(run: RunFolder, which: str | None) -> int:
    if run.require_record().command == "fit":
        raise InputError(f"The run in {run.path} was made by instep.fit, whose model only your own code can build.")
    return run.find_step(which)


def _prepare_target(run: RunFolder, target: Path, out: str | None) -> None:
    require_utf8(target)
    if out and target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{out} already holds something, which an export would replace. Name a new or empty folder.")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if os.path.lexists(folder))).close()
    except OSError as error:
        raise InputError(f"Can't export to {target}: {error.strerror}. Name another folder with --out.") from error
    name = f"exports/{target.name}"
    if not out and not run.ledger.knows(name) and (earlier := run.files_of(name)):
        run.ledger.adopt(name, earlier)

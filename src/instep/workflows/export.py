"""Write a model from any checkpoint of a run, also while its job is running."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from instep import ledger
from instep.devices.contract import DTYPES
from instep.distributed.divided import alone
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError, InstepError
from instep.files import require_utf8, staging
from instep.lm.record import ModelFindings, Prompting
from instep.model_source import ModelSource
from instep.recipes.export.gap import Gap
from instep.recipes.export.gguf.modelfile import is_quotable
from instep.recipes.export.gguf.writing import GgufExport, modelfile_of
from instep.recipes.export.hub import Repository
from instep.recipes.export.sample import Sample
from instep.recipes.export.writing import ExportOptions
from instep.recipes.harness.export import export_checkpoint
from instep.recipes.harness.model_spec import unchanged_source
from instep.training.run.folder import RunFolder
from instep.workflows.export_config import ExportConfig


@dataclass(frozen=True)
class Exported:
    """The result of an export."""

    step: int
    path: Path
    """The folder, or the GGUF file."""
    gaps: Mapping[str, Gap]
    """How far each part is from the trained model."""
    url: str | None = None
    """The repository that it was pushed to."""


def run_export(
    config: ExportConfig, world: World | None, on_written: Callable[[Exported], object] = lambda exported: None
) -> Exported:
    """Export and push as the config says. Rank 0 calls `on_written` between the two, since a push may fail."""
    repositories: list[Repository] = []  # on rank 0
    gaps: dict[str, Gap] = {}
    options: dict[str, Any] = {name: getattr(config, name) for name in ("model", "average", "check", "merge_into")}
    options |= {"out": config.out, "measured": gaps.update}

    def write_gguf() -> tuple[int, list[Path], dict[str, Gap]]:
        kind = config.gguf_type or "f16"
        return *export_gguf(config.run, config.step, kind=kind, converter=config.converter, **options), gaps

    def push() -> str:
        files = {each.name: each for each in paths} if config.format == "gguf" else exported_files(config.run, paths[0])
        return repositories[0].push(files, f"Upload the export of step {step}")

    with nullcontext(world) if world else alone() as ranks:
        if (name := config.push_to_hub) is not None:
            on_rank_zero(ranks, lambda: repositories.append(Repository(name, public=config.public)))
        if config.format == "gguf":
            step, paths, gaps = on_rank_zero(ranks, write_gguf)
        else:
            step, *paths = export(
                config.run, config.step, merge=config.merge, dtype=config.dtype, world=ranks, **options
            )
        exported = Exported(step, paths[0], gaps)
        if ranks.rank == 0:
            on_written(exported)
        return exported if name is None else replace(exported, url=on_rank_zero(ranks, push))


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


def export_gguf(
    run_path: str,
    which: str | None,
    *,
    out: str,
    kind: str = "f16",
    converter: str | None = None,
    model: str | None = None,
    measured: Callable[[Mapping[str, Gap]], object] = lambda gaps: None,
    **options: Any,
) -> tuple[int, list[Path]]:
    """Export a checkpoint as GGUF, and return its step, the file and its Modelfile. `options` are those of `export`.

    The model goes through a temporary transformers folder in fp32, so that its weights are rounded only once.
    """
    run, target = RunFolder(run_path), Path(out).expanduser().absolute()
    record = run.require_record()
    # The step of the run's own model, which is what `instep verify` holds a server against.
    step = _find_step(run, which or ("best" if record.settings.get("keep_best") else None))
    found, written = record.findings_as(ModelFindings), [target, modelfile_of(target)]
    if found.head != "lm":
        raise InputError(f"The run in {run.path} made a reward model, and --format gguf is for models that write text.")
    _prepare_files(written)
    if problem := run.tokenizer_damage():
        raise InputError(f"Can't write GGUF without the run's tokenizer: {problem}. Training again writes it anew.")
    gguf = GgufExport(
        unchanged_source(record, model, flag="--model"),
        ModelSource(run_path, str(run.tokenizer)),
        replace(record.settings_as(Prompting), date=found.date),
        found.stop_ids,
        Path(converter).expanduser() if converter else None,
    )
    gaps: dict[str, Gap] = {}
    try:
        with staging(target) as staged:
            folder, file = staged / "transformers" / "model", staged / "files" / target.name
            export(run_path, str(step), out=str(folder), model=model, dtype="fp32", measured=gaps.update, **options)
            whole = ModelSource(run_path, str(folder))
            file.parent.mkdir()
            gguf.write(whole, file, kind)
            gap = gguf.gap(whole, gaps["model"], file, kind, Sample.read(run)) if gaps else None
            ledger.place(file.parent, target.parent)
    except OSError as error:
        raise InstepError(f"Could not write {target}: {error.strerror or error}. The checkpoint is whole.") from error
    measured({"file": gap} if gap else {})
    return step, written


def exported_files(run_path: str, folder: Path) -> dict[str, Path]:
    """The files of a folder that `export` has just written, by their names in it. The user's own are left out."""
    run = RunFolder(run_path)
    paths = run.ledger.paths(name) if (name := run.export_name(folder)) else folder.rglob("*")
    root = run.path / name if name else folder
    return {path.relative_to(root).as_posix(): path for path in sorted(paths) if path.is_file()}


def _prepare_files(paths: list[Path]) -> None:
    for path in paths:
        require_utf8(path)
        if os.path.lexists(path):
            raise InputError(f"{path} is already there, and an export replaces nothing. Name a new file with --out.")
    if not is_quotable(paths[0].name):
        raise InputError(f"A Modelfile can't name the file {paths[0].name!r}. Give --out a plainer name.")
    _require_writable(paths[0])


def _require_writable(target: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if os.path.lexists(folder))).close()
    except OSError as error:
        raise InputError(f"Can't export to {target}: {error.strerror}. Name another folder with --out.") from error


def _find_step(run: RunFolder, which: str | None) -> int:
    if run.require_record().command == "fit":
        raise InputError(f"The run in {run.path} was made by instep.fit, whose model only your own code can build.")
    return run.find_step(which)


def _prepare_target(run: RunFolder, target: Path, out: str | None) -> None:
    require_utf8(target)
    if out and target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{out} already holds something, which an export would replace. Name a new or empty folder.")
    _require_writable(target)
    name = f"exports/{target.name}"
    if not out and not run.ledger.knows(name) and (earlier := run.files_of(name)):
        run.ledger.adopt(name, earlier)

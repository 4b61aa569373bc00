"""A pipeline's folder: the shares of its data, a run for each stage, and the comparison. For rank 0 only."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from instep import files
from instep.data.prompts import Prompt, prompts_in
from instep.data.schema.columns import ColumnMap
from instep.data.schema.messages import Conversation
from instep.data.schema.raw_row import as_json
from instep.data.sources import find_source
from instep.data.splits import HELD_OUT, write_splits
from instep.distributed.launch import environment
from instep.errors import InputError
from instep.ledger import Ledger, staging
from instep.notices import notice
from instep.training.run.folder import RunFolder, first_named, visible_names
from instep.training.run.lock import locked
from instep.workflows.compare.results import Answer, Comparison
from instep.workflows.pipeline.config import STAGES, PipelineConfig

_RECORD = "pipeline.json"
"""The ledger's entry for it marks a folder as a pipeline's."""
_RECORD_TYPES: dict[str, Any] = {"division": dict | None, "trained_on": dict | None, "rows": dict, "launch": list | str}
_LINKS = ("model", "adapter")
DATA, REPLIES, FIGURES = "data", "comparison.jsonl", "comparison.json"


@dataclass(frozen=True)
class Plan:
    """What a command will do to its folder, once all its input has been checked."""

    division: dict[str, Any]
    """All that decides which rows each stage gets."""
    rows: dict[str, int]
    """The number of rows in each share."""
    staged: Path | None
    """The hidden folder with the new shares, unless those in `data` will do. Relative, as hosts may mount it apart."""
    discarded: list[str]
    """The stages whose work is deleted. A restart after a fault deletes nothing that the attempt before it did."""


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock the folder against other jobs, or refuse it if it is neither empty nor a pipeline's."""
    refusal = f"--out {folder} is not a pipeline's folder, and was left as it is. Name a new or empty one."
    if folder.is_file():
        raise InputError(refusal)
    with locked(folder):
        if visible_names(folder) and not Ledger(folder).knows(_RECORD) and not _released_outputs(folder):
            raise InputError(refusal)
        yield


@contextmanager
def planning(config: PipelineConfig) -> Iterator[Plan]:
    """Divide the data, and change nothing that is in the folder: new shares wait in a hidden one for `begin`."""
    folder = config.folder
    sources = [find_source(name) for name in config.data]
    if any(file.resolve().is_relative_to(folder.resolve()) for source in sources for file in source.files):
        raise InputError(f"--data lies in --out {folder}, where the pipeline writes its shares. Move one of them.")
    held_out_share = 0 if config.eval_data else config.eval_share
    division: dict[str, Any] = {
        "--data": [source.digest for source in sources],
        "--split or the stages": config.shares,
        "--eval-share or --eval-data": held_out_share,
        "--seed": config.seed,
        "--columns": config.columns,
        "--skip-bad-rows": config.skip_bad_rows,
    }
    recoded = [find_source(name) for name in config.eval_data] if config.encoding else []
    if config.encoding:  # a record without these keys is of a pipeline without the flag
        division |= {"--encoding": config.encoding, "--eval-data": [source.digest for source in recoded]}
    record = _read_record(folder)
    discarded = [] if environment.is_restart_of(record.get("launch")) else config.discarded
    kept = any(RunFolder(folder / name).has_work() for name in STAGES if name not in discarded)
    before = record.get("trained_on") or division
    if ColumnMap.parse(config.columns).without_waivers() == ColumnMap.parse(before.get("--columns", {})):
        before = before | {"--columns": config.columns}  # Each stage decides whether that changes its rows.
    changed = [name for name in division | before if before.get(name) != division.get(name)]
    if kept and sources and changed:
        raise InputError(
            f"{folder} holds a pipeline whose data was divided otherwise: {changed[0]} has changed. "
            "Name another --out, or pass --start-over to delete what it has trained."
        )
    will_do = not config.shares or (record.get("division") == division and "rows" in record and _has_shares(folder))
    _refuse_own_files_as_input(config, discarded, replaces_shares=not will_do)
    if will_do:
        yield Plan(division, record["rows"] if config.shares else {}, None, discarded)
        return
    with ExitStack() as stack:
        with _writing(folder):
            staged = stack.enter_context(staging(folder / DATA))
            options: dict[str, Any] = {"encoding": config.encoding, "skip_bad_rows": config.skip_bad_rows}
            options["pairs"] = bool(config.shares.keys() & {"reward", "dpo"})
            read = partial(prompts_in, sources, config.columns, **options)
            rows = write_splits(read, staged, config.shares, held_out_share=held_out_share, seed=config.seed)
            # Shares are UTF-8, and a stage reads all its files in one encoding.
            if recoded:
                lines = [as_json(prompt.row) + "\n" for prompt in prompts_in(recoded, config.columns, **options)]
                files.write_text(staged / f"{HELD_OUT}.jsonl", "".join(lines))
                rows[HELD_OUT] = len(lines)
        yield Plan(division, rows, Path(os.path.relpath(staged.resolve(), folder.resolve())), discarded)


def _has_shares(folder: Path) -> bool:
    ledger = Ledger(folder)
    return not ledger.changed(DATA) if ledger.knows(DATA) else DATA in _released_outputs(folder)


def _refuse_own_files_as_input(config: PipelineConfig, discarded: list[str], *, replaces_shares: bool) -> None:
    folder = config.folder
    doomed = [folder / REPLIES, *(path for name in discarded for path in RunFolder(folder / name).own_files())]
    if replaces_shares:
        doomed += [folder / DATA / f"{name}.jsonl" for name in (*STAGES, HELD_OUT)]
    doomed = [path for path in doomed if path.exists()]
    remade = [folder / stage / name for stage in config.stages for name in _LINKS]  # one stage may name another's model
    sections = {name: getattr(config, name) for name in (*STAGES, "compare")}
    given = {f"--{name} {key}": value for name, section in sections.items() for key, value in section.items()}
    for setting, value in (given | {"--eval-data": config.eval_data}).items():
        if path := first_named(value, doomed, remade):
            raise InputError(f"{setting} names {path}, which the pipeline would replace. Copy it elsewhere first.")


def begin(config: PipelineConfig, plan: Plan) -> None:
    """Carry the plan out: delete the work that it discards, put its shares in place, and record how they were made."""
    folder, ledger = config.folder, Ledger(config.folder)
    record = _read_record(folder)
    with _writing(folder), ExitStack() as claims:
        runs = {name: RunFolder(folder / name) for name in STAGES}
        for name, run in runs.items():  # all of them first, since a job that is still at work on one needs the others
            if run.is_run() or (name in config.stages and os.path.lexists(run.path)):
                claims.enter_context(run.claimed())
        for name, paths in _released_outputs(folder).items():
            ledger.adopt(name, paths)
        if plan.discarded:
            for name in (FIGURES, REPLIES):
                ledger.remove(name)
            _unlink_models(folder)
            for name in reversed(plan.discarded):
                if runs[name].is_run():
                    runs[name].clear()
            record["launch"] = environment.launch_ids()
        if plan.staged:
            _write_record(folder, record | {"division": None})
            ledger.install(DATA, folder / plan.staged)
        final = record | {"division": plan.division, "rows": plan.rows, "trained_on": plan.division}
        if final != _read_record(folder):
            _write_record(folder, final)
        files.remove_leftovers(folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't set the pipeline up in {folder}: {error.strerror}.") from error


def _read_record(folder: Path) -> dict[str, Any]:
    """The content of pipeline.json, or nothing if it is missing or damaged. Each stage still checks its own data."""
    with suppress(OSError, ValueError):
        record = json.loads((folder / _RECORD).read_bytes())
        if isinstance(record, dict) and all(isinstance(record[key], _RECORD_TYPES.get(key, ())) for key in record):
            return record
    return {}


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    Ledger(folder).write(_RECORD, json.dumps(record).encode())


def _released_outputs(folder: Path) -> dict[str, list[Path]]:
    """The files of a pipeline of release 0.1.0, which kept no ledger, with its record last. Empty for any other folder.

    A record alone may be a copy, so a stage must have run there, or the shares must be those that it counts.
    """
    if Ledger(folder).knows(_RECORD) or "division" not in (record := _read_record(folder)):
        return {}
    found = {}
    shares = {folder / DATA / f"{name}.jsonl": rows for name, rows in record.get("rows", {}).items()}
    if shares and all(path.parent == folder / DATA and _count_lines(path) == rows for path, rows in shares.items()):
        found[DATA] = list(shares)
    if not found and record != {"division": None} and not any(RunFolder(folder / name).is_run() for name in STAGES):
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        if saved_comparison(folder, json.loads((folder / FIGURES).read_bytes())["made_from"]):
            found |= {name: [folder / name] for name in (FIGURES, REPLIES)}
    return found | {_RECORD: [folder / _RECORD]}


def _count_lines(path: Path) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        return sum(1 for _ in file)
    return None


def _unlink_models(folder: Path) -> None:
    """Delete the links that `link_model` makes, and no other."""
    for name in _LINKS:
        if (folder / name).is_symlink() and (folder / name).readlink() in [Path(stage, name) for stage in STAGES]:
            (folder / name).unlink()


def link_model(folder: Path, model: Path) -> None:
    """Link the final model into the pipeline's folder, so that the folder will do wherever a model is expected."""
    with suppress(OSError):  # some file systems have no links, and the stage's own folder always works
        _unlink_models(folder)
        if taken := [name for name in _LINKS if os.path.lexists(folder / name)]:
            notice(f"{folder / taken[0]} is your own, and not this pipeline's model. That is in {model}.")
        (folder / model.name).symlink_to(model.relative_to(folder))


def save_comparison(folder: Path, comparison: Comparison, made_from: Any) -> None:
    """Write the figures beside the replies, which `compare` has written."""
    figures = json.dumps({**comparison.summary(), "made_from": made_from}, indent=2) + "\n"
    Ledger(folder).write(FIGURES, figures.encode())


def saved_comparison(folder: Path, made_from: Any) -> Comparison | None:
    """The comparison that was saved, if it is of the same models and settings."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        figures = json.loads((folder / FIGURES).read_text(encoding="utf-8"))
        if figures["made_from"] != made_from or Ledger(folder).changed(REPLIES):
            return None
        models = [stats["model"] for stats in figures["models"]]
        prompts: dict[int, Prompt] = {}
        answers: list[list[list[Answer]]] = [[[] for _ in models] for _ in range(figures["prompts"])]
        with (folder / REPLIES).open(encoding="utf-8", newline="\n") as file:
            for line in map(json.loads, file):
                asked = Conversation(line["messages"], line.get("tools"), line.get("template_args", {}))
                prompts[line["index"]] = Prompt(asked)
                answer = Answer(**{name: line[name] for name in Answer.__dataclass_fields__})
                answers[line["index"]][models.index(line["model"])].append(answer)
        return Comparison(models, [prompts[index] for index in range(len(answers))], answers)
    return None

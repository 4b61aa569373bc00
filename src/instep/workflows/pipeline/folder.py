"""A pipeline's folder: the shares of its data, a run for each stage, and the comparison. For the first rank only."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from instep import files
from instep.data.prompts import Prompt, prompts_in
from instep.data.sources import find_source
from instep.data.splits import write_shares
from instep.distributed.launch import environment
from instep.errors import InputError
from instep.training.run.folder import RunFolder
from instep.workflows.compare.results import Answer, Comparison
from instep.workflows.pipeline.config import STAGES, PipelineConfig

_RECORD = "pipeline.json"
REPLIES, FIGURES = "comparison.jsonl", "comparison.json"


def divide_data(config: PipelineConfig) -> dict[str, int]:
    """Gives the rows in each share. The shares can always be made again, and nothing else is touched."""
    folder, sources = config.folder, [find_source(name) for name in config.data]
    if any(file.resolve().is_relative_to(folder.resolve()) for source in sources for file in source.files):
        raise InputError(f"--data lies in --out {folder}, where the pipeline writes its shares. Move one of them.")
    division = {
        "--data": [source.digest for source in sources],
        "--split or the stages": config.shares,
        "--eval-share or --eval-data": 0 if config.eval_data else config.eval_share,
        "--seed": config.seed,
        "--columns": config.columns,
        "--skip-bad-rows": config.skip_bad_rows,
    }
    with _writing(folder):
        record = _own_record(folder)
        kept = any(RunFolder(folder / name).has_work() for name in STAGES if name not in config.discarded)
        before = record.get("trained_on") or division
        if kept and sources and (changed := [name for name in division if before[name] != division[name]]):
            raise InputError(
                f"{folder} holds a pipeline whose data was divided otherwise: {changed[0]} has changed. "
                "Name another --out, or pass --start-over to delete what it has trained."
            )
        if record.get("division") == division and (folder / "data").is_dir():
            return record["rows"]
        folder.mkdir(parents=True, exist_ok=True)
        _write_record(folder, record | {"division": None})
        rows = {}
        if config.shares:
            needs_pairs = bool(config.shares.keys() & {"reward", "dpo"})
            read = partial(prompts_in, sources, config.columns, skip_bad_rows=config.skip_bad_rows, pairs=needs_pairs)
            with files.replacing_folder(folder / "data") as data:
                share = 0 if config.eval_data else config.eval_share
                rows = write_shares(read, data, config.shares, held_out_share=share, seed=config.seed)
        _write_record(folder, record | {"division": division, "rows": rows})
        return rows


def begin(config: PipelineConfig) -> None:
    """Once all input has been checked. A restart after a fault must not delete what the attempt before it did."""
    with _writing(config.folder):
        record = _own_record(config.folder)
        if config.discarded and not environment.is_restart_of(record.get("launch")):
            _clear(config.folder, config.discarded)
            record["launch"] = environment.launch_marks()
        _write_record(config.folder, record | {"trained_on": record["division"]})


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't set the pipeline up in {folder}: {error.strerror}.") from error


def _own_record(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads((folder / _RECORD).read_text(encoding="utf-8"))
    if folder.is_file() or any(
        not path.name.startswith(".") and path.name != "lost+found" for path in folder.glob("*")
    ):
        raise InputError(f"--out {folder} is not a pipeline's folder, and was left as it is. Name a new or empty one.")
    return {}


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    files.write_text(folder / _RECORD, json.dumps(record))


def _clear(folder: Path, stages: list[str]) -> None:
    runs = [run for name in stages if (run := RunFolder(folder / name)).config.exists()]
    with ExitStack() as claims:
        for run in runs:  # all of them first, since a job that is still at work on one needs the others
            claims.enter_context(run.claimed())
        for run in reversed(runs):
            run.clear()
    for name in (FIGURES, REPLIES, "model", "adapter"):
        if not (folder / name).is_dir() or (folder / name).is_symlink():
            (folder / name).unlink(missing_ok=True)


def link_model(folder: Path, model: Path) -> None:
    """So that the pipeline's folder will do wherever a model is expected."""
    link = folder / model.name
    with suppress(OSError):  # some file systems have no links, and the stage's own folder always works
        if link.is_symlink():
            link.unlink()
        link.symlink_to(model.relative_to(folder))


def save_comparison(folder: Path, comparison: Comparison, made_from: Any) -> None:
    """The replies are there already."""
    files.write_text(folder / FIGURES, json.dumps({**comparison.summary(), "made_from": made_from}, indent=2) + "\n")


def saved_comparison(folder: Path, made_from: Any) -> Comparison | None:
    """The last one, if it is of the same models and settings."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        figures = json.loads((folder / FIGURES).read_text(encoding="utf-8"))
        if figures["made_from"] != made_from:
            return None
        models = [standing["model"] for standing in figures["models"]]
        prompts: dict[int, Prompt] = {}
        answers: list[list[list[Answer]]] = [[[] for _ in models] for _ in range(figures["prompts"])]
        with (folder / REPLIES).open(encoding="utf-8", newline="\n") as file:
            for line in map(json.loads, file):
                prompts[line["index"]] = Prompt(line["messages"])
                answer = Answer(**{name: line[name] for name in Answer.__dataclass_fields__})
                answers[line["index"]][models.index(line["model"])].append(answer)
        return Comparison(models, [prompts[index] for index in range(len(answers))], answers)
    return None

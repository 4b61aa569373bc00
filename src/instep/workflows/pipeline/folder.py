"""A pipeline's folder: the shares of its data, a run for each stage, and the comparison. For rank 0 only."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from instep import files
from instep.data.prompts import Prompt, prompts_in
from instep.data.schema.messages import Conversation
from instep.data.schema.raw_row import as_json
from instep.data.sources import find_source
from instep.data.splits import HELD_OUT, write_splits
from instep.distributed.launch import environment
from instep.errors import InputError
from instep.training.run.folder import RunFolder
from instep.workflows.compare.results import Answer, Comparison
from instep.workflows.pipeline.config import STAGES, PipelineConfig

_RECORD = "pipeline.json"
REPLIES, FIGURES = "comparison.jsonl", "comparison.json"


def divide_data(config: PipelineConfig) -> dict[str, int]:
    """Write each stage's share of the data, and return the number of rows in each.

    The shares can always be made again, and nothing else is touched. They are UTF-8, and a stage reads all its files
    in one encoding, so with --encoding the rows of --eval-data are written too, as the held-out share.
    """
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
    with _writing(folder):
        record = _own_record(folder)
        kept = any(RunFolder(folder / name).has_work() for name in STAGES if name not in config.discarded)
        before = record.get("trained_on") or division
        changed = [name for name in division | before if before.get(name) != division.get(name)]
        if kept and sources and changed:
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
            options: dict[str, Any] = {"encoding": config.encoding, "skip_bad_rows": config.skip_bad_rows}
            read = partial(prompts_in, sources, config.columns, pairs=needs_pairs, **options)
            with files.replacing_folder(folder / "data") as data:
                rows = write_splits(read, data, config.shares, held_out_share=held_out_share, seed=config.seed)
                if recoded:
                    prompts = prompts_in(recoded, config.columns, pairs=needs_pairs, **options)
                    lines = [as_json(prompt.row) + "\n" for prompt in prompts]
                    files.write_text(data / f"{HELD_OUT}.jsonl", "".join(lines))
                    rows[HELD_OUT] = len(lines)
        _write_record(folder, record | {"division": division, "rows": rows})
        return rows


def begin(config: PipelineConfig) -> None:
    """Delete the work that the config discards, and record how the data that the stages train on was divided.

    Call it once all input has been checked. A restart after a fault deletes nothing that the attempt before it did.
    """
    with _writing(config.folder):
        record = _own_record(config.folder)
        if config.discarded and not environment.is_restart_of(record.get("launch")):
            _clear(config.folder, config.discarded)
            record["launch"] = environment.launch_ids()
        _write_record(config.folder, record | {"trained_on": record["division"]})


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't set the pipeline up in {folder}: {error.strerror}.") from error


def _own_record(folder: Path) -> dict[str, Any]:
    """The content of pipeline.json, or nothing for a new or empty folder. Any other folder is refused."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads((folder / _RECORD).read_text(encoding="utf-8"))
    if folder.is_file() or any(path.name != "lost+found" for path in folder.glob("[!.]*")):
        raise InputError(f"--out {folder} is not a pipeline's folder, and was left as it is. Name a new or empty one.")
    return {}


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    files.write_text(folder / _RECORD, json.dumps(record))


def _clear(folder: Path, stages: list[str]) -> None:
    runs = [RunFolder(folder / name) for name in stages]
    runs = [run for run in runs if run.config.exists()]
    with ExitStack() as claims:
        for run in runs:  # all of them first, since a job that is still at work on one needs the others
            claims.enter_context(run.claimed())
        for run in reversed(runs):
            run.clear()
    for name in (FIGURES, REPLIES, "model", "adapter"):
        if not (folder / name).is_dir() or (folder / name).is_symlink():
            (folder / name).unlink(missing_ok=True)


def link_model(folder: Path, model: Path) -> None:
    """Link the final model into the pipeline's folder, so that the folder will do wherever a model is expected."""
    link = folder / model.name
    with suppress(OSError):  # some file systems have no links, and the stage's own folder always works
        if link.is_symlink():
            link.unlink()
        link.symlink_to(model.relative_to(folder))


def save_comparison(folder: Path, comparison: Comparison, made_from: Any) -> None:
    """Write the figures beside the replies, which `compare` has written."""
    files.write_text(folder / FIGURES, json.dumps({**comparison.summary(), "made_from": made_from}, indent=2) + "\n")


def saved_comparison(folder: Path, made_from: Any) -> Comparison | None:
    """The comparison that was saved, if it is of the same models and settings."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        figures = json.loads((folder / FIGURES).read_text(encoding="utf-8"))
        if figures["made_from"] != made_from:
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

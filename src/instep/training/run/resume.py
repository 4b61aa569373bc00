"""Decide what a command means for the folder that it names: begin, resume, extend, branch, or nothing to do."""

import hashlib
import json
import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from importlib.metadata import version
from typing import Any

from instep import files
from instep.distributed.launch import environment
from instep.errors import InputError
from instep.text import counted, flag
from instep.training.checkpoint import format as stored
from instep.training.config import FREE_SETTINGS, LoopConfig
from instep.training.order import Order
from instep.training.run import metrics
from instep.training.run.branch import split_branch_point
from instep.training.run.folder import FORMAT, RunFolder
from instep.training.schedule import Schedule

_LENGTH = ("steps", "epochs")
_ENDING = ("keep_best", "patience", "merge")
_SHAPING = ("lora_rank", "lora_alpha", "lora_targets", "quantize")


@dataclass(frozen=True)
class Origin:
    """Where a run begins. For a branch, that is another run's checkpoint."""

    run: str | None = None
    step: int = 0
    rows_seen: int = 0


@dataclass(frozen=True)
class Start:
    record: dict[str, Any]
    """What config.yaml will hold."""
    steps: int
    origin: Origin
    afresh: bool
    finished_at: int | None = None
    """Set if there is nothing left to do."""
    news: str | None = None


def identity(record: Mapping[str, Any]) -> str:
    """A digest of what defines a run, short of its length and of where its files lie."""
    resolved = record["resolved"]
    ignored = {*FREE_SETTINGS, *_LENGTH, *resolved["contents"], "from", "resolved"}
    defining = [{name: value for name, value in record.items() if name not in ignored}, resolved["contents"]]
    return hashlib.sha256(json.dumps([*defining, resolved["rows"]], sort_keys=True).encode()).hexdigest()


def earlier_findings(run: RunFolder, config: LoopConfig) -> dict[str, Any] | None:
    """The record of the run that this one continues, if any: the folder's own, or the one that it branches from."""
    if own := _own_record(run, config):
        return own
    return RunFolder(split_branch_point(config.from_)[0]).require_record() if config.from_ else None


def _own_record(run: RunFolder, config: LoopConfig) -> dict[str, Any] | None:
    # A restart after a fault runs the same command, and must not delete what an earlier attempt did.
    has_started_over = environment.is_restart_of(run.read_status().get("launch"))
    return None if (config.start_over and not has_started_over) or not run.has_work() else run.read_record()


def plan_start(
    run: RunFolder,
    config: LoopConfig,
    *,
    command: str,
    rows: int,
    contents: Mapping[str, str],
    findings: Mapping[str, Any],
    rows_per_step: int | None = None,
) -> Start:
    """Changes nothing on disk.

    `contents` has a digest for each setting that names files: those may move, but not change. `findings` are
    recorded for a resume to read; their `rows` is a digest of the training rows as selected.
    """
    own = _own_record(run, config)
    settings = _as_recorded(asdict(config))
    if own is not None:
        own = _defaults(config) | own
        _refuse_changes(run, own, command, settings, contents)
        origin = Origin(**own["resolved"]["origin"])
    else:
        origin = _branch_origin(run, config, command, contents, findings["rows"]) if config.from_ else Origin()

    order = Order(rows, rows_per_step or config.batch_size, config.seed)
    steps = config.steps or origin.step + order.steps_until(config.epochs or 1, origin.rows_seen)
    if steps <= origin.step:
        raise InputError(
            f"The branch would end at step {steps}, but starts at {origin.step}. Raise --steps or --epochs."
        )
    versions = {"python": platform.python_version(), **{name: version(name) for name in ("instep", "torch")}}
    resolved = {
        "format": FORMAT,
        "command": command,
        "steps": steps,
        "origin": asdict(origin),
        "contents": dict(contents),
    }
    resolved |= {**findings, "versions": versions | findings.get("versions", {})}
    record = {name: value for name, value in settings.items() if name != "start_over"} | {"resolved": resolved}
    if own is None:
        return Start(record, steps, origin, afresh=True)

    before, done = own["resolved"]["steps"], max(stored.saved_steps(run.checkpoints), default=0)
    same_ending = steps == before and all(own.get(name, settings.get(name)) == settings.get(name) for name in _ENDING)
    finished_at = run.read_status().get("finished") if run.exported() else None
    if finished_at is not None and same_ending:
        return Start(record, steps, origin, afresh=False, finished_at=finished_at)
    if run.exported() and not done:
        raise InputError(
            f"The run in {run.path} has a model but no checkpoint to continue from. "
            f"To train that model further, pass --model {run.path} and another --out."
        )
    if steps < before and steps <= done:
        raise InputError(
            f"The run in {run.path} has trained for {counted(done, 'step')}, so it can't be shortened to {steps}. "
            "Raise --steps or --epochs, take an earlier model with `instep export`, or pass --start-over."
        )
    return Start(record, steps, origin, afresh=False, news=_new_length(config, before, steps, done))


def _as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in json.loads(json.dumps(settings)).items()}


def _defaults(config: LoopConfig) -> dict[str, Any]:
    """A setting that an older release lacked is missing from its record, and its default does what that did."""
    made = {each.name: each.default_factory() for each in fields(config) if each.default_factory is not MISSING}
    return _as_recorded(made | {each.name: each.default for each in fields(config) if each.default is not MISSING})


def _refuse_changes(
    run: RunFolder, own: Mapping[str, Any], command: str, settings: Mapping[str, Any], contents: Mapping[str, str]
) -> None:
    resolved = own["resolved"]
    changes = [] if resolved["command"] == command else [f"it was made by instep {resolved['command']}"]
    for name, value in settings.items():
        if name in contents:
            if contents[name] != resolved["contents"].get(name):
                was = "" if own.get(name) == value else f" ({_shown(own.get(name))})"
                changes.append(f"{flag(name)} has other contents than before{was}")
        elif name == "from":
            if value is not None and value != own.get(name):
                changes.append(f"--from was {_shown(own.get(name))} and is now {value}")
        elif name not in FREE_SETTINGS and name not in _LENGTH and own.get(name, value) != value:
            changes.append(f"{flag(name)} was {_shown(own[name])} and is now {_shown(value)}")
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. Name another --out, pass --start-over to delete "
            f"this one, or branch from it into another --out with --from {run.path}@STEP."
        )


def _shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return (text if len(text) <= 80 else text[:77] + "...") or "not set"


def _branch_origin(run: RunFolder, config: LoopConfig, command: str, contents: Mapping[str, str], rows: str) -> Origin:
    name, which = split_branch_point(config.from_ or "")
    source = RunFolder(name)
    if source.path.resolve() == run.path.resolve():
        raise InputError(f"A branch needs an --out of its own, not {name}, which it branches from.")
    record, step = source.require_record(), source.find_step(which)
    before = record["resolved"]["contents"]
    if record["resolved"]["command"] != command or before["model"] != contents["model"]:
        raise InputError(f"--from needs the command and the model of {name}. To train its result further, use --model.")
    settings, recorded = _as_recorded(asdict(config)), _defaults(config) | record
    if reshaped := [name for name in _SHAPING if (settings.get(name) or None) != (recorded.get(name) or None)]:
        raise InputError(
            f"A branch can't change {flag(reshaped[0])}: the checkpoint of {name} would then be another model. "
            "To train its result further, use --model."
        )
    folder = stored.folder_of(source.checkpoints, step)
    if problem := stored.damage(folder):
        raise InputError(f"Can't branch from {folder}, which is damaged: {problem}.")
    same_rows = record["seed"] == config.seed and record["resolved"]["rows"] == rows
    seen = stored.read_state(folder)["state"]["rows_seen"] if same_rows else 0
    return Origin(str(source.path.resolve()), step, seen)


def _new_length(config: LoopConfig, before: int, steps: int, done: int) -> str | None:
    if steps == before:
        return None
    old, new = Schedule(config.schedule, config.warmup, before), Schedule(config.schedule, config.warmup, steps)
    return (
        f"{'Extending' if steps > before else 'Shortening'} the run from {before} to {steps} steps. From step "
        f"{done + 1} the learning rate follows the schedule of a {steps}-step run: it goes from "
        f"{old.factor(max(done, 1)):.0%} to {new.factor(done + 1):.0%} of --lr."
    )


def begin(run: RunFolder, start: Start) -> None:
    """Make the folder ready. Each part can be repeated after a kill."""
    if start.afresh and run.config.exists():
        run.clear()
    if run.read_status().get("finished") is not None:
        run.update_status(finished=None)
    run.write_record(start.record)
    run.update_status(launch=environment.launch_marks())
    files.remove_leftovers(run.path)
    if start.origin.run and not stored.saved_steps(run.checkpoints):
        source, step = RunFolder(start.origin.run), start.origin.step
        source.find_step(str(step))
        files.write_text(run.metrics, metrics.lines_until(source.metrics, step))
        with files.replacing_folder(stored.folder_of(run.checkpoints, step)) as copy:
            for path in stored.folder_of(source.checkpoints, step).iterdir():
                try:
                    os.link(path, copy / path.name)  # checkpoints never change, so both runs can hold the same files
                except OSError:
                    shutil.copyfile(path, copy / path.name)

"""Decide what a command means for the folder that it names: begin, resume, extend, branch, or nothing to do."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any

from instep import files
from instep.distributed.launch import environment
from instep.errors import InputError
from instep.notices import notice
from instep.text import counted, flag
from instep.training.checkpoint import format as stored
from instep.training.checkpoint import storage
from instep.training.config import ENDING, SHAPING, LoopConfig, free_settings, settings_marked
from instep.training.order import Order
from instep.training.run import metrics
from instep.training.run.branch import split_branch_point
from instep.training.run.folder import RunFolder, first_named
from instep.training.run.record import Origin, RunRecord, plain
from instep.training.schedule import Schedule

_LENGTH = ("steps", "epochs")
_ROWS_READ_OTHERWISE = "The same data now gives other rows or tokens than when the run began, as after an upgrade. "


@dataclass(frozen=True)
class Start:
    """The plan for starting a command in its folder: afresh, as a continuation, or not at all."""

    record: RunRecord
    """What config.yaml will hold."""
    afresh: bool
    """Whether whatever the folder holds of an earlier run is cleared."""
    finished_at: int | None = None
    """The run's last step, if there is nothing left to do."""
    notice: str | None = None
    """A notice for the user, if the run's length or contents have changed, or its export is damaged."""
    accepted_edits: tuple[dict[str, Any], ...] = ()
    """The changes of contents that this start was told to accept, for status.json."""
    only_exports: bool = False
    """Whether the run has trained to its end, and only has to write its results again."""


def identity(record: RunRecord, config: LoopConfig) -> str:
    """A digest of what defines a run, short of its length and of where its files lie."""
    ignored = {*free_settings(config), *_LENGTH, *record.contents, "from"}
    defining = {name: value for name, value in record.settings.items() if name not in ignored}
    return hashlib.sha256(json.dumps([defining, record.contents, record.rows], sort_keys=True).encode()).hexdigest()


def earlier_record(run: RunFolder, config: LoopConfig) -> RunRecord | None:
    """The record of the run that this one continues, if any: the folder's own, or the one that it branches from."""
    if own := own_record(run, config):
        return own
    return RunFolder(split_branch_point(config.from_)[0]).require_record() if config.from_ else None


def own_record(run: RunFolder, config: LoopConfig) -> RunRecord | None:
    """The folder's record, unless it holds no work or that is to be deleted.

    A restart after a fault repeats `--start-over`, and must not delete what an earlier attempt did.
    """
    starts_over = config.start_over and not environment.is_restart_of(run.read_status().get("launch"))
    if starts_over or not run.has_work():
        return None
    if (record := run.read_record()) is None:
        raise InputError(
            f"{run.config} is missing or damaged, so nothing tells which run the folder holds. "
            "Restore it, name another --out, or pass --start-over to delete that run."
        )
    return record


def recorded_settings(config: LoopConfig) -> dict[str, Any]:
    """A config as the `settings` of a record."""
    for_one_start = {"start_over", *_accepting_settings(config).values()}
    return _as_recorded({name: value for name, value in asdict(config).items() if name not in for_one_start})


def _accepting_settings(config: LoopConfig) -> dict[str, str]:
    """For each setting whose files may be edited during a run, the setting that accepts an edit."""
    return {name: each.name for each in fields(config) for name in each.metadata.get("accepts", "").split()}


def plan_start(
    run: RunFolder, config: LoopConfig, record: RunRecord, order: Order, restated: Collection[str] = ()
) -> Start:
    """Decide how to start, and change nothing on disk. `record` is this command's; it gets its origin and steps.

    The `restated` settings mean what the folder's run recorded for them, in other words.
    """
    own = own_record(run, config)
    _refuse_own_files_as_input(run, record, afresh=own is None)
    if own is not None:
        _refuse_changes(run, config, own, record, restated)
        origin = own.origin
    else:
        origin = _branch_origin(run, config, record) if config.from_ else Origin()

    steps = config.steps or origin.step + order.steps_until(config.epochs or 1, origin.rows_seen)
    if steps <= origin.step:
        raise InputError(
            f"The branch would end at step {steps}, but starts at {origin.step}. Raise --steps or --epochs."
        )
    record = replace(record, origin=origin, steps=steps)
    return Start(record, afresh=True) if own is None else _continuation(run, config, own, record)


def _refuse_own_files_as_input(run: RunFolder, record: RunRecord, *, afresh: bool) -> None:
    doomed = [
        path
        for path in (run.metrics, *run.files_of(run.samples.name), *(run.own_files() if afresh else ()))
        if path.exists()
    ]
    for name in record.contents:
        if path := first_named(record.settings.get(name), doomed, [run.path]):
            raise InputError(f"{flag(name)} reads {path}, which this run would replace. Copy it out of --out first.")


def _continuation(run: RunFolder, config: LoopConfig, own: RunRecord, record: RunRecord) -> Start:
    """The start of a command that resumes, extends or shortens the folder's run, or finds it finished.

    A setting that is newer than the run stays out of its record, so that its identity outlasts an upgrade.
    """
    before = _settings_of(own, config)
    done = max(stored.saved_steps(run.checkpoints), default=0)
    changed = {name for name, value in record.settings.items() if before.get(name) != value}
    settings = {name: value for name, value in record.settings.items() if name in own.settings or name in changed}
    record = replace(record, settings=settings)
    steps = record.steps

    same_ending = steps == own.steps and changed.isdisjoint(settings_marked(config, ENDING))
    finished_at = run.read_status().get("finished") if run.exported() else None
    damage = run.export_damage()
    if finished_at is not None and same_ending and not damage and not (done and run.tokenizer_damage()):
        metrics.report_gaps(run.metrics, finished_at)
        return Start(record, afresh=False, finished_at=finished_at)
    if damage and not done:
        raise InputError(
            f"The model of the run is damaged: {damage}. There is no checkpoint to export it from again. "
            "Restore the file, or pass --start-over."
        )
    if run.exported() and not done:
        raise InputError(
            f"The run in {run.path} has a model but no checkpoint to continue from. "
            f"To train that model further, pass --model {run.path} and another --out."
        )
    reread = "" if own.rows in (None, record.rows) else _ROWS_READ_OTHERWISE
    if steps < own.steps and steps <= done:
        raise InputError(
            f"{reread}The run in {run.path} has trained for {counted(done, 'step')}, so it can't be shortened to "
            f"{steps}. Raise --steps or --epochs, take an earlier model with `instep export`, or pass --start-over."
        )
    edits = tuple(
        {"setting": name, "after_step": done, "before": own.contents.get(name), "after": record.contents[name]}
        for name in _accepting_settings(config)
        if name in record.contents and _is_edited(name, own, record)
    )
    notices = [f"From step {done + 1} the run has the edited {flag(str(edit['setting']))}." for edit in edits]
    if reread and steps > done:
        notices.append(f"{reread}From step {done + 1} the run trains on the new ones. --start-over uses only those.")
    if damage and finished_at is not None:
        notices.append(f"The run had finished, but {damage}. Exporting it again.")
    words = " ".join(filter(None, [*notices, _length_notice(config, own.steps, steps, done)]))
    only_exports = same_ending and (finished_at or steps) <= done
    return Start(record, afresh=False, notice=words or None, accepted_edits=edits, only_exports=only_exports)


def _as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in plain(settings).items()}


def _settings_of(record: RunRecord, config: LoopConfig) -> dict[str, Any]:
    """A record's settings, with defaults for those that an older release lacked. A default does what that did."""
    made = {each.name: each.default_factory() for each in fields(config) if each.default_factory is not MISSING}
    given = {each.name: each.default for each in fields(config) if each.default is not MISSING}
    return {**_as_recorded(made | given), **record.settings}


def _refuse_changes(
    run: RunFolder, config: LoopConfig, own: RunRecord, record: RunRecord, restated: Collection[str]
) -> None:
    before = _settings_of(own, config)
    may_change = {*free_settings(config), *_LENGTH, *restated}
    changes = [] if own.command == record.command else [f"it was made by instep {own.command}"]
    for name, value in record.settings.items():
        if name in record.contents:
            if _is_edited(name, own, record):
                was = "" if before.get(name) == value else f" ({_shown(before.get(name))})"
                accepting = None if was else _accepting_settings(config).get(name)
                if not (accepting and getattr(config, accepting)):
                    way = f" (to go on with the edit, pass {flag(accepting)})" if accepting else was
                    changes.append(f"{flag(name)} has other contents than before{way}")
        elif name == "from":
            if value is not None and value != before.get(name):
                changes.append(f"--from was {_shown(before.get(name))} and is now {value}")
        elif name not in may_change and before.get(name, value) != value:
            changes.append(f"{flag(name)} was {_shown(before[name])} and is now {_shown(value)}")
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. Name another --out, pass --start-over to delete "
            f"this one, or branch from it into another --out with --from {run.path}@STEP."
        )


def _is_edited(name: str, own: RunRecord, record: RunRecord) -> bool:
    """Whether a setting's contents have changed. What follows a "+" in a digest is more than release 0.1.0 covered."""
    return own.contents.get(name) not in (record.contents[name], record.contents[name].partition("+")[0])


def _shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    if value is None or not text:
        return "not set"
    return text if len(text) <= 80 else text[:77] + "..."


def _branch_origin(run: RunFolder, config: LoopConfig, record: RunRecord) -> Origin:
    name, which = split_branch_point(config.from_ or "")
    source = RunFolder(name)
    if source.path.resolve() == run.path.resolve():
        raise InputError(f"A branch needs an --out of its own, not {name}, which it branches from.")
    parent, step = source.require_record(), source.find_step(which)
    if parent.command != record.command or parent.contents["model"] != record.contents["model"]:
        raise InputError(f"--from needs the command and the model of {name}. To train its result further, use --model.")
    before = _settings_of(parent, config)
    for setting in settings_marked(config, SHAPING):
        if (record.settings[setting] or None) != (before[setting] or None):  # 0, [] and None all mean off
            raise InputError(
                f"A branch can't change {flag(setting)}: the checkpoint of {name} would then be another model. "
                "To train its result further, use --model."
            )
    folder = stored.folder_of(source.checkpoints, step)
    if problem := stored.damage(folder):
        raise InputError(f"Can't branch from {folder}, which is damaged: {problem}.")
    same_rows = before["seed"] == config.seed and parent.rows == record.rows
    seen = stored.read_state(folder)["state"]["rows_seen"] if same_rows else 0
    return Origin(str(source.path.resolve()), step, seen)


def _length_notice(config: LoopConfig, before: int, steps: int, done: int) -> str | None:
    if steps == before:
        return None
    old, new = Schedule(config.schedule, config.warmup, before), Schedule(config.schedule, config.warmup, steps)
    return (
        f"{'Extending' if steps > before else 'Shortening'} the run from {before} to {steps} steps. From step "
        f"{done + 1} the learning rate follows the schedule of a {steps}-step run: it goes from "
        f"{old.factor(max(done, 1)):.0%} to {new.factor(done + 1):.0%} of --lr."
    )


def begin(run: RunFolder, start: Start) -> None:
    """Write the record, and for a branch copy its first checkpoint. All of it can be repeated after a kill."""
    run.adopt()
    if start.afresh:
        run.clear()
    if run.read_status().get("finished") is not None:
        run.update_status(finished=None)
    earlier = run.read_status().get("accepted_edits", [])
    if edits := [edit for edit in start.accepted_edits if edit not in earlier]:
        run.update_status(accepted_edits=[*earlier, *edits])
    run.retire_exports()
    run.write_record(start.record)
    run.update_status(launch=environment.launch_ids())
    for folder in (run.path, run.ledger.folder):
        files.remove_leftovers(folder)
    files.restore_replaced(run.checkpoints)
    if stored.saved_steps(run.checkpoints):
        return
    origin = start.record.origin
    if not start.afresh and (logged := metrics.read(run.metrics)) and logged[-1]["step"] > origin.step:
        notice(
            f"The run in {run.path} had reached step {logged[-1]['step']}, but {run.checkpoints} holds no checkpoint. "
            f"It trains again from step {origin.step + 1}."
        )
    if origin.run:
        source = RunFolder(origin.run)
        source.find_step(str(origin.step))
        metrics.rewind(run, origin.step, source)
        storage.copy(stored.folder_of(source.checkpoints, origin.step), stored.folder_of(run.checkpoints, origin.step))

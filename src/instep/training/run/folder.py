"""A run's folder: its files, the record that defines the run, and how far the run has come."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from instep.errors import InputError
from instep.ledger import WEIGHTS, Ledger
from instep.model_source import ModelSource
from instep.training.checkpoint import format as stored
from instep.training.checkpoint import storage
from instep.training.run import released
from instep.training.run.lock import locked
from instep.training.run.record import FORMAT, RunRecord

EXPORTS = ("model", "adapter", "model-average", "adapter-average")
"""The folders that a run's end may write."""
_EARLIER = "-earlier"
_OUTPUTS = ("status.json", *EXPORTS, *(name + _EARLIER for name in EXPORTS), "exports", "profile", "tensorboard")
_STATUS_TYPES: dict[str, Any] = {
    "finished": int | None,
    "starts": list,
    "memory_plans": list,
    "accepted_edits": list,
    "launch": list | str,
}


class _LoaderWithoutAliases(yaml.SafeLoader):
    """A record is plain JSON and so has no aliases, a few lines of which can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("an alias")
        return super().compose_node(parent, index)


class RunFolder:
    """The folder that `--out` names, with the path of everything that a run keeps there.

    All but the checkpoints is written through its `ledger`, whose entry for config.yaml marks the folder as a run's.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.ledger = Ledger(self.path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.reference = self.path / "reference.safetensors"
        self.samples = self.path / "samples.jsonl"
        self.export_sample = self.path / "export_sample.json"
        self.profile = self.path / "profile"
        self._status = self.path / "status.json"

    def is_marked(self) -> bool:
        return self.ledger.knows(self.config.name)

    def is_run(self) -> bool:
        """Whether instep has made this folder a run's, and so may write in it."""
        return self.is_marked() or (self.read_record() is not None and released.has_run_here(self.path))

    def adopt(self) -> None:
        """Give the run of a release that kept no ledger one."""
        if unrecorded := self._unrecorded():
            released.tidy(self.checkpoints)
        for name, paths in unrecorded.items():
            self.ledger.adopt(name, paths)

    def _unrecorded(self) -> dict[str, list[Path]]:
        if self.is_marked() or not self.is_run():
            return {}
        return {
            name: paths for name, paths in released.outputs(self.path, EXPORTS).items() if not self.ledger.knows(name)
        }

    def files_of(self, name: str) -> list[Path]:
        """The files that were written for one of the run's outputs."""
        return self.ledger.paths(name) or self._unrecorded().get(name, [])

    def own_files(self) -> list[Path]:
        """The files that `clear` would delete, beside the checkpoints'."""
        return [
            path for name in self._cleared([*self.ledger.names(), *self._unrecorded()]) for path in self.files_of(name)
        ]

    def _cleared(self, names: list[str]) -> list[str]:
        """Those of the outputs that go with the run, the status first. A report or a comparison kept here stays."""
        kinds = (*_OUTPUTS, self.tokenizer.name, self.export_sample.name, self.samples.name, self.metrics.name)
        return [name for kind in kinds for name in names if Path(name).parts[0] == kind]

    def read_record(self) -> RunRecord | None:
        """The record in config.yaml, or None if this is no run's folder."""
        try:
            content = yaml.load(self.config.read_text(encoding="utf-8"), _LoaderWithoutAliases)
            if (version := content["resolved"]["format"]) <= FORMAT:
                return RunRecord.from_stored(content)
        except (OSError, ValueError, yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        raise InputError(f"The run in {self.path} has format {version}, from a newer instep. Upgrade instep.")

    def require_record(self) -> RunRecord:
        if (record := self.read_record()) is None:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml that instep wrote.")
        return record

    def write_record(self, record: RunRecord) -> None:
        text = yaml.safe_dump(record.to_stored(), sort_keys=False, allow_unicode=True)
        self.ledger.write(self.config.name, text.encode())

    def read_status(self) -> dict[str, Any]:
        """What status.json holds, or nothing if it is missing or damaged. A run can do without."""
        with suppress(OSError, ValueError):
            status = json.loads(self._status.read_bytes())
            if isinstance(status, dict) and all(
                isinstance(status[key], _STATUS_TYPES.get(key, object)) for key in status
            ):
                return status
        return {}

    def update_status(self, **changes: Any) -> None:
        self.ledger.write(self._status.name, json.dumps(self.read_status() | changes).encode())

    def exported(self) -> Path | None:
        """The folder of the run's export, if it has one: the whole model, or else the adapter."""
        return next((folder for folder in (self.model, self.adapter) if self._holds(folder.name)), None)

    def export_name(self, folder: Path) -> str | None:
        """The ledger's name for a folder that would be taken for an export of this run, and so must go with it."""
        parent = folder.parent.resolve()
        if parent == (self.path / "exports").resolve():
            return f"exports/{folder.name}"
        return folder.name if parent == self.path.resolve() and folder.name in EXPORTS else None

    def _holds(self, name: str) -> bool:
        return any(path.exists() for path in self.files_of(name))

    def export_damage(self) -> str | None:
        """What keeps an export from loading as it was written, if anything. The user may edit its text files."""
        for name in filter(self._holds, EXPORTS):
            for path in self.ledger.changed(name) if self.ledger.knows(name) else self.files_of(name):
                if path.suffix == WEIGHTS and self.ledger.knows(name) and path.is_file():
                    return f"{path} has changed"
                if path.suffix != ".md" and (problem := _unreadable(path)):
                    return problem
        return None

    def tokenizer_damage(self) -> str | None:
        """What is wrong with the run's copy of its tokenizer, if anything."""
        if self.ledger.knows(self.tokenizer.name):
            changed = self.ledger.changed(self.tokenizer.name)
            return next((_unreadable(path) or f"{path} has changed" for path in changed), None)
        names = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        return next(filter(None, (_unreadable(self.tokenizer / name) for name in names)), None)

    def retire_exports(self) -> None:
        """Rename the exports of an earlier end, so that they are at hand until the next, but don't pass for it."""
        for name in EXPORTS:
            self.ledger.move(name, name + _EARLIER)

    def mark_finished(self, step: int | None) -> None:
        """Record the run's end, once it is exported. None is for one that has only stopped, and can go on."""
        for name in EXPORTS:
            self.ledger.remove(name + _EARLIER)
        self.update_status(finished=step)

    def has_work(self) -> bool:
        """Whether anything would be lost by starting afresh."""
        logged = self._holds(self.metrics.name) and self.metrics.stat().st_size > 0
        return logged or bool(self.exported()) or bool(stored.saved_steps(self.checkpoints))

    def clear(self) -> None:
        """Delete what instep wrote, except the record, so that a kill leaves a folder that is still a run's."""
        self.adopt()
        if self.has_work():  # A run that was stopped before its first step may have spent long on this.
            self.ledger.remove(self.reference.name)
        names = self._cleared(self.ledger.names())
        for name in names:
            if Path(name).parts[0] in _OUTPUTS:
                self.ledger.remove(name)
        storage.clear(self.checkpoints)  # before the logs, which no checkpoint may be ahead of
        for name in names:
            self.ledger.remove(name)

    def find_step(self, which: str | None) -> int:
        """The step of a checkpoint, given as a number, as `best`, or as None for the newest."""
        steps = stored.saved_steps(self.checkpoints)
        if not steps:
            raise InputError(f"The run in {self.path} has no checkpoint yet.")
        if which is None:
            return steps[-1]
        if which == "best":
            newest = stored.folder_of(self.checkpoints, steps[-1])
            if problem := stored.damage(newest, only=()):
                raise InputError(f"Can't tell the best step, because {newest} is damaged: {problem}. Name a step.")
            if (best := stored.read_state(newest)["protects"]) is None:
                raise InputError(f"The run in {self.path} has no best step. That takes --keep-best and an evaluation.")
            which = str(best)
        if not which.isdecimal() or int(which) not in steps:
            listed = ", ".join(map(str, steps))
            raise InputError(f"The run in {self.path} has no checkpoint of step {which}. It has: {listed}.")
        return int(which)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other jobs, or refuse it if it is neither empty nor a run's."""
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Name a folder for the run.")
        with locked(self.path):
            if (foreign := visible_names(self.path)) and not self.is_run():
                raise InputError(
                    f"--out {self.path} holds something other than an instep run ({', '.join(foreign[:3])}). "
                    "Nothing there was changed. Name a new or empty folder."
                )
            if os.path.lexists(self.checkpoints) and not self.checkpoints.is_dir():
                raise InputError(f"{self.checkpoints} is a file, or a link to no folder. Mend it, or move it away.")
            yield


def visible_names(folder: Path) -> list[str]:
    """What keeps a folder from counting as empty."""
    return sorted(path.name for path in folder.glob("[!.]*") if path.name != "lost+found")


def first_named(value: Any, doomed: Iterable[Path], spared: Iterable[Path]) -> Path | None:
    """The first of the `doomed` files that a setting names: itself, by a pattern, or by a folder around it.

    A folder that is or holds one of the `spared` does not count.
    """
    texts = [text for text in (value if isinstance(value, list | tuple) else [value]) if isinstance(text, str | Path)]
    patterns = [os.path.expanduser(text) for text in texts if text and "\0" not in str(text)]
    named = {
        Path(name).resolve()
        for text in patterns
        for name in (text, *glob.glob(text, recursive=True))
        if os.path.exists(name)
    }
    named -= {folder for path in spared for folder in (path.resolve(), *path.resolve().parents)}
    return next((path for path in doomed if not named.isdisjoint((path.resolve(), *path.resolve().parents))), None)


def _unreadable(path: Path) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    with suppress(ValueError, SafetensorError):
        if path.suffix == WEIGHTS:
            safe_open(path, "np")
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        if path.stat().st_size:
            return None
    return f"{path} is cut short or garbled"


def record_behind(source: ModelSource) -> RunRecord | None:
    """The record of the run that holds this model as its result, however the model was named."""
    folder = Path(source.location).resolve()
    is_result = source.revision is None and folder.name.removesuffix("-average") in ("model", "adapter")
    return RunFolder(folder.parent).read_record() if is_result else None

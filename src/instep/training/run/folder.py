"""A run's folder: its files, its lock, the record that defines the run, and how far the run has come."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from instep import files
from instep.errors import InputError
from instep.model_source import ModelSource
from instep.notices import notice
from instep.training.checkpoint import format as stored
from instep.training.run.record import FORMAT, RunRecord

_LOCK = ".lock"
_LOCK_PATIENCE_SECONDS = 2.0
"""How long to wait for the lock, since a killed job's processes take a moment to go."""


class RunFolder:
    """The folder that `--out` names, with the path of everything that a run keeps there."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.reference = self.path / "reference.safetensors"
        self.samples = self.path / "samples.jsonl"
        self.profile = self.path / "profile"
        self._status = self.path / "status.json"

    def read_record(self) -> RunRecord | None:
        """The record in config.yaml, or None if this is no run's folder."""
        try:
            content = yaml.safe_load(self.config.read_text(encoding="utf-8"))
            if (version := content["resolved"]["format"]) <= FORMAT:
                return RunRecord.from_stored(content)
        except (OSError, ValueError, yaml.YAMLError, KeyError, TypeError):
            return None
        raise InputError(f"The run in {self.path} has format {version}, from a newer instep. Upgrade instep.")

    def require_record(self) -> RunRecord:
        if (record := self.read_record()) is None:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml that instep wrote.")
        return record

    def write_record(self, record: RunRecord) -> None:
        files.write_text(self.config, yaml.safe_dump(record.to_stored(), sort_keys=False, allow_unicode=True))

    def read_status(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._status.read_text())
        return {}

    def update_status(self, **changes: Any) -> None:
        files.write_text(self._status, json.dumps(self.read_status() | changes))

    def exported(self) -> Path | None:
        """The folder of the run's export, if it has one: the whole model, or else the adapter."""
        return next((folder for folder in (self.model, self.adapter) if folder.exists()), None)

    def has_work(self) -> bool:
        """Whether anything would be lost by starting afresh."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or bool(self.exported()) or bool(stored.saved_steps(self.checkpoints))

    def clear(self) -> None:
        """Delete what instep wrote, except the record, so that a kill leaves a folder that is still a run's."""
        if self.has_work():  # A run that was stopped before its first step may have spent long on this.
            self.reference.unlink(missing_ok=True)
        self._status.unlink(missing_ok=True)
        for folder in (self.checkpoints, self.model, self.adapter, self.tokenizer, self.profile):
            files.remove_folder(folder)
        for name in ("model-average", "adapter-average", "tensorboard"):
            files.remove_folder(self.path / name)
        self.samples.unlink(missing_ok=True)
        self.metrics.unlink(missing_ok=True)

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
        """Lock the folder against other jobs. The kernel releases the lock when this process ends, however it ends."""
        made = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        try:
            self._refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a+")
        except OSError as error:
            raise InputError(f"Can't write to --out {self.path}: {error.strerror}.") from error
        with lock:
            self._lock(lock)
            try:
                yield
            finally:
                if not self.config.exists():  # the run never began, so leave no trace
                    with suppress(OSError):
                        (self.path / _LOCK).unlink()
                        for folder in made:
                            folder.rmdir()

    def _refuse_foreign_files(self) -> None:
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Name a folder for the run.")
        names = sorted(path.name for path in self.path.iterdir()) if self.path.is_dir() else []
        foreign = [name for name in names if not name.startswith(".") and name != "lost+found"]
        if foreign and self.read_record() is None:
            raise InputError(
                f"--out {self.path} holds something other than an instep run ({', '.join(foreign[:3])}). "
                "Nothing there was changed. Name a new or empty folder."
            )

    def _lock(self, lock: Any) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    lock.seek(0)
                    raise InputError(
                        f"Another job is using {self.path} ({lock.read().strip()}). Stop it, or name another --out."
                    ) from None
                time.sleep(0.05)
            except OSError as error:
                notice(f"{self.path} can't be locked ({error.strerror}), so nothing keeps a second job out of it.")
                return
        with suppress(OSError):  # only a courtesy, which a full disk may refuse
            os.ftruncate(lock.fileno(), 0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())


def record_behind(source: ModelSource) -> RunRecord | None:
    """The record of the run that holds this model as its result, however the model was named."""
    folder = Path(source.location).resolve()
    is_result = source.revision is None and folder.name.removesuffix("-average") in ("model", "adapter")
    return RunFolder(folder.parent).read_record() if is_result else None

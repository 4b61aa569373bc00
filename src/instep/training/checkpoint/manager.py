"""A folder of checkpoints: save without stalling, prune safely, and resume from the newest whole one."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch.distributed

from instep import files
from instep.devices import host_memory
from instep.distributed.divided import hashing_for_rank_zero
from instep.distributed.rank_zero import on_rank_zero
from instep.engine.engine import Engine
from instep.engine.events import EngineEvent
from instep.errors import InputError, InstepError
from instep.notices import notice
from instep.training.checkpoint import format as stored
from instep.training.checkpoint import replicas, storage
from instep.training.checkpoint.events import SaveEvent

_COPY_MARGIN = 1.2
_HEARTBEAT_SECONDS = 0.25
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 5
"""After a fault, how long rank 0 waits for the other ranks' files once its own are written."""


class SaveFailedError(InstepError):
    """A checkpoint could not be written. The earlier ones are whole."""


class _Abandoned(Exception):
    """Another rank will not deliver its files."""


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that `Checkpoints.resume` loaded."""

    step: int
    state: Any
    """What was passed to `save`."""


@dataclass
class _CopyOnWrite:
    """A save that reads training's own tensors, and copies the unwritten ones when an update wants to change them."""

    contents: stored.RankFiles
    copy_requested: bool = False
    released: threading.Event = field(default_factory=threading.Event)
    """Set once the writer no longer reads training's tensors."""

    def wait_for_release(self) -> None:
        """Called by training, before it changes the tensors."""
        self.copy_requested = True
        self.released.wait()

    def copy_if_requested(self) -> None:
        """Called by the writer, between tensors."""
        if self.copy_requested and not self.released.is_set():
            self.contents.copy_to_host()
            self.released.set()


class Checkpoints:
    """A folder of checkpoints of one engine, or of several by name. Every rank makes the same calls and must see it.

    A checkpoint loads on any number of processes, strategy, device and precision. Each rank writes, checks and reads
    its own part. If nothing is sharded, rank 0 writes a small state alone, and any state once the world has closed.
    With `frozen=False`, parameters that don't train are left out, and the caller must rebuild them as they were.
    """

    def __init__(
        self, folder: str | PathLike[str], engines: Engine | Mapping[str, Engine], *, keep: int = 2, frozen: bool = True
    ) -> None:
        if keep < 1:
            raise InputError(f"Checkpoints can't keep {keep}: that would delete each one as it is written.")
        self.folder = Path(folder)
        self._keep = keep
        self._frozen = frozen
        self._engines = {"model": engines} if isinstance(engines, Engine) else dict(engines)
        self._world = next(iter(self._engines.values())).world
        self._in_flight: Future[None] | None = None
        self._saving = False
        self._abandoned, self._written = threading.Event(), threading.Event()
        self._may_lend = False
        self._lent: _CopyOnWrite | None = None

    def save(self, step: int, state: Any = None, *, background: bool = False, protect: int | None = None) -> None:
        """Save the engines and a JSON `state`, then prune, sparing the step to `protect`.

        In the `background`, training goes on while a copy is written, if a copy fits in memory. A failure is then
        raised by the next `save` or `wait`.
        """
        self.wait()
        world = self._world
        newest = on_rank_zero(world, lambda: max(stored.saved_steps(self.folder), default=0)) or 0
        if newest > step:
            raise InputError(
                f"{self.folder} already holds step {newest}, which a resume would take instead of step {step}. "
                "Call resume() first, or use an empty folder."
            )
        states = {name: engine.own_state(frozen=self._frozen) for name, engine in self._engines.items()}
        if not self._is_alone():
            states = replicas.divided_for_saving(states, world)
        contents = stored.RankFiles.of(step, states, state, protect, world.rank, world.size)
        if contents.writers > 1 and self._is_alone():
            raise InputError("This state is sharded, so the ranks must save it before their world closes.")
        writes = world.rank < contents.writers
        has_room = background and all(self._from_all_ranks(not writes or self._copy_fits(contents)))
        if background and not has_room:
            notice("A copy of the training state does not fit in memory, so training waits for each save.")
        commit = ExitStack()
        unfinished = on_rank_zero(world, partial(self._begin, step, commit))
        if writes:
            self._start(step, contents, self.folder / unfinished, commit, background=has_room)
        self._saving = True
        if not has_room:
            self.wait()

    def wait(self) -> None:
        """Return once the save in flight has committed. However long that takes, no rank times out."""
        try:
            self._wait_for_all_ranks()
        finally:
            self.drain()  # even after an interrupt, the writer must be done with training's tensors
            self._in_flight, self._saving = None, False

    def _wait_for_all_ranks(self) -> None:
        """Exchange a heartbeat until every rank's writing has ended, then raise the first failure on all."""
        in_flight = self._in_flight
        while self._saving:
            done = in_flight is None or bool(wait([in_flight], _HEARTBEAT_SECONDS).done)
            error = in_flight.exception() if in_flight and done else None
            if error is not None and not isinstance(error, InstepError):
                raise error
            dones, errors = zip(*self._from_all_ranks((done, error)), strict=True)
            if failures := [failure for failure in errors if failure is not None]:
                self._abandoned.set()
                if all(dones):
                    raise failures[0]
            self._saving = not all(dones)

    def resume(self) -> Resumed | None:
        """Load the newest whole checkpoint into the engines. None if there is none."""
        self.wait()
        step, warnings = hashing_for_rank_zero(self._world, self.folder, self._newest_whole)
        for warning in warnings:
            notice(warning)
        if step is None:
            return None
        folder = stored.folder_of(self.folder, step)
        for name, engine in self._engines.items():
            engine.load_state_dict(replicas.read_together(stored.read_engine(folder, name), self._world, engine.mesh))
        return Resumed(step, stored.read_state(folder)["state"])

    @contextmanager
    def lending_weights(self) -> Iterator[None]:
        """Make background saves copy-on-write. Inside, only the engines' updates may change weights and optimizers.

        On CPU, a background save then writes straight from them during the next step's forward and backward passes,
        and copies only what is left when that step updates.
        """

        def before_change(event: EngineEvent) -> None:
            if event.phase in ("update", "swap") and self._lent:
                self._lent.wait_for_release()

        self._may_lend = self._world.device.type == "cpu"
        try:
            with self._world.hooks.listening(EngineEvent, before_change):
                yield
        finally:
            self._may_lend = False
            if self._lent:
                self._lent.wait_for_release()

    def _is_alone(self) -> bool:
        """Whether there is no other rank to talk to, which is also so once the world has closed."""
        return self._world.size == 1 or not torch.distributed.is_initialized()

    def _from_all_ranks(self, value: Any) -> list[Any]:
        return [value] if self._is_alone() else self._world.all_gather_object(value)

    def _copy_fits(self, contents: stored.RankFiles) -> bool:
        room = host_memory.free_bytes() // min(contents.writers, self._world.local_size)
        if self._world.device.type == "cpu":  # the copy must leave room for the next step's activations
            memory = self._world.accelerator.memory()
            room = memory.available - (memory.peak - memory.used)
        return contents.nbytes * _COPY_MARGIN <= room

    def _begin(self, step: int, commit: ExitStack) -> str:
        """Make the hidden folder that all write into, and give its name. It gets the step's when `commit` closes."""
        with self._reporting_failure(step):
            return commit.enter_context(storage.writing(stored.folder_of(self.folder, step))).name

    def _start(
        self, step: int, contents: stored.RankFiles, unfinished: Path, commit: ExitStack, *, background: bool
    ) -> None:
        """Start this rank's writer thread."""
        source = _CopyOnWrite(contents)
        if background:
            contents.copy_to_host("buffers/" if self._may_lend else "")  # any forward pass may change buffers
        self._lent = source if self._may_lend else None
        self._abandoned, self._written = threading.Event(), source.released
        executor = ThreadPoolExecutor(1, "instep-save")
        self._in_flight = executor.submit(self._write, step, source, unfinished, commit)
        self._in_flight.add_done_callback(lambda _: source.released.set())
        executor.shutdown(wait=False)

    def _write(self, step: int, source: _CopyOnWrite, unfinished: Path, commit: ExitStack) -> None:
        """Write this rank's files. Rank 0 then merges all ranks' manifests, commits and prunes.

        This runs on a thread, where collectives are not allowed, so the manifests reach rank 0 as files.
        """
        folder = stored.folder_of(self.folder, step)
        with suppress(_Abandoned):
            with self._reporting_failure(step), commit:
                manifest = source.contents.write_files(unfinished, source.copy_if_requested)
                source.released.set()
                self._world.hooks.emit(SaveEvent("save", step, unfinished))
                if self._world.rank > 0:
                    self._send_manifest(unfinished / f"manifest-{self._world.rank}", manifest)
                    return
                for rank in range(1, source.contents.writers):
                    manifest |= self._receive_manifest(unfinished / f"manifest-{rank}")
                stored.write_manifest(unfinished, manifest)
            self._world.hooks.emit(SaveEvent("commit", step, folder))
            self._prune()

    def _send_manifest(self, path: Path, manifest: stored.Manifest) -> None:
        unsent = files.aside(path)
        unsent.write_text(json.dumps(manifest))
        for name in (*manifest, unsent.name):
            files.sync(path.parent / name)
        unsent.rename(path)  # the last touch, since rank 0 may rename the folder at once

    def _receive_manifest(self, path: Path) -> stored.Manifest:
        """Wait for another rank's manifest. Listing the folder gets past NFS's cache of names that were missing."""
        while path.name not in os.listdir(path.parent):
            if self._abandoned.wait(_POLL_SECONDS):
                raise _Abandoned
        manifest = json.loads(path.read_text())
        path.unlink()
        return manifest

    @contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        """Turn an `OSError` into a `SaveFailedError` that says which checkpoint is still whole."""
        try:
            yield
        except OSError as error:
            if self._abandoned.is_set() and self._world.rank > 0:
                raise _Abandoned from None  # rank 0 has removed the folder, because of another's failure
            earlier = stored.saved_steps(self.folder)
            fate = f"The checkpoint of step {earlier[-1]} is whole." if earlier else "There is no earlier one."
            where = f" on rank {self._world.rank}" if self._world.rank > 0 else ""
            raise SaveFailedError(
                f"Could not save step {step} in {self.folder}{where}: {error.strerror or error}. {fate} "
                "Once that is mended, the run can be resumed."
            ) from None

    def _prune(self) -> None:
        steps = stored.saved_steps(self.folder)
        kept = set(steps[-self._keep :])
        for step in list(kept):  # a resume may fall back to any of these, and will then need its best
            with suppress(OSError, ValueError, KeyError):
                kept.add(stored.read_state(stored.folder_of(self.folder, step))["protects"])
        for step in set(steps) - kept:
            storage.remove(stored.folder_of(self.folder, step))

    def _newest_whole(self) -> tuple[int | None, list[str]]:
        """The newest step whose checkpoint is whole, and a warning for each damaged one after it.

        Those are renamed, so that they are neither lost nor counted among the ones to keep.
        """
        files.restore_replaced(self.folder)
        damaged: dict[Path, str] = {}
        whole = None
        for step in reversed(stored.saved_steps(self.folder)):
            folder = stored.folder_of(self.folder, step)
            if (problem := stored.damage(folder)) is None:
                whole = step
                break
            damaged[folder] = problem
        instead = "the beginning" if whole is None else f"step {whole}"
        warnings = []
        for folder, problem in damaged.items():
            aside = folder.rename(files.free_name(folder.with_suffix(".damaged")))
            warnings.append(
                f"The checkpoint {folder} is damaged: {problem}. It is now {aside.name}; going back to {instead}."
            )
        return whole, warnings

    def has_failed(self) -> bool:
        """Whether this rank's writing has failed, so that `wait` would raise."""
        return self._in_flight is not None and self._in_flight.done() and self._in_flight.exception() is not None

    def drain(self) -> None:
        """Let the save in flight end, without the other ranks, which may be gone."""
        if self._in_flight is not None:
            self._written.wait()
            wait([self._in_flight], _PATIENCE_SECONDS)
            self._abandoned.set()
            wait([self._in_flight])

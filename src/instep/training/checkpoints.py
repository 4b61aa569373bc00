"""A folder of checkpoints: save without stalling, prune safely, and resume from the newest whole one."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from instep import files
from instep.devices import host_memory
from instep.engine import phases
from instep.engine.engine import Engine
from instep.errors import InputError, InstepError
from instep.notices import notice
from instep.training import checkpoint_format as stored
from instep.training.first_rank import on_first_rank

_COPY_MARGIN = 1.2


class SaveFailedError(InstepError):
    """A checkpoint could not be written. The earlier ones are whole."""


@dataclass(frozen=True)
class Resumed:
    step: int
    state: Any
    """What was passed to `save`."""


class _Loan:
    """Training's own tensors, lent to the writer until the next update wants to change them."""

    def __init__(self, contents: stored.Contents) -> None:
        self._contents, self._recalled = contents, False
        self.returned = threading.Event()

    def recall(self) -> None:
        self._recalled = True
        self.returned.wait()

    def return_if_recalled(self) -> None:
        if self._recalled and not self.returned.is_set():
            self._contents.copy_to_host()
            self.returned.set()


class Checkpoints:
    """Saves one engine, or several by name. Every rank makes the same calls, and must see the same folder.

    A checkpoint loads on any number of processes, device and precision. Saving also works once the world has closed.
    With `frozen=False`, parameters that don't train are left out, and the caller must rebuild them as they were.
    """

    def __init__(
        self, folder: str | PathLike[str], engines: Engine | Mapping[str, Engine], *, keep: int = 2, frozen: bool = True
    ) -> None:
        if keep < 1:
            raise InputError(f"Checkpoints can't keep {keep}: that would delete each one as it is written.")
        self.folder, self._keep, self._frozen = Path(folder), keep, frozen
        self._engines = {"model": engines} if isinstance(engines, Engine) else dict(engines)
        self._world = next(iter(self._engines.values())).world
        self._in_flight: Future[None] | None = None
        self._may_lend = False
        self._loan: _Loan | None = None

    def save(self, step: int, state: Any = None, *, background: bool = False, protect: int | None = None) -> None:
        """Save the engines and a JSON `state`, then prune, sparing the step to `protect`.

        In the `background`, training goes on while a copy is written, if a copy fits in memory. A failure is then
        raised by the next `save` or `wait`.
        """
        self.wait()
        if (newest := on_first_rank(self._world, lambda: max(stored.saved_steps(self.folder), default=0)) or 0) > step:
            raise InputError(
                f"{self.folder} already holds step {newest}, which a resume would take instead of step {step}. "
                "Call resume() first, or use an empty folder."
            )
        states = {name: engine.state_dict(frozen=self._frozen) for name, engine in self._engines.items()}
        contents = stored.Contents.of(step, states, state, protect)
        if background and on_first_rank(self._world, lambda: self._start(step, contents)):
            return
        if background:
            notice("A copy of the training state does not fit in memory, so training waits for each save.")
        on_first_rank(self._world, lambda: self._write(step, contents, _Loan(contents)))

    def wait(self) -> None:
        """Return once the save in flight has committed."""
        in_flight, self._in_flight = self._in_flight, None
        on_first_rank(self._world, lambda: in_flight and in_flight.result())

    def resume(self) -> Resumed | None:
        """Load the newest whole checkpoint into the engines. None if there is none."""
        self.wait()
        step, warnings = on_first_rank(self._world, self._newest_whole)
        for warning in warnings:
            notice(warning)
        if step is None:
            return None
        folder = stored.folder_of(self.folder, step)
        for name, engine in self._engines.items():
            engine.load_state_dict(stored.read_engine(folder, name))
        return Resumed(step, stored.read_state(folder)["state"])

    @contextmanager
    def lending_weights(self) -> Iterator[None]:
        """A promise that inside, only the engines' updates change their weights and optimizers.

        On CPU, a background save then writes straight from them during the next step's passes, and copies only what
        is left when that step updates.
        """

        def recall(phase: str, step: int, subject: Any) -> None:
            if phase in ("update", "swap") and self._loan:
                self._loan.recall()

        self._may_lend = self._world.device.type == "cpu"
        try:
            with phases.listening(recall):
                yield
        finally:
            self._may_lend = False
            if self._loan:
                self._loan.recall()

    def _start(self, step: int, contents: stored.Contents) -> bool:
        room = host_memory.free_bytes()
        if self._world.device.type == "cpu":  # the copy must leave room for the next step's passes
            memory = self._world.accelerator.memory()
            room = memory.available - (memory.peak - memory.used)
        if contents.bytes * _COPY_MARGIN > room:
            return False
        loan = _Loan(contents)
        contents.copy_to_host("buffers/" if self._may_lend else "")  # buffers change in any pass
        self._loan = loan if self._may_lend else None
        executor = ThreadPoolExecutor(1, "instep-save")
        self._in_flight = executor.submit(self._write, step, contents, loan)
        self._in_flight.add_done_callback(lambda _: loan.returned.set())
        executor.shutdown(wait=False)
        return True

    def _write(self, step: int, contents: stored.Contents, loan: _Loan) -> None:
        folder = stored.folder_of(self.folder, step)
        try:
            files.remove_leftovers(self.folder)
            with files.replacing_folder(folder) as partial:
                manifest = contents.write_files(partial, loan.return_if_recalled)
                loan.returned.set()
                phases.enter("save", step, partial)
                stored.write_manifest(partial, manifest)
        except OSError as error:
            earlier = stored.saved_steps(self.folder)
            fate = f"The checkpoint of step {earlier[-1]} is whole." if earlier else "There is no earlier one."
            raise SaveFailedError(
                f"Could not save step {step} in {self.folder}: {error.strerror or error}. {fate} "
                "Once that is mended, the run can be resumed."
            ) from None
        phases.enter("commit", step, folder)
        self._prune()

    def _prune(self) -> None:
        steps = stored.saved_steps(self.folder)
        kept = set(steps[-self._keep :])
        for step in list(kept):  # a resume may fall back to any of these, and will then need its best
            with suppress(OSError, ValueError, KeyError):
                kept.add(stored.read_state(stored.folder_of(self.folder, step))["protects"])
        for step in set(steps) - kept:
            files.remove_folder(stored.folder_of(self.folder, step))

    def _newest_whole(self) -> tuple[int | None, list[str]]:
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
            # Set aside, so that it is neither lost nor counted among the ones to keep.
            aside = folder.with_suffix(".damaged")
            files.remove_folder(aside)
            folder.rename(aside)
            warnings.append(
                f"The checkpoint {folder} is damaged: {problem}. It is now {aside.name}; going back to {instead}."
            )
        return whole, warnings

    def has_failed(self) -> bool:
        """Whether `wait` would raise. Only the first rank knows."""
        return self._in_flight is not None and self._in_flight.done() and self._in_flight.exception() is not None

    def drain(self) -> None:
        """Let the save in flight end, without the other ranks, which may be gone."""
        wait([self._in_flight] if self._in_flight else [])

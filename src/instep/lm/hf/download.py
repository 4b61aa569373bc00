"""The download of a model's weights from the Hub, once for all ranks and with its progress on standard error."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.utils import WeakFileLock, tqdm
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from transformers.utils.hub import cached_file, cached_files

from instep.model_source import ModelSource
from instep.notices import notice
from instep.text import printable
from instep.units import format_bytes

_PARALLEL_FILES = 8
_LINE_SECONDS = 10.0


def fetch(source: ModelSource, names: Sequence[str]) -> list[str]:
    """The local paths of a model's files. Raises OSError if one can't be had."""
    if source.revision is not None and _missing(source, names):
        with _taking_turns(source):
            _download(source, _missing(source, names))
    return cached_files(source.location, list(names), revision=source.revision) or []


@contextmanager
def _taking_turns(source: ModelSource) -> Iterator[None]:
    """Hold the model's lock. The first rank to come downloads everything, and so shows all the progress."""
    path = Path(constants.HF_HUB_CACHE, ".locks", f"instep-{source.revision}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(WeakFileLock(path, timeout=_LINE_SECONDS))
        except TimeoutError:
            notice(f"Waiting for another process, which is downloading {source.name}.")
            stack.enter_context(WeakFileLock(path))
        yield


def _missing(source: ModelSource, names: Sequence[str]) -> list[str]:
    return [name for name in names if try_to_load_from_cache(source.location, name, revision=source.revision) is None]


def _download(source: ModelSource, names: Sequence[str]) -> None:
    with closing(_Display(source.name, len(names))) as display, ThreadPoolExecutor(_PARALLEL_FILES) as pool:

        class Counter(tqdm):
            """What the Hub's client takes for one file's bar."""

            def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(disable=True)
                display.add_file(total or 0)
                self.update(initial)

            def update(self, n: float | None = 1) -> None:
                display.advance(n or 0)

            def update_transfer(self, *_: Any, **__: Any) -> None:
                """Xet also counts compressed bytes, and makes a second bar for them unless the first takes them."""

            set_transfer_postfix_str = update_transfer

        def download(name: str) -> None:
            cached_file(source.location, name, revision=source.revision, tqdm_class=Counter)

        try:
            list(pool.map(download, names))
        except BaseException:
            display.abandoned = True
            raise


class _Display:
    """The progress of a download: a bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, name: str, files: int) -> None:
        self.abandoned = False
        """Ends the other files' threads after a failure or an interrupt, which would wait for them."""
        self._title, self._files = f"Downloading {printable(name)}", files
        self._sizes: list[int] = []
        self._next_line_at = 0.0
        self._lock = threading.Lock()
        self._shown = not constants.HF_HUB_DISABLE_PROGRESS_BARS
        figures = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            *figures,
            console=Console(stderr=True, force_jupyter=False),
            disable=not (self._shown and sys.stderr.isatty()),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(self._title, total=None)

    def add_file(self, size: int) -> None:
        with self._lock:
            self._sizes.append(size)
            # Files that have not begun are taken to be like the others.
            self._bar.update(self._task, total=sum(self._sizes) * self._files // len(self._sizes))
            self._bar.start()

    def advance(self, amount: float) -> None:
        if self.abandoned:
            raise InterruptedError("The download was abandoned.")
        with self._lock:
            self._bar.advance(self._task, amount)
            if time.monotonic() >= self._next_line_at:
                self._next_line_at = time.monotonic() + _LINE_SECONDS
                self._print_line()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        elif self._sizes and not self.abandoned:
            self._print_line()

    def _print_line(self) -> None:
        if self._shown and self._bar.disable:
            (task,) = self._bar.tasks
            sys.stderr.write(f"{self._title}: {format_bytes(task.completed)} of {format_bytes(task.total or 0)}\n")
            sys.stderr.flush()

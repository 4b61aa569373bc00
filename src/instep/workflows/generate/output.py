"""The output file, on rank 0. It is its own record: each line has the key of the prompt and settings that made it."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from instep.errors import InputError, InstepError
from instep.ledger import appending_to_output, write_output
from instep.text import json_line
from instep.workflows.generate.lines import Line
from instep.workflows.generate.results import Outcome

_OPENING = b'{"index": '
_TORN = re.compile(rb'\{"index": \d+, "sample": \d+, "reply": "')
_FIELDS = {"index", "sample", "reply", "ended", "tokens", "label", "key"}


class ReplyFile:
    """The file that holds, or will hold, the lines of some prompts in their order. Each prompt has a key."""

    def __init__(self, path: Path, keys: Sequence[str], lines_per_prompt: int, start_over: bool) -> None:
        self.path, self.keys = path, keys
        self._lines_per_prompt, self._start_over = lines_per_prompt, start_over
        self._file: BinaryIO

    def finished(self) -> tuple[list[Outcome], int]:
        """The prompts whose lines are all there, and the bytes that those take. Any other contents are refused."""
        outcomes: list[Outcome] = []
        size, group = 0, []
        for number, (line, end) in enumerate(self._lines(), 1):
            if self._start_over:
                continue
            if len(outcomes) == len(self.keys) or line["key"] != self.keys[len(outcomes)]:
                raise InputError(
                    f"From line {number:,} on, --out {self.path} holds replies of another model, to other prompts or "
                    "with other settings, or lines were taken out. Name another file, or pass --start-over."
                )
            group.append(line)
            if len(group) == self._lines_per_prompt:
                outcomes.append(Outcome.of(group))
                size, group = end, []
        return outcomes, size

    @contextmanager
    def appending(self) -> Iterator[list[Outcome]]:
        """Lock the file for `add`, and drop a prompt's unfinished lines. Gives the finished prompts."""
        with ExitStack() as stack:
            with self._writing():
                if is_there := self.path.exists():
                    self._file = stack.enter_context(self._locked())
                outcomes, size = self.finished()
                if not is_there or self._start_over or not self.path.stat().st_size:
                    write_output(self.path, "")
                    self._file = stack.enter_context(self._locked())
                stack.enter_context(appending_to_output(self.path))
                self._file.truncate(size)
            yield outcomes

    def add(self, lines: Sequence[Line]) -> None:
        left = memoryview("".join(map(json_line, lines)).encode())
        with self._writing():
            while left:
                left = left[self._file.write(left) :]
            os.fsync(self._file.fileno())

    def _lines(self) -> Iterator[tuple[Line, int]]:
        """Each whole line, and where it ends. A kill may have left the start of one more."""
        if not self.path.is_file():
            return
        try:
            with self.path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    if number > 1 and not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                        return
                    if (line := _parsed(text)) is None and not _is_torn(text):
                        raise InputError(
                            f"Line {number:,} of --out {self.path} is not one that instep generate wrote, so the file "
                            "was left as it is. Name another file."
                        )
                    if line and text.endswith(b"\n"):
                        yield line, file.tell()
        except OSError as error:
            raise InputError(f"Can't read the replies so far in --out {self.path}: {error.strerror}.") from error

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with self.path.open("ab", buffering=0) as file:
            with suppress(OSError):  # some file systems have no locks
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"Another job is writing {self.path}. Stop it, or name another --out.") from None
            yield file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InstepError(
                f"Could not add to {self.path}: {error.strerror}. Once that is mended, the same command continues."
            ) from error


def _parsed(text: bytes) -> Line | None:
    with suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(text), dict) and line.keys() >= _FIELDS:
            return line
    return None


def _is_torn(text: bytes) -> bool:
    """Whether a file's only line is the start of a reply's. With none before it, more of it must fit."""
    return not text.endswith(b"\n") and _TORN.match(text) is not None

"""Standard output and error that may fail at any write: a closed terminal, a pipe to `head`, a full disk."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import IO, Any

from instep.console.messages import say
from instep.errors import EXIT_OUTPUT_LOST, InstepError


class OutputLostError(InstepError):
    """Standard output could not be written. Libraries don't take it for an OSError of their own to handle."""

    def __init__(self, cause: OSError, stream: IO[Any]) -> None:
        super().__init__(f"Could not write to standard output: {cause.strerror}.")
        self.exit_status = EXIT_OUTPUT_LOST
        if isinstance(cause, ConnectionError):
            self.exit_status = 128 + signal.SIGPIPE
        elif cause.errno == errno.EIO and not stream.seekable():  # a terminal that has hung up, and not a failing disk
            self.exit_status = 128 + signal.SIGHUP

    @property
    def reader_has_gone(self) -> bool:
        """Whether nobody wants the rest of the output, in which case there is nothing to say."""
        return self.exit_status != EXIT_OUTPUT_LOST


class _GuardedStream:
    """A stream whose failed writes go to `on_loss`, which may raise or let the program go on."""

    def __init__(self, stream: IO[Any] | None, on_loss: Callable[[OutputLostError], None]) -> None:
        # Python has None for a stream that was closed before it began.
        self._stream: Any = stream or open(os.devnull, "w")  # noqa: SIM115
        self._on_loss = on_loss

    def write(self, text: Any) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    @property
    def buffer(self) -> "_GuardedStream":
        return _GuardedStream(self._stream.buffer, self._on_loss)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self._on_loss(OutputLostError(error, self._stream))
        except OutputLostError as error:  # from a guard further in
            self._on_loss(error)


def guard_streams() -> None:
    """For the rest of this process, raise `OutputLostError` at the first loss of output, and drop lost messages."""
    has_raised = False

    def raise_first(error: OutputLostError) -> None:
        nonlocal has_raised
        if not has_raised:  # what is left in the buffer fails again at every flush on the way out
            has_raised = True
            raise error

    sys.stdout, sys.stderr = _GuardedStream(sys.stdout, raise_first), _GuardedStream(sys.stderr, lambda error: None)


@contextmanager
def printing_results(rescue: Callable[[], str]) -> Iterator[None]:
    """Inside, results are printed. If the disk has no room, `rescue` keeps them elsewhere and says where."""
    try:
        yield
        sys.stdout.flush()
    except OutputLostError as error:
        if not error.reader_has_gone:
            error.args = (f"{error} {rescue()}",)
        raise


@contextmanager
def outliving_output() -> Iterator[list[OutputLostError]]:
    """Inside, work that is saved in files goes on when its output is lost.

    Gives a list that gets the first loss other than of the reader, which is reported when it happens.
    """
    faults: list[OutputLostError] = []

    def go_on(error: OutputLostError) -> None:
        if not error.reader_has_gone and not faults:
            faults.append(error)
            say(f"error: {error} The run goes on, and its folder has all metrics.")

    stdout: Any = _GuardedStream(sys.stdout, go_on)
    stderr: Any = _GuardedStream(sys.stderr, lambda error: None)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield faults
        finally:
            stdout.flush()

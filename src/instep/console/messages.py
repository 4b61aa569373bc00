"""A command's output: its console, and its messages and notices on standard error."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, Literal

from instep.notices import logger
from instep.text import printable

if TYPE_CHECKING:
    from rich.console import Console


def console(*, stderr: bool = False) -> "Console":
    """A console that prints text as it is: no markup, emoji codes or highlighting."""
    from rich.console import Console

    # Under NO_COLOR rich still sends bold and dim, which the convention allows, but logs are better without.
    colors: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    # A notebook asks for colours, but can't move the cursor. And rich would make each line an HTML output there.
    interactive = None if (sys.stderr if stderr else sys.stdout).isatty() else False
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    return Console(stderr=stderr, color_system=colors, force_interactive=interactive, **plain)


def say(message: str) -> None:
    """Write to standard error in one piece, so that ranks' lines don't mix."""
    sys.stderr.write(fitted(message, sys.stderr) + "\n")
    sys.stderr.flush()


def show(text: str) -> None:
    """Print words for people on standard output."""
    print(fitted(text, sys.stdout), flush=True)


def fitted(text: str, stream: IO[str]) -> str:
    """The text made safe to show, and wrapped between words if the stream is a terminal."""
    if not stream.isatty():
        return printable(text)
    from instep.console.wrapping import terminal_width, wrapped

    return wrapped(printable(text), terminal_width())


class _NoticeHandler(logging.Handler):
    """Prints each notice once, on rank 0. The engine tells all ranks of what happens on one alone."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if os.environ.get("RANK", "0") == "0" and message not in self._shown:
            self._shown.add(message)
            say(f"note: {message}")


def show_notices() -> None:
    """Print notices for the rest of this process, as a command does."""
    logger.handlers = [_NoticeHandler()]
    logger.propagate = False


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print notices during a Python call, unless the program has set up logging of its own."""
    handler = logging.NullHandler() if logger.hasHandlers() else _NoticeHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

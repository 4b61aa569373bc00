"""Where the command's words go."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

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
    moves = None if (sys.stderr if stderr else sys.stdout).isatty() else False
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    return Console(stderr=stderr, color_system=colors, force_interactive=moves, **plain)


def say(message: str) -> None:
    """Write to standard error in one piece, so that ranks' lines don't mix."""
    sys.stderr.write(printable(message) + "\n")
    sys.stderr.flush()


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # What happens on one rank alone, the engine tells all ranks, so the first can speak for them.
        if os.environ.get("RANK", "0") == "0" and message not in self._shown:
            self._shown.add(message)
            say(f"note: {message}")


def show_notices() -> None:
    logger.handlers = [_Notices()]
    logger.propagate = False


@contextmanager
def showing_notices() -> Iterator[None]:
    """For a Python call. A program that has set up logging keeps its own way."""
    handler = logging.NullHandler() if logger.hasHandlers() else _Notices()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

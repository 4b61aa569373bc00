"""The start and end of every process that instep owns: a command, or a rank of a Python call."""

import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from instep.console import messages, streams
from instep.jobs import termination
from instep.jobs.gc_tuning import collect_rarely


def run_as_process(work: Callable[[list[str]], int]) -> NoReturn:
    """Call `work(argv)` with signals and notices set up, and exit with its status or its error's."""
    termination.install()
    messages.show_notices()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply or a path may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    streams.guard_streams()
    # transformers' own bars and advice would repeat on every rank; what matters of them is reported as a notice.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Each device's entry imports its own plug-in. Left to torch, a broken one would fail every `import torch`.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        termination.accept_signals()
        collect_rarely()
        try:
            status = work(sys.argv[1:])
        except SystemExit:  # as after --help
            sys.stdout.flush()
            raise
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        status = termination.report(error)
    termination.exit_process(status)

"""The `instep` command."""

import io
import os
import sys
from importlib import import_module
from typing import NoReturn

from instep.cli import console, endings
from instep.errors import InputError
from instep.text import suggestion

# Each has a module in this package with `main(argv) -> int`, imported only when it is asked for.
COMMANDS = {
    "sft": "fine-tune a model on conversations or text",
    "chat": "talk to a model",
    "export": "write a model from a run's checkpoint",
    "data": "show what a model would be trained on",
    "doctor": "check this machine's devices and collectives",
    "bench": "measure collectives",
}


def main() -> NoReturn:
    endings.install()
    console.show_notices()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply or a path may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # transformers' own bars and advice would repeat on every rank; what matters of them is reported as a notice.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Each device's entry imports its own plug-in. Left to torch, a broken one would fail every `import torch`.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        endings.accept_signals()
        status = run(sys.argv[1:])
    except (Exception, KeyboardInterrupt) as error:
        status = endings.report(error)
    endings.leave(status)


def run(argv: list[str]) -> int:
    """Run one command in this process. Errors are raised."""
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:8} {summary}" for name, summary in COMMANDS.items())
        print(f"usage: instep COMMAND [options]\n\n{listing}\n\ninstep COMMAND --help lists a command's options.")
        return 0
    if argv[0] == "--version":
        from importlib.metadata import version

        print(f"instep {version('instep')}")
        return 0
    if argv[0] not in COMMANDS:
        hint = suggestion(argv[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {argv[0]!r}.{hint}")
    return import_module(f"instep.cli.{argv[0]}").main(argv[1:])

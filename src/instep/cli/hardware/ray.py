"""`instep ray`: another command, run on a Ray cluster."""

from instep.console.messages import show
from instep.errors import InputError
from instep.jobs.command import on_ray
from instep.recipes.registry import RECIPES
from instep.text import suggestion

_COMMANDS = (*RECIPES, "pipeline", "score", "eval", "compare", "generate", "doctor", "bench")
_HELP = f"""usage: instep ray COMMAND [options]

Run a command on a Ray cluster, through Ray Train: the one that RAY_ADDRESS names, or that this host is part of.
The command is one of {", ".join(_COMMANDS)}.

  --processes N     Workers in the whole cluster. By default one for each accelerator, or on CPU for each node.
  --max-restarts N  How often to restart from the last checkpoint after a fault, such as a lost worker.

All other options are the command's own."""


def main(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        show(_HELP)
        raise SystemExit(0)  # as every command's parser does
    if argv[0] not in _COMMANDS:
        hint = suggestion(argv[0], _COMMANDS) or f" Write one of {', '.join(_COMMANDS)} first, and then its options."
        raise InputError(f"instep ray can't run {argv[0]!r}.{hint}")
    from instep.cli.main import run

    with on_ray(argv):
        return run(argv)

"""The `instep` command: the list of commands, and dispatch to their modules.

Each but the recipes has a module in its subject's folder with `main(argv) -> int`, imported only when it is asked for.
"""

from importlib import import_module
from typing import NoReturn

from instep.console.messages import show
from instep.errors import InputError
from instep.jobs.entry import run_as_process
from instep.recipes.registry import RECIPES
from instep.text import suggestion

_BY_FOLDER = {
    "training": {
        **{name: recipe.summary for name, recipe in RECIPES.items()},
        "pipeline": "sft, reward and ppo in one command",
        "data": "show what a model would be trained on",
        "plan": "estimate a job's memory under each strategy",
    },
    "inference": {
        "chat": "talk to a model",
        "generate": "write a model's replies to a file of prompts, and score them",
        "score": "score replies with a reward model",
        "compare": "put models' answers side by side",
        "eval": "measure a saved model on held-out data",
        "serve": "serve a model through OpenAI's API",
        "verify": "check that a server answers as a run's model does",
    },
    "results": {
        "report": "draw runs' curves in an HTML page",
        "export": "write a model from a run's checkpoint",
    },
    "hardware": {
        "ray": "run a command on a Ray cluster, as in: instep ray sft ...",
        "doctor": "check this machine's devices and collectives",
        "bench": "measure collectives",
    },
}
COMMANDS = {name: summary for commands in _BY_FOLDER.values() for name, summary in commands.items()}


def main() -> NoReturn:
    run_as_process(run)


def run(argv: list[str]) -> int:
    """Run one command in this process. Errors are raised."""
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
        show(f"usage: instep COMMAND [options]\n\n{listing}\n\ninstep COMMAND --help lists a command's options.")
        return 0
    if argv[0] == "--version":
        from importlib.metadata import version

        print(f"instep {version('instep')}")
        return 0
    if argv[0] not in COMMANDS:
        hint = suggestion(argv[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {argv[0]!r}.{hint}")
    if argv[0] in RECIPES:
        from instep.cli.training.recipes import train

        return train(argv[0], argv[1:])
    folder = next(folder for folder, commands in _BY_FOLDER.items() if argv[0] in commands)
    return import_module(f"instep.cli.{folder}.{argv[0]}").main(argv[1:])

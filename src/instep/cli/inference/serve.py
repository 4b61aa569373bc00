"""`instep serve`: a model behind OpenAI's API."""

import os
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import say
from instep.endpoint import KEY_VARIABLE
from instep.errors import InputError
from instep.jobs.command import run_on_ranks
from instep.workflows.serve.config import ServeConfig
from instep.workflows.serve.listener import base_url, listen

if TYPE_CHECKING:
    from instep.distributed.world import World


def main(argv: list[str]) -> int:
    config = parser.parse(ServeConfig, argv, command="serve", positional=("model",))
    if missing := [name for name in ("starlette", "uvicorn", "pydantic") if not find_spec(name)]:
        raise InputError(f"instep serve needs {' and '.join(missing)}. Run: pip install 'instep[serve]'")
    key = os.environ.get(KEY_VARIABLE, "").strip() or None

    def job(world: "World") -> None:
        from instep.workflows.serve.server import Server

        server = Server(config, world, key)
        say(f"Serving {server.model.name} at {base_url(listener)}. Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):  # which is how a server is meant to end
            server.run(listener)

    with listen(config.host, config.port, has_key=bool(key)) as listener:
        return run_on_ranks(job, device=config.device, processes=1, max_memory=config.max_memory)

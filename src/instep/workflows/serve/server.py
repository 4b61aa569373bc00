"""The running server: uvicorn on a thread of its own, and the model on the caller's."""

import socket
import threading

import uvicorn

from instep.distributed.world import World
from instep.errors import InputError
from instep.units import parse_bytes
from instep.workflows.serve.app import make_app
from instep.workflows.serve.config import ServeConfig
from instep.workflows.serve.guard import Guard
from instep.workflows.serve.served_model import ServedModel
from instep.workflows.serve.worker import Worker

_SPARE_CONNECTIONS = 256
"""Beyond one for each reply. Further ones get status 503, which bounds the bodies that are held at a time."""


class Server:
    """A loaded model behind OpenAI's API."""

    def __init__(self, config: ServeConfig, world: World, key: str | None) -> None:
        if world.size > 1:
            raise InputError(f"instep serve runs in one process, and the launcher started {world.size}.")
        self.model = ServedModel(config)
        self.worker = Worker(self.model.chat.load(world, config.precision), config.max_replies)
        app = Guard(make_app(self.model, self.worker), key, int(parse_bytes(config.max_body)))
        settings = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            limit_concurrency=config.max_replies + _SPARE_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        self._http = uvicorn.Server(settings)

    def run(self, listener: socket.socket) -> None:
        """Serve until the worker is stopped, or a signal interrupts."""

        def answer() -> None:
            try:
                self._http.run([listener])
            finally:
                self.worker.stop()

        thread = threading.Thread(target=answer, name="instep-http", daemon=True)
        thread.start()
        try:
            self.worker.run()
        finally:
            self._http.should_exit = True
            thread.join()

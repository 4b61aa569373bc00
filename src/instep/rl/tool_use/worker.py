"""What runs in a worker process: tools and environments, one request at a time.

Requests run on the main thread, since tools that were written for TRL may use signals, or objects bound to a thread.
"""

import dataclasses
import inspect
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from instep.errors import InputError
from instep.rl.tool_use.copying import pickled_copy
from instep.rl.tools import Toolbox, awaited, error_fields, raised_at, result_fields, text_of_blocks
from instep.text import describe_error

_NO_TOOLS = ("reset", "get_reward", "get_user_turn")

Factories = Mapping[str | None, Callable[[], Any]]
"""What makes each environment, by the name that rows choose it by."""


@dataclass(frozen=True)
class Request:
    """A call of one of `Host`'s methods."""

    method: Literal["describe", "reset", "call", "get_user_turn", "finish"]
    arguments: tuple[Any, ...]
    seed: int
    """For the global random number generators, so that a tool which draws from them is repeatable."""
    seconds: float


@dataclass(frozen=True)
class Response:
    """A request's value, or why it has none."""

    value: Any = None
    """Of a request that raised, the error as a tool's result."""
    seconds: float = 0.0
    error: str | None = None
    """What the request raised, or that it ended the process."""
    where: str = ""
    """The line of the user's that raised it."""
    is_misuse: bool = False
    """Whether the error is a whole message for the user, which no model could act on."""
    timed_out: bool = False


@dataclass(frozen=True)
class Description:
    """What an environment offers."""

    key: str | None
    """The name that rows choose it by."""
    name: str
    """That of its class."""
    schemas: list[dict[str, Any]]
    """Its tools, after those of --tools."""
    has_reward: bool
    answers_as_user: bool


class Host:
    """A worker's tools and environments. An environment is made once, and reset for each episode."""

    def __init__(self, tools: Toolbox, factories: Factories, max_output: int) -> None:
        self._shared, self._factories, self._max_output = tools, factories, max_output
        self._made: dict[str | None, tuple[Any, Toolbox]] = {}
        self._environment: Any = None
        self._tools = tools

    def describe(self, key: str | None) -> Description:
        self._choose(key)
        has_reward, answers = (hasattr(type(self._environment), name) for name in ("get_reward", "get_user_turn"))
        return Description(key, type(self._environment).__name__, self._tools.schemas, has_reward, answers)

    def reset(self, key: str | None, row: Mapping[str, Any], seed: int) -> str | None:
        self._choose(key)
        _seed(seed)  # again, so that it does not matter whether this worker had to make the environment
        return self._text("reset", self._environment.reset(**row))

    def call(self, name: str, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
        """The fields of the tool's turn, and whether its text was cut."""
        return self.cut(result_fields(self._tools.run(name, arguments)))

    def cut(self, fields: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        if (excess := len(fields["content"]) - self._max_output) <= 0:
            return fields, False
        return {"content": f"{fields['content'][: self._max_output]}\n[{excess} more characters were cut]"}, True

    def get_user_turn(self, reply: str) -> str | None:
        return self._text("get_user_turn", self._environment.get_user_turn(reply))

    def finish(self, has_reward: bool, copies: bool) -> tuple[float | None, bytes | None]:
        """The environment's reward, and a pickled copy of it for reward functions."""
        environment = self._environment
        reward = awaited(environment.get_reward()) if has_reward else None
        if reward is not None and (isinstance(reward, str | bytes) or not hasattr(reward, "__float__")):
            raise InputError(f"get_reward gave {repr(reward)[:60]}, which is neither a number nor None")
        return None if reward is None else float(reward), pickled_copy(environment) if copies else None

    def close(self) -> None:
        """Let go of the environments, so that their finalizers run."""
        self._made.clear()
        self._environment, self._tools = None, self._shared

    def _choose(self, key: str | None) -> None:
        if key not in self._made:
            environment = self._factories[key]()
            names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
            if "reset" not in names:
                raise InputError(f"{type(environment).__name__} has no method reset(self, **row) to begin an episode")
            methods = [getattr(environment, name) for name in names if name[0] != "_" and name not in _NO_TOOLS]
            self._made[key] = environment, Toolbox([*self._shared.functions, *methods])
        self._environment, self._tools = self._made[key]

    @staticmethod
    def _text(method: str, given: Any) -> str | None:
        given = text_of_blocks(awaited(given))
        if not isinstance(given, str | None):
            raise InputError(f"{method} gave {repr(given)[:60]}, and not text or None")
        return given if given is None else "".join(given)  # a subclass may be of a module that only this process has


def serve(connection: Connection, host: Host) -> None:
    """Answer requests until the other end closes. Each is first acknowledged with None, which starts its clock."""
    with suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            connection.send(None)
            response = _respond(host, request)
            sys.stdout.flush()
            connection.send(response)
    host.close()


class _TimeIsUp(BaseException):
    """Not an Exception, so that a tool's own `except Exception` lets it through."""


def _respond(host: Host, request: Request) -> Response:
    _seed(request.seed)
    began = time.monotonic()
    try:
        with _interrupted_after(request.seconds):
            response = Response(getattr(host, request.method)(*request.arguments))
    except _TimeIsUp:
        response = Response(timed_out=True)
    except InputError as error:
        response = Response(error=str(error).rstrip("."), is_misuse=True)
    except BaseException as error:
        response = Response(host.cut(error_fields(error)), error=describe_error(error), where=raised_at(error))
    seconds = time.monotonic() - began
    if seconds > request.seconds:  # also if it could not be interrupted, so that the grace decides nothing
        response = Response(timed_out=True)
    return dataclasses.replace(response, seconds=seconds)


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `_TimeIsUp` inside when the time has passed. SIGALRM is left to the tools."""

    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    signal.signal(signal.SIGUSR2, interrupt)
    timer.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, lambda *_: None)
        timer.cancel()
        timer.join()


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)

"""The process in which a reward function runs. It needs only the standard library, and starts in milliseconds.

It is told what to load, and then what to score, in JSON. It answers {"result": ...} or {"error": "..."}.
"""

import faulthandler
import importlib.util
import inspect
import json
import math
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_ARGUMENTS = ("prompts", "replies", "rows")
_GRACE_SECONDS = 5


class _MisuseError(Exception):
    """A function that breaks the calling convention. The message completes "The reward function NAME ..."."""


def serve(connection: Connection, function: Callable[..., Any] | None = None) -> None:
    """Answer requests until the other end closes. Without `function`, the first request names one.

    Stop signals are ignored: a scheduler sends them to every process of a job, and the step in hand still needs its
    rewards.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    with open(os.devnull, "w") as nowhere:
        while True:
            try:
                request = json.loads(connection.recv_bytes())
            except (EOFError, OSError):
                return
            # The trainer ends a call that takes too long. This does, if the trainer has been killed.
            faulthandler.dump_traceback_later(request["seconds"] + _GRACE_SECONDS, exit=True, file=nowhere)
            try:
                if function is None:
                    function = _load(request)
                    answer: dict[str, Any] = {"result": None}
                else:
                    answer = {"result": _call(function, request)}
            except _MisuseError as error:
                answer = {"error": str(error)}
            except BaseException as error:
                answer = {"error": _described(error)}
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            try:
                connection.send_bytes(json.dumps(answer).encode())
            except OSError:
                return


def _load(request: Mapping[str, Any]) -> Callable[..., Any]:
    if request["kind"] == "regex":
        pattern = re.compile(request["target"])
        return lambda prompts, replies, rows: [pattern.search(reply) is not None for reply in replies]
    file = os.path.abspath(request["target"])
    sys.path[:] = [os.path.dirname(file), *request["path"]]
    spec: Any = importlib.util.spec_from_file_location("instep_reward", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode can hide an edit made within the same second.
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec"), vars(module))
    function = getattr(module, request["function"], None)
    if not callable(function):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise _MisuseError(f"is not in its file, which defines {', '.join(own) or 'no function'}")
    _takes_keywords(function)  # refuses a wrong signature
    return function


def _takes_keywords(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    with suppress(TypeError):
        signature.bind(**dict.fromkeys(_ARGUMENTS))
        return True
    with suppress(TypeError):
        signature.bind(*_ARGUMENTS)
        return False
    raise _MisuseError(f"takes {signature}, but is called with (prompts, replies, rows)")


def _call(function: Callable[..., Any], request: Mapping[str, Any]) -> list[float | None]:
    arguments = {name: request[name] for name in _ARGUMENTS}
    count = len(request["replies"])
    result = function(**arguments) if _takes_keywords(function) else function(*arguments.values())
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    if result is None:
        return [None] * count
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise _MisuseError(f"returned {repr(result)[:60]}, and not a list with a number for each reply")
    if len(values := list(result)) != count:
        raise _MisuseError(f"returned a list of {len(values)} for {count} replies")
    return [_number(value) for value in values]


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise _MisuseError(f"gave a reply the reward {repr(value)[:60]}, which is neither a number nor None")
    return float(value) if math.isfinite(value) else None


def _described(error: BaseException) -> str:
    """The error, with the innermost line of the file that holds the function."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" (line {own[-1].lineno} of {os.path.basename(own[-1].filename)})" if own else ""
    return f"raised {type(error).__name__}: {str(error)[:300]}{where}"


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # or a program that the function starts would hide this process's end
    serve(Connection(descriptor))

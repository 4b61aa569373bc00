"""The process in which a reward function runs. It needs only the standard library, and starts in milliseconds.

It is told what to load, and then what to score, in JSON. It answers {"result": ...} or {"error": "..."}. An error that
another try could mend also has "retry_after", the least seconds to wait.
"""

import base64
import faulthandler
import importlib.util
import inspect
import json
import math
import os
import pickle
import re
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from types import CodeType, SimpleNamespace
from typing import Any

_ARGUMENTS = ("prompts", "replies", "rows")
_GRACE_SECONDS = 5


class _MisuseError(Exception):
    """A function that breaks the calling convention. The message completes "The reward function NAME ..."."""


def serve(connection: Connection, function: Callable[..., Any] | None = None) -> None:
    """Answer requests until the other end closes. Without `function`, the first request names one.

    Stop signals are ignored: a scheduler sends them to every process of a job, and the trainer would take this one's
    end for a fault.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
        # A function that runs code in a process of its own ends that with SIGTERM, and then waits for it.
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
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
                    answer: dict[str, Any] = {"result": describe(function)}
                else:
                    answer = _call(function, request)
            except _MisuseError as error:
                answer = {"error": str(error)}
            except Exception as error:
                answer = {"error": described(error), "retry_after": retry_after(error)}
            except BaseException as error:
                answer = {"error": described(error)}
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            try:
                connection.send_bytes(json.dumps(answer, default=str).encode())
            except OSError:
                return


def _load(request: Mapping[str, Any]) -> Callable[..., Any]:
    if request["kind"] == "regex":
        pattern = re.compile(request["target"])
        return lambda prompts, replies, rows: [pattern.search(reply) is not None for reply in replies]
    sys.path[:] = request["path"]
    if request["kind"] == "judge":
        return importlib.import_module("instep.rl.rewards.judge").Judge(json.loads(request["target"]))
    if request["kind"] == "math":
        same_math = importlib.import_module("instep.rl.rewards.verifiers").same_math
        same_math("1", "1")  # the first call imports and builds a parser, which no reply's time should pay for
        return lambda reply, answer: [same_math(reply, answer)]
    return load_function(request["target"], request["function"], module_name="instep_reward")


def load_function(file: str, name: str, *, module_name: str) -> Callable[..., Any]:
    """Run a user's file as a module, which may import its neighbours, and give its function of that name."""
    file = os.path.abspath(file)
    sys.path.insert(0, os.path.dirname(file))
    spec: Any = importlib.util.spec_from_file_location(module_name, file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode can hide an edit made within the same second.
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec"), vars(module))
    function = getattr(module, name, None)
    if not callable(function):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise _MisuseError(f"is not in its file, which defines {', '.join(own) or 'no function'}")
    return function


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    """The fields of a `calling.Signature`."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def binds(*arguments: str, **keywords: None) -> bool:
        with suppress(TypeError):
            return signature.bind(*arguments, **keywords) is not None
        return False

    leading = [p.name for p in single if p.kind != p.KEYWORD_ONLY]
    return {
        "text": "(" + ", ".join(str(p.replace(annotation=p.empty, default=p.empty)) for p in parameters) + ")",
        "names": [p.name for p in single if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in single if p.default is p.empty],
        "has_kwargs": any(p.kind == p.VAR_KEYWORD for p in parameters),
        "positional": [*leading, *_ARGUMENTS[len(leading) :]][:3] if binds(*_ARGUMENTS) else None,
        "takes_three_keywords": binds(**dict.fromkeys(_ARGUMENTS)),
        "mentions": sorted({word for word in _mentions(function, depth=4) if word.isidentifier()}),
    }


def _mentions(thing: Any, depth: int) -> Iterator[str]:
    """The strings and parameters in a function's code, and in that of the functions which it wraps."""
    if isinstance(thing, str):
        yield thing
    elif isinstance(thing, CodeType):
        yield from thing.co_varnames[: thing.co_argcount + thing.co_kwonlyargcount]
        for constant in thing.co_consts:
            yield from _mentions(constant, depth)
    elif callable(thing) and depth:
        parts = [thing.func] if isinstance(thing, partial) else [getattr(thing, "__code__", type(thing).__call__)]
        for cell in getattr(thing, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        for part in parts:
            yield from _mentions(part, depth - 1)


def _call(function: Callable[..., Any], request: Mapping[str, Any]) -> dict[str, Any]:
    if request["style"] == "judge":  # it words its own errors, and knows which to try again
        return function(**request["arguments"])
    arguments, count, style = request["arguments"], request["count"], request["style"]
    metrics: list[tuple[str, float]] = []
    extras: dict[str, list[Any]] = {}
    if style == "trl":
        objects: dict[str, Any] = {
            "trainer_state": SimpleNamespace(**arguments.get("trainer_state", {})),
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
        }
        if "environments" in request:  # pickled by the run's own tool workers
            objects["environments"] = [pickle.loads(base64.b64decode(data)) for data in request["environments"]]
        arguments = {name: objects.get(name, value) for name, value in arguments.items()}
    result = function(*arguments.values()) if style == "positions" else function(**arguments)
    if isinstance(result, Awaitable):
        result = _event_loop().run_until_complete(result)
    if result is None and style != "trl":
        result = [None] * count
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise _MisuseError(f"returned {repr(result)[:60]}, and not a list with a number for each reply")
    if len(values := list(result)) != count:
        raise _MisuseError(f"returned a list of {len(values)} for {count} replies")
    return {"result": [_number(value) for value in values], "metrics": metrics, "extras": extras}


@cache
def _event_loop() -> Any:
    """One loop for all calls, since a client or semaphore that a function keeps is bound to the first that it meets."""
    import asyncio

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise _MisuseError(f"gave a reply the reward {repr(value)[:60]}, which is neither a number nor None")
    return float(value)


def retry_after(error: BaseException) -> float:
    """The seconds that an error or its cause asks to wait, where urllib, requests, httpx and aiohttp keep them."""
    from email.utils import parsedate_to_datetime

    for cause in (error, error.__cause__ or error.__context__):
        values = [getattr(cause, "retry_after", None)]
        for holder in (cause, getattr(cause, "response", None)):
            with suppress(AttributeError):
                values += [value for key, value in holder.headers.items() if key.lower() == "retry-after"]  # type: ignore[union-attr]
        for value in filter(None, values):
            with suppress(TypeError, ValueError):
                return max(0.0, float(value))
            with suppress(ValueError):
                return max(0.0, parsedate_to_datetime(str(value)).timestamp() - time.time())
    return 0.0


def described(error: BaseException) -> str:
    """The error, with the innermost line of the file that holds the function. Call it where it is caught."""
    if isinstance(error, _MisuseError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" (line {own[-1].lineno} of {os.path.basename(own[-1].filename)})" if own else ""
    return f"raised {type(error).__name__}: {str(error)[:300]}{where}"


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # or a program that the function starts would hide this process's end
    serve(Connection(descriptor))

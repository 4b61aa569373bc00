"""The user's tools: typed functions with docstrings, shown to a model as schemas and run when it calls them."""

import asyncio
import hashlib
import inspect
import json
import os
import sys
import traceback
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from instep.data.schema.messages import Message
from instep.errors import InputError
from instep.rl.rewards.config import FunctionName
from instep.text import describe_error, suggestion

MODULE_PREFIX = "instep_tools_"
"""The start of the names under which users' files are modules."""

Files = dict[str, Mapping[str, Any]]
"""The globals of each file that has been run."""


class Toolbox:
    """Functions that a model may call. They run in the calling process, with all its rights."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        """The tools as a chat template takes them."""
        self.functions = list(dict.fromkeys(functions))
        for function in self.functions:
            schema = _schema(function)
            if (name := schema["function"]["name"]) in self._functions:
                raise InputError(f"Two tools are named {name}, and a model could call only one. Rename the other.")
            self._functions[name] = function
            self.schemas.append(schema)

    @classmethod
    def load(cls, names: Sequence[str], files: Files | None = None) -> Self:
        """The tools named as `file.py:function`, or as `file.py` for all that it defines without a leading `_`."""
        files = {} if files is None else files
        functions = []
        for name in names:
            if isinstance(name, FunctionName):
                functions.append(name.function)
            else:
                file, wanted = file_and_name(name)
                functions += _chosen(run_file(file, files, "--tools"), file, wanted)
        return cls(functions)

    def answer(self, call: Mapping[str, Any]) -> Message:
        """The tool's turn for one of a reply's `tool_calls`. An error is the result, for the model to read."""
        try:
            fields = result_fields(self.run(call["function"]["name"], call["function"]["arguments"]))
        except (Exception, SystemExit) as error:
            fields = error_fields(error)
        return result_turn(call, fields)

    def run(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if name not in self._functions:
            raise LookupError(f"there is no tool {name}, only {', '.join(self._functions)}")
        return awaited(self._functions[name](**arguments))


def awaited(result: Any) -> Any:
    """What a function gave, or if that is an awaitable, what it comes to."""
    if not inspect.isawaitable(result):
        return result
    loop = _event_loop(os.getpid())
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # if it was interrupted, it must not go on during the next call


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop for all of a process's calls, since a client that a tool keeps is bound to the first that it meets."""
    return asyncio.new_event_loop()


def result_turn(call: Mapping[str, Any], fields: Mapping[str, Any]) -> Message:
    identifier = {"tool_call_id": call["id"]} if "id" in call else {}
    return {"role": "tool", "name": call["function"]["name"], **identifier, **fields}


def result_fields(result: Any) -> dict[str, Any]:
    """A result in the form that one in training data takes."""
    result = text_of_blocks(result)
    try:
        text = json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # keys that are no text, or a circle
        return {"content": str(result)}
    plain = json.loads(text)
    return {"content": plain if isinstance(plain, str) else text} | (
        {"result": plain} if isinstance(plain, dict | list) else {}
    )


def error_fields(error: BaseException) -> dict[str, Any]:
    """An exception as a result. Its words stay whole, since they may be a compiler's output or a game's board."""
    return result_fields({"error": f"{type(error).__name__}: {error}"})


def text_of_blocks(result: Any) -> Any:
    """A list of content blocks, which TRL lets a tool give, as its text. Anything else stays as it is."""
    if not (isinstance(result, list) and result):
        return result
    kinds = [block.get("type") if isinstance(block, dict) and len(block) == 2 else None for block in result]
    if not all(kind in ("text", "image") and kind in block for kind, block in zip(kinds, result, strict=True)):
        return result
    if "image" in kinds:
        raise InputError("it gave an image, and only text can go back to the model")
    return "".join(block["text"] for block in result)


def file_and_name(given: str) -> tuple[str, str]:
    """The two parts of `file.py:name`, of which the second may be empty."""
    file, _, name = (given, "", "") if given.endswith(".py") or ":" not in given else given.rpartition(":")
    if file == "python":
        raise InputError(f"{name} was passed from Python. Pass it again there, or name it as file.py:{name}.")
    return file, name


def run_file(file: str, files: Files, setting: str) -> Mapping[str, Any]:
    """A file's globals. It is run once, so that all that is taken from it shares them."""
    path = Path(file).expanduser().absolute()
    if str(path) in files:
        return files[str(path)]
    if not path.is_file():
        raise InputError(f"{setting} names {file}, which is not a file. Write it as tools.py or tools.py:function.")
    sys.path.insert(0, str(path.parent))  # as when Python runs it
    # A module that stays, since pickle, and so a tool's process pool, finds the file's functions through it.
    module = ModuleType(MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"Can't load the tools in {file}: {describe_error(error)}{raised_at(error)}") from error
    return files.setdefault(str(path), vars(module))


def raised_at(error: BaseException) -> str:
    """The innermost line of the first file that is the user's, in brackets."""
    others = tuple(f"{Path(package).parent}{os.sep}" for package in (Path(__file__).parent, asyncio.__file__))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" (line {own[-1].lineno} of {Path(own[-1].filename).name})" if own else ""


def _chosen(names: Mapping[str, Any], file: str, wanted: str) -> list[Callable[..., Any]]:
    own = {
        name: value
        for name, value in names.items()
        if not name.startswith("_") and _is_function(value) and getattr(value, "__module__", "") == names["__name__"]
    }
    if wanted and not callable(names.get(wanted)):
        raise InputError(f"{file} has no function {wanted} to use as a tool.{suggestion(wanted, own)}")
    if not wanted and not own:
        raise InputError(f"{file} defines no function to use as a tool. Name one that it imports as {file}:function.")
    return [names[wanted]] if wanted else list(own.values())


def _is_function(value: Any) -> bool:
    """A decorator may have made an object of it."""
    return inspect.isroutine(value) or (callable(value) and "__wrapped__" in getattr(value, "__dict__", ()))


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its own two kinds, and whatever evaluating an annotation raises
        # A script's function comes to a rank without the globals that only its postponed annotations name.
        known = getattr(inspect.unwrap(function), "__globals__", None)
        if isinstance(error, NameError) and error.name in typing.__all__ and known and error.name not in known:
            known[error.name] = getattr(typing, str(error.name))
            return _schema(function)
        raise InputError(
            f"Can't describe {getattr(function, '__name__', function)} to the model ({describe_error(error)}). A tool "
            'needs a type for each argument, and a docstring that explains each under "Args:". If this is no tool, '
            "begin its name with _, or name a file's tools one by one, as file.py:name."
        ) from error

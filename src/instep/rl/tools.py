"""The user's tools: typed functions with docstrings, shown to a model as schemas and run when it calls them."""

import asyncio
import inspect
import json
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from instep.data.schema.messages import Message
from instep.errors import InputError
from instep.text import describe_error, suggestion

_MODULE = "instep_tools"


class Toolbox:
    """Functions that a model may call. They run in this process, with all its rights."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        """The tools as a chat template takes them."""
        for function in dict.fromkeys(functions):
            schema = _schema(function)
            if (name := schema["function"]["name"]) in self._functions:
                raise InputError(f"Two tools are named {name}, and a model could call only one. Rename the other.")
            self._functions[name] = function
            self.schemas.append(schema)

    @classmethod
    def load(cls, names: Sequence[str]) -> Self:
        """The tools named as `file.py:function`, or as `file.py` for all that it defines without a leading `_`."""
        files: dict[str, Mapping[str, Any]] = {}
        functions = []
        for name in names:
            file, _, wanted = (name, "", "") if name.endswith(".py") or ":" not in name else name.rpartition(":")
            if file not in files:  # once, so that its functions share their globals
                files[file] = _run_file(file)
            functions += _chosen(files[file], file, wanted)
        return cls(functions)

    def answer(self, call: Mapping[str, Any]) -> Message:
        """The tool's turn for one of a reply's `tool_calls`. An error is the result, for the model to read."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            fields = _as_fields(self._run(name, arguments))
        except (Exception, SystemExit) as error:
            fields = _as_fields({"error": describe_error(error)})
        return {"role": "tool", "name": name, **({"tool_call_id": call["id"]} if "id" in call else {}), **fields}

    def _run(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if name not in self._functions:
            raise LookupError(f"there is no tool {name}, only {', '.join(self._functions)}")
        result = self._functions[name](**arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def _as_fields(result: Any) -> dict[str, Any]:
    """A result in the form that one in training data takes."""
    if isinstance(result, str):
        return {"content": result}
    text = json.dumps(result, ensure_ascii=False, default=str)
    plain = json.loads(text)
    return {"content": plain if isinstance(plain, str) else text} | (
        {"result": plain} if isinstance(plain, dict | list) else {}
    )


def _run_file(file: str) -> dict[str, Any]:
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"--tools names {file}, which is not a file. Write it as tools.py or tools.py:function.")
    sys.path.insert(0, str(path.parent))  # as when Python runs it
    try:
        return runpy.run_path(str(path), run_name=_MODULE)
    except (Exception, SystemExit) as error:
        raise InputError(f"Can't load the tools in {file}: {describe_error(error)}") from error


def _chosen(names: Mapping[str, Any], file: str, wanted: str) -> list[Callable[..., Any]]:
    own = {
        name: value
        for name, value in names.items()
        if inspect.isroutine(value) and getattr(value, "__module__", None) == _MODULE and not name.startswith("_")
    }
    if wanted and not callable(names.get(wanted)):
        raise InputError(f"{file} has no function {wanted} to use as a tool.{suggestion(wanted, own)}")
    if not wanted and not own:
        raise InputError(f"{file} defines no function to use as a tool. Name one that it imports as {file}:function.")
    return [names[wanted]] if wanted else list(own.values())


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its own two kinds, and whatever evaluating an annotation raises
        raise InputError(
            f"Can't describe {getattr(function, '__name__', function)} to the model ({describe_error(error)}). A tool "
            'needs a type for each argument, and a docstring that explains each under "Args:". Begin the name of a '
            "function that is no tool with _."
        ) from error

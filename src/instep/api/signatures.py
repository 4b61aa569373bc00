"""A call's signature and help, made from its config, so that a new setting is a keyword with no further code."""

import dataclasses
import inspect
import json
import textwrap
import typing
from collections.abc import Callable, Collection
from inspect import Parameter
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from instep.config import parser

Function = TypeVar("Function", bound=Callable[..., Any])

ROW_SETTINGS = ("data", "eval_data", "sft_data")
MODEL_SETTINGS = ("model", "teacher", "critic", "reference", "reward", "eval_reward")
_FUNCTION_SETTINGS = ("reward", "eval_reward", "loss", "tools", "environment")
_PATH_SETTINGS = ("out", "from_", "run", "chat_template", "converter", *MODEL_SETTINGS)
SETTINGS_HEADING = "\n\nSettings, which are also the command's flags:\n"


def taking_settings(config_class: type, *, without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Show the config's fields in place of a function's `**settings`, to `help`, `inspect` and notebooks.

    The annotations are text, as the stub for editors has them.
    """

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind is not Parameter.VAR_KEYWORD]
        settings = [each for each in parser.settings_of(config_class) if each.name not in without]
        added = [_parameter(each) for each in settings if each.name not in signature.parameters]
        file = Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation="str | PathLike[str] | None")
        in_order = sorted([*added, file, *own], key=lambda parameter: parameter.kind)
        function.__signature__ = signature.replace(parameters=in_order)
        lines = (textwrap.fill(f"{each.name}: {each.help}", 100, subsequent_indent="    ") for each in settings)
        function.__doc__ = inspect.cleandoc(function.__doc__) + SETTINGS_HEADING + "\n".join(lines)
        return function

    return describe


def _parameter(setting: parser.Setting) -> Parameter:
    """A required setting has a default too, since it may come from `config` or `from_`."""
    default = ... if setting.default is dataclasses.MISSING or setting.default == {} else setting.default
    annotation = " | ".join(_accepted(setting.hint, setting.name))
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _accepted(hint: Any, name: str) -> list[str]:
    """The types that a keyword takes, which are more than its field holds. See `values.from_python`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if name in ROW_SETTINGS:
        return ["str", "PathLike[str]", "Iterable[Any]", "None"]
    if origin in (UnionType, typing.Union):
        return list(dict.fromkeys(text for option in arguments for text in _accepted(option, name)))
    if origin in (tuple, list):
        one = _accepted(arguments[0], name)
        by_name = ["Mapping[str, Callable[..., Any]]"] if name == "environment" else []
        return [*one, f"Sequence[{' | '.join(one)}]", *by_name, "None"]
    if origin is dict:
        return ["Mapping[str, Any]"]
    if hint is NoneType:
        return ["None"]
    if hint is not str and origin is not Literal:
        return [hint.__name__]
    text = f"Literal[{', '.join(map(json.dumps, arguments))}]" if origin is Literal else "str"
    others = {"PathLike[str]": _PATH_SETTINGS, "Module": MODEL_SETTINGS, "Callable[..., Any]": _FUNCTION_SETTINGS}
    return [text, *(kind for kind, names in others.items() if name in names), *["int"] * (name == "step")]

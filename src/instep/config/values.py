"""Conversion of flags, YAML nodes and keywords to the types that their fields declare."""

import json
import math
import typing
from collections.abc import Mapping
from numbers import Number
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal

from instep.errors import InputError

if TYPE_CHECKING:
    import yaml

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


def _alternatives(hint: Any) -> list[Any]:
    """The types that a field accepts, collections first, so that one value becomes a collection of one."""
    is_union = typing.get_origin(hint) in (UnionType, typing.Union)
    options = [option for option in (typing.get_args(hint) if is_union else [hint]) if option is not NoneType]
    return sorted(options, key=lambda option: not (_is_sequence(option) or _is_mapping(option)))


def _is_sequence(hint: Any) -> bool:
    return typing.get_origin(hint) in (tuple, list)


def _is_mapping(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (dict, Mapping)


def takes_several(hint: Any) -> bool:
    first = _alternatives(hint)[0]
    return _is_sequence(first) or _is_mapping(first)


def placeholder(hint: Any) -> str:
    """What stands for a value of this type in the help."""
    first = _alternatives(hint)[0]
    if typing.get_origin(first) is Literal:
        return "|".join(map(str, typing.get_args(first)))
    if _is_sequence(first):
        return placeholder(typing.get_args(first)[0])
    return "NAME=VALUE" if _is_mapping(first) else {int: "N", float: "X", Path: "PATH"}.get(first, "TEXT")


def convert(given: Any, hint: Any, where: str) -> Any:
    """A flag's value as the type `hint`. `given` is text, a list of texts, or a switch's state."""
    options = _alternatives(hint)
    texts = given if isinstance(given, list) else [given]
    if _is_mapping(options[0]):
        return _mapping(texts, options[0], where)
    if _is_sequence(options[0]):
        return tuple(convert(text, typing.get_args(options[0])[0], where) for text in texts)
    if isinstance(given, list):
        raise InputError(f"{where} takes one value, not a list.")
    for option in options:
        try:
            return _scalar(str(given), option)
        except (ValueError, KeyError):
            continue
    kinds = (_KINDS.get(option) or "one of " + ", ".join(map(str, typing.get_args(option))) for option in options)
    raise InputError(f"{where} takes {' or '.join(kinds)}, not {given!r}.")


def from_python(given: Any, hint: Any, where: str) -> Any:
    """A keyword's value, held to the same types as a flag's. Functions, which no flag can give, pass as they are."""
    first = _alternatives(hint)[0]
    if given is None and NoneType in typing.get_args(hint):
        return None
    if _is_sequence(first):
        if not isinstance(given, list | tuple):
            given = [] if given is None else [given]
        return tuple(each if callable(each) else from_python(each, typing.get_args(first)[0], where) for each in given)
    if _is_mapping(first) and isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, str | PathLike | Number):
        advice = " Save it in a folder, and name that." if hasattr(given, "save_pretrained") else ""
        raise InputError(f"{where} takes what its flag takes, not an object of type {type(given).__name__}.{advice}")
    return convert(given, hint, where)


def _scalar(text: str, hint: Any) -> Any:
    if hint is bool:
        return _SWITCHES[text.strip().lower()]
    if typing.get_origin(hint) is Literal:
        return {str(choice): choice for choice in typing.get_args(hint)}[text.strip().lower()]
    value = hint(text)
    if hint is float and not math.isfinite(value):
        raise ValueError(text)
    return value


def _mapping(pairs: list[str], hint: Any, where: str) -> dict[str, Any]:
    keeps_text = typing.get_args(hint)[1:] == (str,)
    mapping: dict[str, Any] = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not separator:
            raise InputError(f"{where} takes NAME=VALUE pairs, not {pair!r}.")
        if name in mapping:
            raise InputError(f"{where} gives {name} twice. Keep one of the two.")
        try:
            mapping[name] = text if keeps_text else json.loads(text.lower() if text.lower() in _SWITCHES else text)
        except ValueError:
            mapping[name] = text
    return mapping


def from_node(node: "yaml.Node", hint: Any, where: str) -> Any:
    """A YAML node's value as the type `hint`, converted as a flag's would be."""
    import yaml

    if node.tag.endswith(":null"):
        if NoneType in typing.get_args(hint):
            return None
        raise InputError(f"{where} has no value. Give it one, or remove the line.")
    if isinstance(node, yaml.ScalarNode):
        return convert(node.value, hint, where)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return convert([item.value for item in node.value], hint, where)
    first = _alternatives(hint)[0]
    if isinstance(node, yaml.MappingNode) and _is_mapping(first):
        keeps_text = typing.get_args(first)[1:] == (str,)
        try:
            return yaml.load(yaml.serialize(node), Loader=yaml.BaseLoader if keeps_text else yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{where} holds a value that is not valid YAML of the plain kind.") from error
    raise InputError(f"{where} can't be nested like this. Write it as you would write the flag's value.")

"""Conversion of flags and keywords to the types that their fields declare."""

import json
import math
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Number
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

from instep.errors import InputError
from instep.notices import notice

MAX_MEGABYTES = 4
"""The size of a config. A list of 100,000 added tokens takes 2 MB."""
MAX_DEPTH = 32

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("null", "Null", "NULL", "~")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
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


def takes_pairs(hint: Any) -> bool:
    return _is_mapping(_alternatives(hint)[0])


def keeps_text(hint: Any) -> bool:
    """Whether the values of a field that takes pairs are text, whatever they spell."""
    return typing.get_args(_alternatives(hint)[0])[1:] == (str,)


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
        return tuple(
            each if _holds_functions(each) else from_python(each, typing.get_args(first)[0], where) for each in given
        )
    if _is_mapping(first) and isinstance(given, Mapping):
        check_size(given, where)
        for name, value in given.items():
            if isinstance(value, str) and literal(value) is False and not keeps_text(first):
                notice(f"{where} has the text {value!r} for {name}, which counts as true. For a switch, pass False.")
        return dict(given)
    if _is_mapping(first) and isinstance(given, list | tuple) and all(isinstance(pair, str) for pair in given):
        return convert(list(given), hint, where)
    if not isinstance(given, str | PathLike | Number):
        advice = " Save it in a folder, and name that." if hasattr(given, "save_pretrained") else ""
        raise InputError(f"{where} takes what its flag takes, not an object of type {type(given).__name__}.{advice}")
    return convert(given, hint, where)


def _holds_functions(given: Any) -> bool:
    return callable(given) or (isinstance(given, Mapping) and bool(given) and all(map(callable, given.values())))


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
    mapping: dict[str, Any] = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not separator:
            raise InputError(f"{where} takes NAME=VALUE pairs, not {pair!r}.")
        if name in mapping:
            raise InputError(f"{where} gives {name} twice. Keep one of the two.")
        mapping[name] = text if keeps_text(hint) else _argument(text)
    check_size(mapping, where)
    return mapping


def _argument(text: str) -> Any:
    """The value in NAME=VALUE: quoted text, a list or an object in JSON, or else a literal."""
    if quoted := re.fullmatch(r"'((?:[^']|'')*+)'", text):
        return quoted[1].replace("''", "'")
    if text.lstrip().startswith(('"', "[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return literal(text)


def literal(text: str) -> Any:
    """What a word with no quotes and no declared type means: a switch, null, a number, or else itself."""
    if text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return None if text in _NULLS else text


def check_size(value: Any, where: str, contents: Callable[[Any], Any] = lambda item: item) -> None:
    """Refuse a value that shared references, such as YAML's aliases, make huge or endless. Stops at the limit."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in map(contents, level):
            if isinstance(item, Mapping | list | tuple):
                below += [*item, *item.values()] if isinstance(item, Mapping) else item
                size += 4 * len(item)
            elif isinstance(item, str):
                size += len(item)
            if size > MAX_MEGABYTES * 10**6:
                raise InputError(
                    f"{where} comes to more than the limit of {MAX_MEGABYTES} MB once its aliases are written out. "
                    "Remove the ones that repeat each other."
                )
        if not below:
            return
        level = below
    raise InputError(f"{where} holds itself, or is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")

"""A copy of an environment's data, which reward functions read in another process as `environments`."""

import dataclasses
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any, cast

_DEEPEST = 6


def data_of(environment: Any) -> SimpleNamespace:
    """The attributes and properties that are data, in built-in types. Methods and connections are left out."""
    own_modules = {kind.__module__ for kind in type(environment).__mro__} - {"builtins"}
    return _record(environment, [name for name in dir(environment) if not name.startswith("__")], own_modules, 0)


def _record(value: Any, names: Iterable[str], own_modules: Collection[str], depth: int) -> SimpleNamespace:
    record = SimpleNamespace()
    for name in names:
        with suppress(Exception):  # it is no data, or a property that raises
            setattr(record, name, _copied(getattr(value, name), own_modules, depth + 1))
    return record


def _copied(value: Any, own_modules: Collection[str], depth: int) -> Any:
    def inner(item: Any) -> Any:
        return _copied(item, own_modules, depth + 1)

    if depth > _DEEPEST or callable(value):
        raise TypeError
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return inner(value.value)
    for scalar in (int, float, str, bytes):
        if isinstance(value, scalar):
            return cast(Any, scalar)(value)
    if isinstance(value, Mapping):
        return {inner(key): inner(item) for key, item in value.items()}
    for container in (list, tuple, set, frozenset, deque):
        if isinstance(value, container):
            return container(map(inner, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return _record(value, [field.name for field in dataclasses.fields(value)], own_modules, depth)
    if isinstance(value, SimpleNamespace) or hasattr(value, "model_dump") or type(value).__module__ in own_modules:
        return _record(value, list(vars(value)), own_modules, depth)
    raise TypeError

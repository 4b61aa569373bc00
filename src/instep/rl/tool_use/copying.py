"""The copy of an environment that reward functions get as `environments`, in another process.

It is an instance of the user's own class. What can't leave its process, such as a connection, is a `LeftOut` in it.
"""

import copyreg
import inspect
import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, NoReturn

from instep.rl.tool_use.definitions import Reference

_LARGEST_ATTRIBUTE = 4 * 2**20
"""In bytes. Every rank gets the copies of all episodes."""
_RECORDED = "_instep_recorded"
"""A copy's attribute for its properties' values, and its state as it came."""


class NotCopiedError(BaseException):
    """Not an Exception, so that a reward's own `except Exception` can't make a wrong reward of it."""


class LeftOut:
    """Takes the place of what could not be copied. Any use of it raises."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotCopiedError(
            f"reward functions get a copy of the environment, which lacks {self._what}. Use that in the "
            "environment's get_reward, or in a property"
        )

    __getattr__ = __call__ = __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __enter__ = __exit__ = _refuse
    __hash__ = object.__hash__


def pickled_copy(environment: Any) -> bytes:
    """What `pickle.loads` makes the copy of. Properties keep the values that they have here, with the connections."""
    state = {}
    for name in dir(environment):
        is_own = name in getattr(environment, "__dict__", ())
        if name.startswith("__") and name.endswith("__"):
            continue
        with suppress(Exception):  # a property that raises does so again on the copy
            value = getattr(environment, name)
            if is_own or not callable(value):
                state[name] = _checked(name, value, environment)
    return pickle.dumps(_Copy(Reference.to(type(environment)), _dump(state, environment, io.BytesIO())))


def _checked(name: str, value: Any, environment: Any) -> Any:
    """The value, if it is small and can be pickled and read back."""
    try:
        _Unpickler(_dump(value, environment, _SmallFile()), environment).load()
    except _TooLargeError:
        return LeftOut(f"{name}, as that takes over {_LARGEST_ATTRIBUTE >> 20} MiB")
    except (Exception, NotCopiedError):
        return LeftOut(f"{name}, as that can't be pickled")
    return value


class _TooLargeError(Exception):
    pass


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_ATTRIBUTE:
            raise _TooLargeError
        return super().write(data)


def _dump(value: Any, environment: Any, file: io.BytesIO) -> bytes:
    _Pickler(file, environment).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, environment: Any) -> None:
        super().__init__(file, protocol=4)
        self._environment = environment

    def persistent_id(self, value: Any) -> bool | None:
        return True if value is self._environment else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type) or inspect.isfunction(value):
            return NotImplemented if value.__module__ == __name__ else (_defined, tuple(Reference.to(value)))
        if kind is LeftOut:
            return LeftOut, (value._what,)
        if isinstance(value, Enum):  # by its value, so that it also loads where its class is a stand-in
            return kind, (value.value,)
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if not hasattr(kind, "__del__"):  # the copy's would close what the original still uses
            with suppress(Exception):
                return value.__reduce_ex__(4)
        return LeftOut, (f"an object of the type {kind.__name__}",)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, environment: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._environment = environment

    def persistent_load(self, _: Any) -> Any:
        return self._environment


def _defined(*fields: Any) -> Any:
    """A class or function of the environment's data. If this process lacks the class, objects keep only their data."""
    reference = Reference(*fields)
    if (found := reference.find()) is not None:
        return found
    return _stand_in(reference.name) if reference.is_class else LeftOut(f"the function {reference.name}")


@cache
def _stand_in(name: str) -> type:
    absent = LeftOut(f"the code of {name}, as the function's process has no such class")

    def new(kind: type, *arguments: object) -> Any:
        return absent if arguments else object.__new__(kind)

    def missing(self: object, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return absent()

    return type(name.rpartition(".")[2], (), {"__new__": new, "__getattr__": missing})


@dataclass(frozen=True)
class _Copy:
    """Unpickles as the environment."""

    kind: Reference
    state: bytes

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _rebuilt, (self.kind, self.state)


def _rebuilt(reference: Reference, state: bytes) -> Any:
    kind = _defined(*reference)
    properties = _prepare_for_copies(kind)
    environment: Any = object.__new__(kind)
    values = _Unpickler(state, environment).load()
    recorded = {name: values.pop(name) for name in properties & values.keys()}
    for name, value in values.items():
        with suppress(AttributeError):  # it has slots, and this is not one
            object.__setattr__(environment, name, value)
    if recorded and hasattr(environment, "__dict__"):
        vars(environment)[_RECORDED] = recorded, _state_of(environment)
    return environment


@cache
def _prepare_for_copies(kind: Any) -> set[str]:
    """Turn off a class's finalizer, and have its properties give a copy's recorded values. Gives their names.

    This changes the class in a reward's worker only. A subclass would fail the test `type(environment) is Class`.
    """
    if hasattr(kind, "__del__"):
        kind.__del__ = lambda self: None
    properties = dict(inspect.getmembers(kind, lambda member: isinstance(member, property)))
    for name, own in properties.items():
        setattr(kind, name, property(partial(_recorded, name, own), own.fset, own.fdel))
    return set(properties)


def _recorded(name: str, own: property, environment: Any) -> Any:
    """A property's value in the episode's worker, unless a reward has changed the copy since."""
    recorded, state = getattr(environment, "__dict__", {}).get(_RECORDED, ({}, b""))
    return recorded[name] if name in recorded and state == _state_of(environment) else own.__get__(environment)


def _state_of(environment: Any) -> bytes:
    return _dump([item for item in vars(environment).items() if item[0] != _RECORDED], environment, io.BytesIO())

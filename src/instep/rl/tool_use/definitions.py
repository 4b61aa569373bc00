"""References by which one of a run's processes finds a class or function of another's.

pickle's own fail for a file that each has loaded under another name, and for what a script or a function defines.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from importlib import import_module
from typing import Any, NamedTuple

from instep.rl.tools import MODULE_PREFIX, run_file


class Reference(NamedTuple):
    """Where a class or a function is defined."""

    module: str
    file: str | None
    name: str
    address: int
    """It is the same in all forks of one rank, and there tells apart classes of one name."""
    is_class: bool

    @classmethod
    def to(cls, defined: Any) -> "Reference":
        file = _globals(sys.modules.get(defined.__module__)).get("__file__")
        return cls(defined.__module__, file, defined.__qualname__, id(defined), isinstance(defined, type))

    def find(self) -> Any:
        """It, or None if this process has no way to it."""
        return _find(self)


@cache
def _find(reference: Reference) -> Any:
    first, *rest = reference.name.split(".")
    for names in () if "<locals>" in rest else _namespaces(reference.module, reference.file):
        with suppress(KeyError, AttributeError):
            return reduce(getattr, rest, names[first])
    if not reference.is_class:
        return None
    alike = [kind for kind in _classes() if (kind.__qualname__, kind.__module__) == (reference.name, reference.module)]
    alike = [kind for kind in alike if id(kind) == reference.address] or alike
    return alike[0] if len(alike) == 1 else None


@cache
def _namespaces(module: str, file: str | None) -> list[Mapping[str, Any]]:
    """The globals of each module that this file is loaded as. A reward's own come first, as it compares with those."""
    loaded = [names for names in map(_globals, list(sys.modules.values())) if _is_same(names.get("__file__"), file)]
    if loaded:
        return sorted(loaded, key=lambda names: names.get("__name__", "").startswith(MODULE_PREFIX))
    if file and module.startswith(MODULE_PREFIX):
        return [run_file(file, {}, "--environment")]
    with suppress(ImportError, TypeError):
        return [vars(import_module(module))]
    return []


def _is_same(one: Any, other: str | None) -> bool:
    if not (isinstance(one, str) and other and os.path.basename(one) == os.path.basename(other)):
        return False
    return os.path.realpath(one) == os.path.realpath(other)


def _globals(module: Any) -> Mapping[str, Any]:
    """Not through `getattr`, at which a lazy module would load."""
    with suppress(AttributeError):
        return object.__getattribute__(module, "__dict__")
    return {}


def _classes() -> Iterator[type]:
    seen, waiting = {id(object)}, [object]
    while waiting:
        yield (kind := waiting.pop())
        new = [sub for sub in type.__subclasses__(kind) if id(sub) not in seen]
        seen.update(map(id, new))
        waiting += new

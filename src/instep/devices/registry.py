"""The registry of accelerators: which one a name means, and which one `auto` chooses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points

from instep.devices.contract import Accelerator, Finding
from instep.devices.cpu.accelerator import Cpu
from instep.devices.cuda.accelerator import Cuda, Kunlun, Rocm
from instep.devices.vendors import Apple, Ascend, Cambricon, Gaudi, IntelGpu, MooreThreads
from instep.errors import InputError
from instep.text import suggestion

ENTRY_POINT_GROUP = "instep.devices"

# In the order that `auto` tries them. Kunlun and Rocm present themselves as `cuda`, so they come before it.
_BUILT_IN = (Kunlun, Gaudi, Ascend, Cambricon, MooreThreads, Rocm, Cuda, IntelGpu, Apple, Cpu)
_ALSO_CALLED = {entry.__name__.lower(): entry.name for entry in _BUILT_IN} | {"gpu": "cuda", "amd": "rocm"}


@dataclass(frozen=True)
class Candidate:
    """A kind of device and what looking for it turned up. `accelerator` is None if its entry does not load."""

    name: str
    accelerator: Accelerator | None
    finding: Finding


def find_accelerator(name: str = "auto") -> Accelerator:
    """The accelerator of that name, with its plug-in loaded. `auto` is the first that is present."""
    entries = _entries()
    if name != "auto" and name not in entries:
        word = name.lower().partition(":")[0]
        hint = suggestion(_ALSO_CALLED.get(word, word), [*entries, "auto"])
        raise InputError(f"There is no device called {name!r}.{hint} The names are auto, {', '.join(sorted(entries))}.")
    candidates = survey() if name == "auto" else [_examine(name, entries[name], named=True)]
    chosen = next(each for each in candidates if each.name == name or each.finding.state != "absent")
    if chosen.accelerator is None or chosen.finding.state == "broken":
        raise InputError(
            f"The {chosen.name} device is not usable: {chosen.finding.reason}. "
            "Repair it, or pass --device cpu to run without it."
        )
    if chosen.finding.state == "absent":
        present = ", ".join(each.name for each in survey() if each.finding.state == "found")
        raise InputError(f"No {name} device was found: {chosen.finding.reason}. This machine has: {present}.")
    return chosen.accelerator


def survey() -> Iterator[Candidate]:
    """Look for each kind of device in turn, in the order that `auto` does."""
    return (_examine(name, load, named=False) for name, load in _entries().items())


def _entries() -> dict[str, Callable[[], type[Accelerator]]]:
    """The loaders by name. Plug-ins' entries come first, since one may pose as a built-in device or replace it."""
    entries = {point.name: point.load for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda p: p.name)}
    for entry in _BUILT_IN:
        entries.setdefault(entry.name, lambda entry=entry: entry)  # type: ignore[misc]
    return entries


def _examine(name: str, load: Callable[[], type[Accelerator]], *, named: bool) -> Candidate:
    accelerator = None
    try:
        accelerator = load()()
        if not (named or accelerator.automatic):
            return Candidate(name, accelerator, Finding("absent", f"used only with --device {name}"))
        finding = accelerator.detect()
    except InputError:
        raise
    except Exception as error:  # A plug-in can fail in any way: a missing library, a torch that it was not built for.
        finding = Finding("broken", f"loading it raised {type(error).__name__}: {str(error).strip().rstrip('.')}")
    return Candidate(name, accelerator, finding)

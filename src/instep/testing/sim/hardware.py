"""The state of this process's simulated device: its limits, its memory, and what it has counted."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path

import torch

from instep.devices.contract import Limits
from instep.errors import InputError
from instep.units import format_bytes, parse_bytes

_LIMIT_NAMES = [limit.name for limit in fields(Limits)]
ALL_LIMITS = Limits(**dict.fromkeys(_LIMIT_NAMES, True))
_NOT_CALLERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


class SimulatedOutOfMemory(RuntimeError):
    """The device's out-of-memory error. Like several vendors' errors, it is not a `torch.OutOfMemoryError`."""


@dataclass
class Hardware:
    """One simulated device: its limits and memory, and counts of its launches, synchronisations and shapes."""

    limits: Limits
    capacity: int
    """Bytes of memory."""
    triton: bool = False
    """Whether models that are made for it get a GPU's Triton kernels, which run under the interpreter."""
    used: int = 0
    peak: int = 0
    launches: Counter[str] = field(default_factory=Counter)
    """The kernels that ran, by operator, as in "silu". Views and allocations launch none."""
    bytes_moved: Counter[str] = field(default_factory=Counter)
    """By operator, the bytes of the device's memory that those kernels had to read and write."""
    synchronizations: Counter[str] = field(default_factory=Counter)
    """How often the host waited for the device, by the "file:line" outside torch that made it wait."""
    shapes: defaultdict[str, set[tuple]] = field(default_factory=lambda: defaultdict(set))
    """By operator, as in "silu", the distinct shapes of its inputs. A compiling device builds a kernel for each."""

    def allocate(self, size: int) -> None:
        if size > 0 and self.used + size > self.capacity:
            raise SimulatedOutOfMemory(
                f"The simulated device has no room for {format_bytes(size)}: "
                f"{format_bytes(self.used)} of {format_bytes(self.capacity)} are taken."
            )
        self.used += size
        self.peak = max(self.peak, self.used)

    def launch(self, operator: str, bytes_moved: int) -> None:
        self.launches[operator] += 1
        self.bytes_moved[operator] += bytes_moved

    def count_from_zero(self) -> None:
        self.peak = self.used
        for counts in (self.launches, self.bytes_moved, self.synchronizations, self.shapes):
            counts.clear()

    def synchronize(self) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        self.synchronizations[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1


@cache
def hardware() -> Hardware:
    """The device, as the environment describes it when it is first used."""
    names = [name.strip() for name in os.environ.get("INSTEP_SIM_LIMITS", "").split(",") if name.strip()]
    if unknown := set(names) - {"all", *_LIMIT_NAMES}:
        raise InputError(
            f"INSTEP_SIM_LIMITS names {min(unknown)!r}, which is no limit. "
            f"Write all, or some of {','.join(_LIMIT_NAMES)}."
        )
    limits = ALL_LIMITS if "all" in names else Limits(**dict.fromkeys(names, True))
    capacity = parse_bytes(os.environ.get("INSTEP_SIM_MEMORY") or "8GB")
    return Hardware(limits, capacity, triton=os.environ.get("INSTEP_SIM_TRITON") == "1")


@contextmanager
def simulate(
    limits: Limits | None = None, *, free: int | None = None, triton: bool | None = None
) -> Iterator[Hardware]:
    """Inside, the device has these limits and kernels and `free` bytes beyond those in use, and counts from zero."""
    device = hardware()
    before = device.limits, device.capacity, device.triton
    device.triton = device.triton if triton is None else triton
    device.limits = limits or device.limits
    device.capacity = device.capacity if free is None else device.used + free
    device.count_from_zero()
    try:
        yield device
    finally:
        device.limits, device.capacity, device.triton = before

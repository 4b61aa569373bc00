"""The simulated device's collective backend: gloo moves the bytes, after the refusals of a vendor's library."""

import warnings
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from instep.testing.sim import internals
from instep.testing.sim.hardware import hardware
from instep.testing.sim.internals import device_type
from instep.testing.sim.kernels import map_leaves
from instep.testing.sim.memory import on_host


def register_backend(backend: str) -> torch.library.Library:
    """A group of this backend has nothing for CPU tensors, unless it is a composite that names gloo as well."""
    dist.Backend.register_backend(backend, _connect, devices=[device_type()])
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its own kernels are being replaced.
        for name, _ in list(internals.schemas("c10d", internals.KEY)):
            original = torch.library.get_kernel(internals.find_operator("c10d", name), internals.KEY)
            library.impl(name, partial(_communicate, name, original), internals.KEY, with_keyset=True)
    return library


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _communicate(name: str, original: Any, keys: Any, /, *args: Any) -> Any:
    limits = hardware().limits
    if limits.host_staged_collectives:
        raise RuntimeError(f"{name}: the simulated device has no collectives of its own. Stage them through the host.")

    def lower(value: Any) -> Any:
        if limits.no_average_collective and internals.is_average(value):
            raise RuntimeError(f"{name}: the simulated backend can't average. Sum, then divide.")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type != device_type():
            raise RuntimeError(f"{name}: the simulated backend got a buffer on {value.device}, not on {device_type()}.")
        if limits.no_int64_collectives and value.dtype == torch.int64:
            raise RuntimeError(f"{name}: the simulated backend can't carry int64.")
        if not value.is_contiguous():
            raise RuntimeError(f"{name}: the simulated backend needs contiguous buffers.")
        return on_host(value)

    return original.call_boxed(keys, *map_leaves(lower, args))

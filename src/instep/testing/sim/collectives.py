"""The simulated device's collective backend: gloo moves the bytes, after the refusals of a vendor's library."""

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
    """Register `backend` for the simulated device. It takes no CPU tensors, unless in a composite with gloo."""
    dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=[device_type()])
    library = torch.library.Library("c10d", "IMPL")
    # In front of torch's own kernels, which can then be called without the GIL: gloo's threads need it.
    for name, _ in list(internals.schemas("c10d", internals.KEY)):
        library.impl(name, partial(_communicate, name), "BackendSelect", with_keyset=True)
    return library


def _communicate(name: str, keys: Any, /, *args: Any) -> Any:
    limits = hardware().limits
    redispatch = partial(internals.after_backend_select, "c10d", name, keys)
    if not internals.is_for_device(keys):
        return redispatch(*args)
    if limits.host_staged_collectives:
        raise RuntimeError(f"{name}: the simulated device has no collectives of its own. Stage them through the host.")

    def to_host(value: Any) -> Any:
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

    return redispatch(*map_leaves(to_host, args))

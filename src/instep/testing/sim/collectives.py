"""The simulated device's collective backend: gloo moves the bytes, after the refusals of a vendor's library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from instep.testing.sim import internals
from instep.testing.sim.hardware import hardware
from instep.testing.sim.in_flight import Buffer, Collective
from instep.testing.sim.internals import device_type
from instep.testing.sim.kernels import map_leaves
from instep.testing.sim.memory import on_host

_NOT_QUEUED = {"send", "recv_", "recv_any_source_", "barrier", "monitored_barrier_"}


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

    def check(value: Any) -> Any:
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
        return value

    map_leaves(check, args)
    if name in _NOT_QUEUED:
        return redispatch(*map_leaves(lambda value: on_host(value) if isinstance(value, torch.Tensor) else value, args))
    return _queue(name, redispatch, args)


def _queue(name: str, redispatch: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Start a collective. Its operator takes the outputs, then the inputs unless they are the same, then the group."""
    group_at = 1 if isinstance(args[1], torch.ScriptObject) else 2
    group = dist.ProcessGroup.unbox(args[group_at])
    outputs: list[Buffer] = []
    inputs: list[Buffer] = []

    def copy_for(side: list[Buffer], tensor: torch.Tensor) -> torch.Tensor:
        side.append(Buffer(tensor))
        return side[-1].copy

    only_sends = (name == "broadcast_" and args[2] == group.rank()) or (name == "reduce_" and args[3] != group.rank())
    copies = [map_leaves(partial(copy_for, inputs if only_sends else outputs), args[0])]
    copies += [map_leaves(partial(copy_for, inputs), each) for each in args[1:group_at]]
    if name == "reduce_" and only_sends:  # gloo would leave partial sums in it
        copies = map_leaves(torch.clone, copies)
    returns_outputs = internals.result_count("c10d", name) == 2

    def start() -> dist.Work:
        result = redispatch(*copies, *args[group_at:])
        return dist.Work.unbox(result[1] if returns_outputs else result)

    work = Collective(name.strip("_"), group, inputs, outputs, start).boxed()
    return (args[0], work) if returns_outputs else work

"""Checks of each collective, as the first operation of a new group, against a result that every rank works out."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.units import format_bytes
from instep.workflows.bench_collectives import time_collectives

_TIMING_SECONDS = 0.2

Call = Callable[[World, Tensor, Tensor], tuple[Any, Any]]
"""A call of one collective, which returns its result and what that should be.

It takes a group, this rank's (size, 3) tensor on the device, and all ranks' tensors stacked on the CPU.
"""


def _all_reduce(group: World, own: Tensor, every: Tensor) -> tuple[Any, Any]:
    expected = {"sum": every.sum(0, dtype=own.dtype), "min": every.amin(0), "max": every.amax(0)}
    if own.dtype == torch.float32:
        expected["avg"] = every.mean(0)
    return [group.all_reduce(own.clone(), op) for op in expected], list(expected.values())


def _send_and_receive(group: World, own: Tensor, every: Tensor) -> tuple[Any, Any]:
    """Rank 0 and the last swap their tensors."""
    last = group.size - 1
    if last == 0 or group.rank not in (0, last):
        return None, None
    received = torch.zeros_like(own)
    if group.rank == 0:
        group.send(own, last)
        group.recv(received, last)
    else:
        group.recv(received, 0)
        group.send(own, 0)
    return received, every[last - group.rank]


CALLS: dict[str, Call] = {
    "all_gather": lambda group, own, every: (group.all_gather(own), every),
    "all_gather_uneven": lambda group, own, every: (
        group.all_gather_uneven(own[: group.rank]),
        [part[:rank] for rank, part in enumerate(every)],
    ),
    "all_reduce": _all_reduce,
    "reduce": lambda group, own, every: (group.reduce(own, op="max"), None if group.rank else every.amax(0)),
    "reduce_scatter": lambda group, own, every: (
        group.reduce_scatter(own).flatten(),
        every.sum(0, dtype=own.dtype)[group.rank],
    ),
    "broadcast": lambda group, own, every: (group.broadcast(own, src=group.size - 1), every[-1]),
    "gather": lambda group, own, every: (group.gather(own), None if group.rank else every),
    "scatter": lambda group, own, every: (
        group.scatter(own.new_zeros(3), None if group.rank else own),
        every[0, group.rank],
    ),
    "all_to_all": lambda group, own, every: (group.all_to_all(own), every[:, group.rank]),
    "send, recv": _send_and_receive,
    "barrier": lambda group, own, every: (group.barrier(), None),
}


def check(name: str, world: World) -> str:
    """Check one collective in each dtype, on a new group.

    A backend sets up a group's buffers on first use, and has been known to do so for some collectives only.
    """
    dtypes = [*(DTYPES[precision] for precision in world.accelerator.precisions()), torch.int64]
    ranks = torch.arange(world.size)
    # Each rank's numbers are its own, but small enough that their sum is exact in half precision.
    every = (ranks[:, None, None] * 3 + ranks[:, None] * 2 + torch.arange(3)) % 7 - 3
    with cast(World, world.subgroup(range(world.size))) as group:
        outcomes = []
        for dtype in dtypes:
            # Large enough that a backend which narrows integers, or sends them as floats, is caught.
            values = every * (2**40 + 1) if dtype == torch.int64 else every.to(dtype)
            outcomes.append(CALLS[name](group, values[world.rank].to(world.device, copy=True), values))
        world.accelerator.synchronize()
    for dtype, (actual, expected) in zip(dtypes, outcomes, strict=True):
        _compare(actual, expected, world, dtype)
    return "" if world.size > 1 else "alone, so the backend was not used"


def check_bandwidth(world: World) -> str:
    """Warm the backend up as a run does, and time large messages. The bus bandwidth is what each rank's link carries.

    Unlike bytes over time, it does not change with the number of ranks, and can be held against a link's datasheet.
    """
    if world.size == 1:
        return "alone, so there is nothing to time"
    world.warm_up()
    room = min(world.all_gather_object(world.accelerator.memory().available)) // 4
    size = min(world.accelerator.bulk_message_bytes, room)
    figures = []
    for operation, passes in (("all_reduce", 2), ("all_gather", 1), ("reduce_scatter", 1)):
        parts = world.size if operation == "all_gather" else 1
        (timing,) = time_collectives(world, [operation], [size // parts], _TIMING_SECONDS)
        rate = timing.bytes_per_second * parts * passes * (world.size - 1) / world.size
        figures.append(f"{operation} {format_bytes(rate)}/s")
    return f"{', '.join(figures)}, in messages of {format_bytes(size)}"


def _compare(actual: Any, expected: Any, world: World, dtype: torch.dtype) -> None:
    if isinstance(expected, list):
        for part, expected_part in zip(actual, expected, strict=True):
            _compare(part, expected_part, world, dtype)
    elif expected is not None:
        if actual.device.type != world.device.type:
            raise AssertionError(f"the result is on {actual.device}, not on {world.device}")
        same_kind = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        agree = torch.allclose if dtype.is_floating_point else torch.equal
        if not (same_kind and agree(actual.cpu(), expected)):
            raise AssertionError(f"in {dtype} it gave {actual.tolist()} instead of {expected.tolist()}")

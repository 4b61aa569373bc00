"""Latency and bandwidth of the world's collectives, by size, on the world's device."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from instep.distributed.world import World

_BATCHES = 7


@dataclass(frozen=True)
class Timing:
    """How long one collective takes at one size."""

    operation: str
    bytes: int
    """The size of one rank's input."""
    seconds: float
    """The time of one call on the slowest rank: the median of several batches."""
    bytes_per_second: float


def time_collectives(world: World, operations: Sequence[str], sizes: Sequence[int], seconds: float) -> Iterator[Timing]:
    """Spend about `seconds` on each operation and size. Sizes are rounded up to what the operation can divide."""
    for operation in operations:
        multiple = 4 * (world.size if operation in ("reduce_scatter", "all_to_all") else 1)
        rounded = {0} if operation == "barrier" else {math.ceil(size / multiple) * multiple for size in sizes}
        for size in sorted(rounded):
            latency = _time(world, _call(world, operation, size // 4), seconds)
            yield Timing(operation, size, latency, size / latency)


def _call(world: World, operation: str, count: int) -> Callable[[], object]:
    if operation == "barrier":
        return world.barrier
    data = torch.zeros(count, device=world.device)
    collective = getattr(world, operation)
    if operation in ("all_reduce", "broadcast"):
        return lambda: collective(data)
    out = collective(data)
    return lambda: collective(data, out=out)


def _time(world: World, call: Callable[[], object], seconds: float) -> float:
    def batch(calls: int) -> float:
        world.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        world.accelerator.synchronize()
        # All ranks get the same figure, and so choose the same number of calls.
        return max(world.all_gather_object(time.perf_counter() - began)) / calls

    batch(1)  # The first call pays for connections and page faults.
    calls = max(1, int(seconds / _BATCHES / batch(3)))
    return statistics.median(batch(calls) for _ in range(_BATCHES))

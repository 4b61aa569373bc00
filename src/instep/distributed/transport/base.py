"""The few primitives that every collective is built from."""

import pickle
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import Work

from instep.distributed.transport.signature import Call, describe

NATIVE_REDUCTIONS = {
    "sum": torch.distributed.ReduceOp.SUM,
    "min": torch.distributed.ReduceOp.MIN,
    "max": torch.distributed.ReduceOp.MAX,
}
"""Those that every backend has. The others are built on gathering."""

NOTE_BYTES = 256
"""A pickle this short, with its length, travels in one round."""

Sizes = list[list[int]]
"""`sizes[a][b]` bytes go from rank a to rank b."""


class Route(Protocol):
    """A way between the ranks. Tensors are flat and contiguous, and are bytes unless they are reduced.

    Each primitive first compares `call` across the ranks, and raises Disagreement on all of them if it differs. A route
    on the host returns when the data has arrived. One on a device may return the work that is still under way.
    """

    on_host: bool
    reducible: frozenset[torch.dtype]

    def agree(self, call: Call) -> None: ...
    def all_reduce(self, call: Call, data: Tensor, reduction: str) -> Work | None: ...
    def reduce_scatter(self, call: Call, source: Tensor, out: Tensor, reduction: str) -> Work | None: ...
    def all_gather(self, call: Call, source: Tensor, out: Tensor) -> Work | None: ...
    def broadcast(self, call: Call, data: Tensor, root: int) -> Work | None: ...
    def all_to_all(self, call: Call, source: Tensor, out: Tensor, sizes: Sizes) -> Work | None: ...


class Alone:
    """The route of a group of one, on any device."""

    on_host = False
    reducible = frozenset(dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype))

    def agree(self, call: Call) -> None:
        pass

    def all_reduce(self, call: Call, data: Tensor, reduction: str) -> None:
        pass

    def reduce_scatter(self, call: Call, source: Tensor, out: Tensor, reduction: str) -> None:
        out.copy_(source)

    def all_gather(self, call: Call, source: Tensor, out: Tensor) -> None:
        out.copy_(source)

    def broadcast(self, call: Call, data: Tensor, root: int) -> None:
        pass

    def all_to_all(self, call: Call, source: Tensor, out: Tensor, sizes: Sizes) -> None:
        out.copy_(source)


def host_bytes(content: bytearray) -> Tensor:
    """A tensor on the same memory."""
    return torch.frombuffer(content, dtype=torch.uint8)


def exchange(host: Route, size: int, call: Call, value: Any) -> list[Any]:
    """Every rank's `value`."""
    return exchange_pickled(host, size, call, pickle.dumps(value))


def exchange_pickled(host: Route, size: int, call: Call, pickled: bytes) -> list[Any]:
    def gather(call: Call, content: bytes, width: int) -> list[memoryview]:
        out = bytearray(size * width)
        host.all_gather(call, host_bytes(bytearray(content.ljust(width, b"\0"))), host_bytes(out))
        return [memoryview(out)[start : start + width] for start in range(0, len(out), width)]

    notes = gather(call, len(pickled).to_bytes(8) + pickled[: NOTE_BYTES - 8], NOTE_BYTES)
    longest = max(int.from_bytes(note[:8]) for note in notes)
    if longest <= NOTE_BYTES - 8:
        return [pickle.loads(note[8:]) for note in notes]
    return [pickle.loads(whole) for whole in gather(describe(call.operation, torch.uint8, longest), pickled, longest)]

"""The transport protocol: the few primitives that every collective is built from."""

import pickle
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import Work

from instep.distributed.transport.signature import Signature, signature_of

NATIVE_REDUCTIONS = {
    "sum": torch.distributed.ReduceOp.SUM,
    "min": torch.distributed.ReduceOp.MIN,
    "max": torch.distributed.ReduceOp.MAX,
}
"""The reductions that every backend has. The others are built on gathering."""

INLINE_BYTES = 256
"""The most bytes that travel with a signature. A pickle this short, with its length, takes one round."""

Sizes = list[list[int]]
"""`sizes[a][b]` bytes go from rank a to rank b."""


class Transport(Protocol):
    """A way to move data between a group's ranks.

    Tensors are flat and contiguous, and are bytes unless they are reduced. Each primitive first compares `call` across
    the ranks, and raises SignatureMismatch on all of them if it differs. A transport on the host returns when the data
    has arrived. One on a device may return the work that is still under way.
    """

    on_host: bool
    reducible: frozenset[torch.dtype]

    def agree(self, call: Signature) -> None: ...
    def all_reduce(self, call: Signature, data: Tensor, reduction: str) -> Work | None: ...
    def reduce_scatter(self, call: Signature, source: Tensor, out: Tensor, reduction: str) -> Work | None: ...
    def all_gather(self, call: Signature, source: Tensor, out: Tensor) -> Work | None: ...
    def broadcast(self, call: Signature, data: Tensor, root: int) -> Work | None: ...
    def all_to_all(self, call: Signature, source: Tensor, out: Tensor, sizes: Sizes) -> Work | None: ...


class SingleRankTransport:
    """The transport of a group of one, on any device."""

    on_host = False
    reducible = frozenset(dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype))

    def agree(self, call: Signature) -> None:
        pass

    def all_reduce(self, call: Signature, data: Tensor, reduction: str) -> None:
        pass

    def reduce_scatter(self, call: Signature, source: Tensor, out: Tensor, reduction: str) -> None:
        out.copy_(source)

    def all_gather(self, call: Signature, source: Tensor, out: Tensor) -> None:
        out.copy_(source)

    def broadcast(self, call: Signature, data: Tensor, root: int) -> None:
        pass

    def all_to_all(self, call: Signature, source: Tensor, out: Tensor, sizes: Sizes) -> None:
        out.copy_(source)


def host_bytes(content: bytearray) -> Tensor:
    """A tensor on the same memory."""
    return torch.frombuffer(content, dtype=torch.uint8)


def exchange(host: Transport, size: int, call: Signature, value: Any) -> list[Any]:
    """All-gather an object on the host: every rank's `value`, in rank order."""
    return exchange_pickled(host, size, call, pickle.dumps(value))


def exchange_pickled(host: Transport, size: int, call: Signature, pickled: bytes) -> list[Any]:
    def gather(call: Signature, content: bytes, length: int) -> list[memoryview]:
        out = bytearray(size * length)
        host.all_gather(call, host_bytes(bytearray(content.ljust(length, b"\0"))), host_bytes(out))
        return [memoryview(out)[start : start + length] for start in range(0, len(out), length)]

    heads = gather(call, len(pickled).to_bytes(8) + pickled[: INLINE_BYTES - 8], INLINE_BYTES)
    longest = max(int.from_bytes(head[:8]) for head in heads)
    if longest <= INLINE_BYTES - 8:
        return [pickle.loads(head[8:]) for head in heads]
    call = signature_of(call.operation, torch.uint8, longest)
    return [pickle.loads(whole) for whole in gather(call, pickled, longest)]

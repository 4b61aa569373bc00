"""The collectives' implementations, built on a transport's primitives.

Each is a generator that yields once, when its last message has been sent, so that an asynchronous call on a device can
leave the rest for `wait`. It raises BadCall only before a round, where the group can report it to all ranks.
"""

import math
import pickle
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import Work

from instep.distributed.collectives import buffers
from instep.distributed.collectives.buffers import HOST, Parts, as_bytes, copy_back, flatten, recv_buffer
from instep.distributed.collectives.reductions import reduce_flat, require_reduction
from instep.distributed.transport.base import Sizes, Transport, exchange, exchange_pickled, host_bytes
from instep.distributed.transport.signature import BadCall, Signature, signature_of

if TYPE_CHECKING:
    from instep.distributed.collectives.group import Group

T = TypeVar("T")
Steps = Generator[Work | None, None, T]


def all_reduce(group: "Group", tensor: Tensor, op: str, check: bool) -> Steps[Tensor]:
    transport, device = _transport_for(group, tensor)
    require_reduction(op, tensor.dtype)
    flat = flatten(tensor, device)
    yield from reduce_flat(transport, _signature("all_reduce", tensor, op, checked=check), group.rank, group.size, flat)
    copy_back(flat, tensor)
    return tensor


def reduce(group: "Group", tensor: Tensor, dst: int, op: str) -> Steps[Tensor | None]:
    transport, device = _transport_for(group, tensor)
    require_reduction(op, tensor.dtype)
    call = _signature("reduce", tensor, op, _root(group, dst))
    flat = flatten(tensor, device) if group.rank == dst else flatten(tensor, device).clone()
    yield from reduce_flat(transport, call, group.rank, group.size, flat)
    if group.rank != dst:
        return None
    copy_back(flat, tensor)
    return tensor


def reduce_scatter(group: "Group", source: Parts, op: str, out: Tensor | None) -> Steps[Tensor]:
    if out is None:
        own = _split(source, group.size)[group.rank]
        out = own.new_empty(own.shape)
    transport, device = _transport_for(group, out)
    require_reduction(op, out.dtype)
    buffers.require_parts(source, "the input", out.dtype, [out.numel()] * group.size)
    flat = recv_buffer(out, device)
    call = _signature("reduce_scatter", out, op)
    yield from reduce_flat(transport, call, group.rank, group.size, flatten(source, device), flat)
    copy_back(flat, out)
    return out


def broadcast(group: "Group", tensor: Tensor, src: int, check: bool) -> Steps[Tensor]:
    transport, device = _transport_for(group, tensor)
    call = _signature("broadcast", tensor, root=_root(group, src), checked=check)
    flat = flatten(tensor, device) if group.rank == src else recv_buffer(tensor, device)
    yield transport.broadcast(call, as_bytes(flat), src)
    if group.rank != src:
        copy_back(flat, tensor)
    return tensor


def all_gather(group: "Group", tensor: Tensor, out: Parts | None) -> Steps[Parts]:
    transport, device = _transport_for(group, tensor)
    out = _gathering_into(out, tensor, group.size)
    flat = recv_buffer(out, device)
    yield transport.all_gather(_signature("all_gather", tensor), as_bytes(flatten(tensor, device)), as_bytes(flat))
    copy_back(flat, out)
    return out


def all_gather_uneven(group: "Group", tensor: Tensor, out: Sequence[Tensor] | None) -> Steps[Sequence[Tensor]]:
    transport, device = _transport_for(group, tensor)
    shapes = exchange(group.host, group.size, _signature("all_gather_uneven", tensor, count=0), tuple(tensor.shape))
    out = _receiving_into(out, tensor, shapes)
    longest = max(map(math.prod, shapes))
    padded = torch.zeros(longest, dtype=tensor.dtype, device=device)
    padded[: tensor.numel()] = flatten(tensor, device)
    gathered = padded.new_empty(group.size * longest)
    call = _signature("all_gather_uneven", tensor, count=longest)
    yield transport.all_gather(call, as_bytes(padded), as_bytes(gathered))
    for row, part in zip(gathered.view(group.size, longest), out, strict=True):
        part.detach().copy_(row[: part.numel()].view(part.shape))
    return out


def gather(group: "Group", tensor: Tensor, dst: int, out: Parts | None) -> Steps[Parts | None]:
    call = _signature("gather", buffers.require_dense(tensor), root=_root(group, dst))
    out = _gathering_into(out, tensor, group.size) if group.rank == dst else None
    counts = [[tensor.numel() if to == dst else 0 for to in range(group.size)]] * group.size
    yield from _move(group, call, tensor, tensor, tensor.new_empty(0) if out is None else out, counts)
    return out


def scatter(group: "Group", out: Tensor, source: Parts | None, src: int) -> Steps[Tensor]:
    call = _signature("scatter", buffers.require_dense(out), root=_root(group, src))
    if group.rank == src:
        buffers.require_parts(source, "the input", out.dtype, [out.numel()] * group.size)
    counts = [[out.numel() if sender == src else 0] * group.size for sender in range(group.size)]
    sent = source if source is not None and group.rank == src else out.new_empty(0)
    yield from _move(group, call, out, sent, out, counts)
    return out


def all_to_all(group: "Group", source: Parts, out: Parts | None) -> Steps[Parts]:
    parts = _split(source, group.size)
    like = parts[0]
    buffers.require_parts(parts, "the input", like.dtype, [part.numel() for part in parts])
    call = _signature("all_to_all", like, count=0)
    shapes = exchange(group.host, group.size, call, [tuple(part.shape) for part in parts])
    if out is None and isinstance(source, Tensor):
        out = source.new_empty(source.shape)
    out = _receiving_into(out, like, [row[group.rank] for row in shapes])
    counts = [[math.prod(shape) for shape in row] for row in shapes]
    yield from _move(group, _signature("all_to_all", like, count=sum(map(sum, counts))), like, source, out, counts)
    return out


def barrier(group: "Group") -> Steps[None]:
    group.host.agree(signature_of("barrier"))
    yield None


def all_gather_object(group: "Group", value: Any) -> Steps[list[Any]]:
    values = exchange_pickled(group.host, group.size, signature_of("all_gather_object"), _pickled(value))
    yield None
    return values


def broadcast_object(group: "Group", value: Any, src: int) -> Steps[Any]:
    call = signature_of("broadcast_object", root=_root(group, src))
    pickled = _pickled(value) if group.rank == src else b""
    length = exchange(group.host, group.size, call, len(pickled))[src]
    content = bytearray(pickled) if group.rank == src else bytearray(length)
    yield group.host.broadcast(signature_of(call.operation, torch.uint8, length), host_bytes(content), src)
    return value if group.rank == src else pickle.loads(content)


def _move(group: "Group", call: Signature, like: Tensor, source: Parts, out: Parts, counts: Sizes) -> Steps[None]:
    """Move `counts[a][b]` elements from rank a's `source` to rank b's `out`."""
    transport, device = _transport_for(group, like)
    flat = recv_buffer(out, device)
    sizes = [[count * like.itemsize for count in row] for row in counts]
    yield transport.all_to_all(call, as_bytes(flatten(source, device)), as_bytes(flat), sizes)
    copy_back(flat, out)


def _transport_for(group: "Group", tensor: Tensor) -> tuple[Transport, torch.device]:
    """The transport for a tensor, and the device of its buffers: the host for a tensor that is staged there."""
    transport = group.device_transports.get(buffers.require_dense(tensor).device.type, group.host)
    return transport, HOST if transport.on_host else tensor.device


def _signature(
    operation: str, tensor: Tensor, op: str = "", root: int = 0, *, count: int | None = None, checked: bool = True
) -> Signature:
    count = tensor.numel() if count is None else count
    return signature_of(operation, tensor.dtype, count, op, root, tensor.device.type, checked)


def _root(group: "Group", root: int) -> int:
    if root not in range(group.size):
        raise BadCall(f"its root, {root!r}, is not among the group's ranks 0 to {group.size - 1}.")
    return root


def _split(source: Parts, size: int) -> Sequence[Tensor]:
    if not isinstance(source, Tensor):
        return buffers.require_one_per_rank(source, "the input", size)
    if buffers.require_dense(source).numel() % size:
        raise BadCall(f"the input's {source.numel()} elements don't divide among {size} ranks.")
    return (source if source.dim() and len(source) % size == 0 else source.reshape(-1)).tensor_split(size)


def _gathering_into(out: Parts | None, tensor: Tensor, size: int) -> Parts:
    if out is None:
        return tensor.new_empty((size, *tensor.shape))
    buffers.require_parts(out, "the output", tensor.dtype, [tensor.numel()] * size)
    return out


def _receiving_into(out: Any, like: Tensor, shapes: list[tuple[int, ...]]) -> Any:
    if out is None:
        return [like.new_empty(shape) for shape in shapes]
    buffers.require_parts(out, "the output", like.dtype, [math.prod(shape) for shape in shapes])
    return out


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except MemoryError:
        raise  # The caller may mark the work as failed, and try again.
    except Exception as error:  # An object's own methods may raise anything.
        raise BadCall(f"its object can't be pickled: {error}.") from error

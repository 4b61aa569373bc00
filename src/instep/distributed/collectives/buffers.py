"""Conversions between a caller's tensors, of any shape, layout and dtype, and a transport's flat buffers."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from instep.distributed.transport.signature import BadCall, dtype_name

Parts = Tensor | Sequence[Tensor]
"""A part for each rank: a list, or one tensor that holds all of it in rank order."""

HOST = torch.device("cpu")


def require_dense(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise BadCall(f"passed a {type(tensor).__name__} where a tensor belongs.")
    if tensor.layout != torch.strided or tensor.is_meta or _has_no_storage(tensor):
        raise BadCall(f"passed a {type(tensor).__name__} with no dense memory of its own. Pass local, dense values.")
    return tensor


def _has_no_storage(tensor: Tensor) -> bool:
    """Whether it is a wrapper such as a DTensor, or a tensor whose storage was freed."""
    return tensor.is_cpu and tensor.numel() > 0 and not tensor.data_ptr()


def is_plain_on_host(tensor: object) -> TypeGuard[Tensor]:
    """Whether shared memory can use a tensor of a real dtype as it is."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


def require_buffer(buffer: Tensor, name: str, dtype: torch.dtype, count: int) -> None:
    if require_dense(buffer).dtype != dtype:
        raise BadCall(f"{name} is of {dtype_name(buffer.dtype)}, unlike the {dtype_name(dtype)} that is being moved.")
    if buffer.numel() != count:
        raise BadCall(
            f"{name} holds {buffer.numel()} elements where {count} are needed. "
            "Buffers must have an identical number of elements; their shapes may differ."
        )


def require_parts(parts: Parts | None, name: str, dtype: torch.dtype, counts: Sequence[int]) -> None:
    if isinstance(parts, Tensor):
        require_buffer(parts, name, dtype, sum(counts))
        return
    for index, (part, count) in enumerate(zip(require_one_per_rank(parts, name, len(counts)), counts, strict=True)):
        require_buffer(part, f"entry {index} of {name}", dtype, count)


def require_one_per_rank(parts: Sequence[Tensor] | None, name: str, size: int) -> Sequence[Tensor]:
    if not isinstance(parts, Sequence) or len(parts) != size:
        given = f"{len(parts)} entries" if isinstance(parts, Sequence) else "no entries"
        raise BadCall(f"{name} has {given} for a group of {size}. It needs one for each rank.")
    return [require_dense(part) for part in parts]


def flatten(parts: Parts, device: torch.device) -> Tensor:
    """The values in order, on `device`. It shares the memory of a tensor for which `is_direct` holds."""
    if not isinstance(parts, Tensor):
        return torch.cat([flatten(part, device) for part in parts])
    flat = parts.detach() if parts.requires_grad else parts
    if not is_direct(flat, device):
        flat = flat.resolve_conj().resolve_neg().to(device).contiguous()
    if flat.dim() != 1:
        flat = flat.view(-1)
    # torch calls a single element contiguous whatever its stride, but won't then view it as bytes.
    return flat if flat.stride(0) == 1 else flat.as_strided(flat.shape, (1,))


def is_direct(parts: Parts, device: torch.device) -> bool:
    if not isinstance(parts, Tensor):
        return False
    return parts.device == device and parts.is_contiguous() and not parts.is_conj() and not parts.is_neg()


def recv_buffer(parts: Parts, device: torch.device) -> Tensor:
    """A flat buffer to receive into. Follow with `copy_back`."""
    if is_direct(parts, device):
        return flatten(parts, device)
    tensors = [parts] if isinstance(parts, Tensor) else parts
    return torch.empty(sum(part.numel() for part in tensors), dtype=tensors[0].dtype, device=device)


def copy_back(flat: Tensor, parts: Parts) -> None:
    """Copy what `flatten` or `recv_buffer` gave for `parts` back to them, unless it is their own memory."""
    if not is_direct(parts, flat.device):
        tensors = [parts] if isinstance(parts, Tensor) else parts
        for values, part in zip(flat.split([part.numel() for part in tensors]), tensors, strict=True):
            part.detach().copy_(values.view(part.shape))


def as_bytes(flat: Tensor) -> Tensor:
    """The same memory as bytes, which every backend can move whatever the dtype."""
    return flat.view(torch.uint8)

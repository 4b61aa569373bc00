"""Reductions: every one on every dtype, built from the sum, minimum and maximum that a transport has on a few."""

from collections.abc import Callable, Generator
from functools import reduce

import torch
from torch import Tensor
from torch.distributed import Work

from instep.distributed.collectives.buffers import as_bytes
from instep.distributed.transport.base import NATIVE_REDUCTIONS, Transport
from instep.distributed.transport.signature import BadCall, Signature, dtype_name

REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_ON_BOOLS = {"sum": "max", "bor": "max", "product": "min", "band": "min"}


def require_reduction(reduction: str, dtype: torch.dtype) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise BadCall(f"{reduction!r} is not a reduction. They are {', '.join(REDUCTIONS)}.")
    inexact = dtype.is_floating_point or dtype.is_complex
    if (
        (reduction == "avg" and not inexact)
        or (reduction in ("band", "bor", "bxor") and inexact)
        or (reduction in ("min", "max") and dtype.is_complex)
    ):
        raise BadCall(f"{reduction} is not defined for {dtype_name(dtype)}.")


def reduce_flat(
    transport: Transport, call: Signature, rank: int, size: int, source: Tensor, out: Tensor | None = None
) -> Generator[Work | None, None, None]:
    """Reduce all of `source` in place, or this rank's shard of it into `out`."""
    reduction = "sum" if call.reduction == "avg" else call.reduction  # Not every backend can average.
    result = source if out is None else out
    if source.dtype == torch.bool:
        reduction = _ON_BOOLS.get(reduction, reduction)
        source, result = as_bytes(source), as_bytes(result)
    elif source.is_complex() and reduction == "sum":
        source, result = torch.view_as_real(source).view(-1), torch.view_as_real(result).view(-1)
    if source.dtype not in transport.reducible and source.itemsize < 4:
        source = source.to(torch.float32 if source.is_floating_point() else torch.int32)

    if reduction not in NATIVE_REDUCTIONS or source.dtype not in transport.reducible:
        gathered = source.new_empty(size * source.numel())
        yield transport.all_gather(call, as_bytes(source), as_bytes(gathered))
        rows = gathered.view(size, source.numel())
        total = reduce(REDUCTIONS[reduction], rows if out is None else rows.view(size, size, result.numel())[:, rank])
    elif out is None:
        total = source
        yield transport.all_reduce(call, total, reduction)
    else:
        total = result if result.dtype == source.dtype else source.new_empty(result.numel())
        yield transport.reduce_scatter(call, source, total, reduction)

    if call.reduction == "avg":
        total.div_(size)
    if total is not result:
        result.copy_(total)

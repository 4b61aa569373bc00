"""Grouped matmuls, in which each run of rows meets a matrix of its own, on torch's operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.trial import passes_trial, relative_error

_ALIGNMENT = 16
"""torch's kernel takes only addresses and strides of whole multiples of this many bytes."""
_TRIAL_ENDS = ((3, 3, 150, 151, 170), (0, 1, 1, 19, 19))
"""As in training, and as in decoding."""
_TRIAL_LIMITS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 2e-2}  # fp32 may run as TF32
_Multiply = Callable[..., Tensor]
_Add = Callable[..., None]


@dataclass(frozen=True)
class Groups:
    """Runs of consecutive rows, one for each matrix of a stack. Some may be empty."""

    ends: Tensor
    """Where each run ends: (groups,), in int32."""

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """The groups that have rows, each with its rows. For this the host waits for the device."""
        bounds = pairwise([0, *self.ends.tolist()])
        return [(group, slice(start, end)) for group, (start, end) in enumerate(bounds) if start < end]

    def of_rows(self, count: int) -> Tensor:
        """Each row's group."""
        rows = torch.arange(count, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)


def multiply(rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    run = _multiply_at_once if _has_kernel(rows.device, rows.dtype) else _multiply_in_turn
    return run(rows, matrices, groups, bias)


def add_products(total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    run = _add_at_once if _has_kernel(left.device, left.dtype) else _add_in_turn
    run(total, left, right, groups)


def _multiply_at_once(rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    matrices = _aligned(matrices) if matrices.stride(2) == 1 else _aligned(matrices.mT).mT
    out = F.grouped_mm(_aligned(rows), matrices, offs=groups.ends)
    return out if bias is None else out.add_(bias.index_select(0, groups.of_rows(len(rows))))


def _add_at_once(total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    total.add_(F.grouped_mm(_aligned(left).T, _aligned(right), offs=groups.ends))


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor, or else a copy of it with room after each row. An adapter's rank may be any number."""
    unit, width = _ALIGNMENT // tensor.element_size(), tensor.shape[-1]
    is_aligned = tensor.stride()[-2:] == (width, 1) and not any(size % unit for size in (width, tensor.stride(0)))
    if is_aligned and tensor.storage_offset() % unit == 0:
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % unit)[..., :width].copy_(tensor)


def _multiply_in_turn(rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    return torch.cat(
        [F.linear(rows[span], matrices[at].T, None if bias is None else bias[at]) for at, span in groups.spans]
    )


def _add_in_turn(total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    for group, span in groups.spans:
        total[group] += left[span].T @ right[span]


@cache
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    instead = "experts run one after another, which is slower"
    return dtype in _TRIAL_LIMITS and passes(_multiply_at_once, _add_at_once, device, dtype, instead)


def passes(multiply: _Multiply, add: _Add, device: torch.device, dtype: torch.dtype, instead: str) -> bool:
    """Whether a pair of grouped matmuls passes its trial on the device."""
    error = partial(_trial_error, multiply, add, device, dtype)
    return passes_trial("grouped matmul", device, error, limit=_TRIAL_LIMITS[dtype], instead=instead)


def _trial_error(multiply: _Multiply, add: _Add, device: torch.device, dtype: torch.dtype) -> float:
    """The three products of a layer and of an adapter, forward and backward, against a loop on the host."""

    def products(multiply: _Multiply, add: _Add, device: torch.device, working: torch.dtype) -> list[Tensor]:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        found = []
        for ends, width in product(_TRIAL_ENDS, (144, 3)):
            groups = Groups(torch.tensor(ends, dtype=torch.int32).to(device))
            shapes = (ends[-1], 80), (ends[-1], width), (len(ends), 80, width), (len(ends), width)
            rows, upstream, matrices, bias = (draw(shape).to(dtype).to(device, working) for shape in shapes)
            total = draw(matrices.shape).to(device)
            add(total, rows, upstream, groups)
            found += [multiply(rows, matrices, groups, bias), multiply(upstream, matrices.mT, groups, None), total]
        return found

    expected = products(_multiply_in_turn, _add_in_turn, torch.device("cpu"), torch.float32)
    return relative_error(products(multiply, add, device, dtype), expected)

"""Matrix products through the CPU's compiled kernel, which sums in fp32 and costs nothing for a new shape."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.cpu.native import Native, address

# Where torch's products are the faster ones, that starts above this many rows: it first copies the weights.
_FEW_ROWS = 64
# The kernel's DEEPEST. Beyond it, sums pass through the output.
_DEEPEST_BYTES = 4096
_PRODUCTS_AN_ELEMENT = 16

_Factors = tuple[int, int, int, int, int, int, int, int, int]
"""Each factor's address and two strides, and then the rows, the columns and the depth."""


def suits(native: Native, left: Tensor, right: Tensor) -> bool:
    return (
        native.takes(left, right)
        and left.dim() == right.dim() == 2
        and left.shape[1] == right.shape[0]
        and _is_faster(native, left.dtype, left.shape[0])
    )


def multiply(native: Native, left: Tensor, right: Tensor, bias: Tensor | None, *, wide: bool) -> Tensor:
    """Of factors that it `suits`."""
    left, right = _with_a_unit_stride(left), _with_a_unit_stride(right)
    return _new(native, left.dtype, (left.shape[0], right.shape[1]), _factors(left, right), bias, wide)


def linear(native: Native, x: Tensor, weight: Tensor, bias: Tensor | None, *, wide: bool) -> Tensor:
    """Of tensors that `native` takes. It makes no views, whose cost shows when decoding."""
    (columns, depth), x, weight = weight.shape, x.contiguous(), weight.contiguous()
    if not _is_faster(native, x.dtype, rows := x.numel() // depth):
        return F.linear(x, weight, bias).detach()  # a view of a function's output could not be changed in place
    factors = x.data_ptr(), depth, 1, weight.data_ptr(), 1, depth, rows, columns, depth
    return _new(native, x.dtype, (*x.shape[:-1], columns), factors, bias, wide)


def add_product(native: Native, total: Tensor, left: Tensor, right: Tensor) -> None:
    """Of factors that it `suits`."""
    if not (native.takes(total) and total.dtype == torch.float32 and total.shape == (left.shape[0], right.shape[1])):
        raise ValueError(f"A product of {left.shape} and {right.shape} can't be added to {total.dtype} {total.shape}.")
    if total.is_contiguous():
        left, right = _with_a_unit_stride(left), _with_a_unit_stride(right)
        _run(native, left.dtype, total, total, total.shape[1], _factors(left, right))
    else:
        total.add_(multiply(native, left, right, None, wide=True))


def _is_faster(native: Native, dtype: torch.dtype, rows: int) -> bool:
    return dtype in native.all_products or rows <= _FEW_ROWS


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _factors(left: Tensor, right: Tensor) -> _Factors:
    (rows, depth), (left_row, left_column), (right_row, right_column) = left.shape, left.stride(), right.stride()
    return (
        left.data_ptr(),
        left_row,
        left_column,
        right.data_ptr(),
        right_row,
        right_column,
        rows,
        right.shape[1],
        depth,
    )


def _new(
    native: Native, dtype: torch.dtype, shape: Sequence[int], factors: _Factors, bias: Tensor | None, wide: bool
) -> Tensor:
    passes_through = wide or factors[-1] * dtype.itemsize > _DEEPEST_BYTES
    out = torch.empty(shape, dtype=torch.float32 if passes_through else dtype, device="cpu")
    if bias is not None:
        bias = bias.to("cpu", torch.float32).expand(shape[-1]).contiguous()
    _run(native, dtype, out, bias, 0, factors)
    return out.to(dtype) if passes_through and not wide else out


def _run(
    native: Native, dtype: torch.dtype, out: Tensor, addend: Tensor | None, stride: int, factors: _Factors
) -> None:
    rows, columns, depth = factors[-3:]
    parts, is_fp32 = native.parts(columns * depth * (1 + rows // _PRODUCTS_AN_ELEMENT)), out.dtype is torch.float32
    native.run("multiply", dtype, parts, out.data_ptr(), columns, is_fp32, address(addend), stride, *factors)

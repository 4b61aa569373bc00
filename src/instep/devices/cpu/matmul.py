"""Matmuls through the CPU's compiled kernel, which accumulates in fp32 and costs nothing for a new shape."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.cpu.native import Native, address
from instep.devices.ops.grouped_matmul import Groups

# Where torch's matmuls are the faster ones, that starts above this many rows: it first copies the weights.
_FEW_ROWS = 64
# The kernel's DEEPEST. Beyond it, sums pass through the output.
_DEEPEST_BYTES = 4096
_ROWS_AN_ELEMENT = 16  # for `Native.parts`: so many multiply-adds count as one element's work

_Operands = tuple[int, ...]
"""Each operand's address and two strides, and then the rows, the columns and the depth."""


def suits(native: Native, left: Tensor, right: Tensor) -> bool:
    return (
        native.takes(left, right)
        and left.dim() == right.dim() == 2
        and left.shape[1] == right.shape[0]
        and _is_faster(native, left.dtype, left.shape[0])
    )


def multiply(native: Native, left: Tensor, right: Tensor, bias: Tensor | None, *, in_fp32: bool) -> Tensor:
    """left @ right + bias, for operands that the kernel `suits`."""
    left, right = _with_a_unit_stride(left), _with_a_unit_stride(right)
    return _new(native, left.dtype, (left.shape[0], right.shape[1]), _operands(left, right), bias, in_fp32)


def linear(native: Native, x: Tensor, weight: Tensor, bias: Tensor | None, *, in_fp32: bool) -> Tensor:
    """F.linear, for tensors that `native` takes. It makes no views, whose cost shows when decoding."""
    x, weight = x.contiguous(), weight.contiguous()
    columns, depth = weight.shape
    rows = x.numel() // depth
    if not _is_faster(native, x.dtype, rows):
        return F.linear(x, weight, bias).detach()  # a view of a function's output could not be changed in place
    operands = x.data_ptr(), depth, 1, weight.data_ptr(), 1, depth, rows, columns, depth
    return _new(native, x.dtype, (*x.shape[:-1], columns), operands, bias, in_fp32)


def add_matmul(native: Native, total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for operands that the kernel `suits`."""
    if not (native.takes(total) and total.dtype == torch.float32 and total.shape == (left.shape[0], right.shape[1])):
        raise ValueError(f"A matmul of {left.shape} and {right.shape} can't be added to {total.dtype} {total.shape}.")
    if total.is_contiguous():
        left, right = _with_a_unit_stride(left), _with_a_unit_stride(right)
        _run(native, left.dtype, total, total, total.shape[1], _operands(left, right))
    else:
        total.add_(multiply(native, left, right, None, in_fp32=True))


def suits_groups(native: Native, left: Tensor, right: Tensor, groups: Groups) -> bool:
    return native.takes(left, right) and _is_faster(native, left.dtype, len(left) // len(groups.spans))


def multiply_groups(native: Native, rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    """`LayerKernels.grouped_matmul`. It reads only the matrices of groups that have rows."""
    count, depth, columns = matrices.shape
    if rows.shape != (groups.spans[-1][1].stop, depth) or count != len(groups.ends) or 1 not in matrices.stride()[1:]:
        raise ValueError(f"Rows of {rows.shape} in {len(groups.ends)} groups don't fit matrices of {matrices.shape}.")
    rows, dtype = _with_a_unit_stride(rows), rows.dtype
    out = rows.new_empty(len(rows), columns, dtype=torch.float32 if depth * dtype.itemsize > _DEEPEST_BYTES else dtype)
    if bias is not None:
        bias = bias.to("cpu", torch.float32).expand(count, columns).contiguous()
    for group, span in groups.spans:
        _run(native, dtype, out[span], None if bias is None else bias[group], 0, _operands(rows[span], matrices[group]))
    return out.to(dtype)


def _is_faster(native: Native, dtype: torch.dtype, rows: int) -> bool:
    return dtype in native.faster_matmuls or rows <= _FEW_ROWS


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _operands(left: Tensor, right: Tensor) -> _Operands:
    rows, depth = left.shape
    return left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride(), rows, right.shape[1], depth


def _new(
    native: Native, dtype: torch.dtype, shape: Sequence[int], operands: _Operands, bias: Tensor | None, in_fp32: bool
) -> Tensor:
    passes_through = in_fp32 or operands[-1] * dtype.itemsize > _DEEPEST_BYTES
    out = torch.empty(shape, dtype=torch.float32 if passes_through else dtype, device="cpu")
    if bias is not None:
        bias = bias.to("cpu", torch.float32).expand(shape[-1]).contiguous()
    _run(native, dtype, out, bias, 0, operands)
    return out.to(dtype) if passes_through and not in_fp32 else out


def _run(
    native: Native, dtype: torch.dtype, out: Tensor, addend: Tensor | None, stride: int, operands: _Operands
) -> None:
    rows, columns, depth = operands[-3:]
    parts = native.parts(columns * depth * (1 + rows // _ROWS_AN_ELEMENT))
    is_fp32 = out.dtype is torch.float32
    native.run("multiply", dtype, parts, out.data_ptr(), columns, is_fp32, address(addend), stride, *operands)

"""The least bytes that an operator moves in a device's memory: its operands read once, its results written once."""

import math
from collections.abc import Sequence

from torch import Tensor

_NO_KERNEL = ("empty", "new_empty", "resize", "set_", "_local_scalar_dense", "is_", "record_stream")
_SHAPE_ONLY = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
"""They don't read their first operand's values."""
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}


def launches_kernel(operator: str) -> bool:
    return not operator.startswith(_NO_KERNEL)


def bytes_moved(operator: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> int:
    """`results` are what it returned or changed. A gather or scatter touches only the entries that it selects."""
    read, written = [_bytes(each) for each in operands], sum(map(_bytes, results))
    if operator in _SHAPE_ONLY:
        read = read[1:]
    elif operator in _GATHERS:
        read[0] = min(read[0], written)
    elif operator in _SCATTERS:
        written = min(written, read[-1])
        read[0] = written if "add" in operator else 0
    return sum(read) + written


def _bytes(tensor: Tensor) -> int:
    """An expanded dimension is held once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.element_size()

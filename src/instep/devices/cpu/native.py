"""The binding to the CPU's kernels in `csrc/`. They take addresses, so their callers check all that they rely on."""

import ctypes
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from instep.notices import notice

try:
    from instep.devices.cpu import _kernels
except ImportError:
    _kernels = None  # type: ignore[assignment]

# About a thread's work in the time that it takes to wake one.
_ELEMENTS_A_PART = 1 << 15
_PLAIN = (Tensor, nn.Parameter)


@dataclass(frozen=True)
class Native:
    """The compiled kernels that suit this processor, and the means to call them."""

    tables: Mapping[torch.dtype, Mapping[str, int]]
    """For each dtype that has kernels, their addresses by name."""
    vector_bytes: int
    parallel: int
    """The address of the function that runs work on torch's threads."""
    faster_matmuls: frozenset[torch.dtype]
    """The dtypes in which their matmul beats torch's at any size. In the others, it does so only for a few rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return for_this_chip, ()  # addresses mean nothing in another process

    def takes(self, first: Tensor, *others: Tensor) -> bool:
        """Whether these are ordinary tensors on the host, not empty, and of one dtype that has kernels."""
        dtype = first.dtype
        for tensor in (first, *others):
            if not (type(tensor) in _PLAIN and tensor.dtype is dtype and tensor.is_cpu and tensor.numel()):
                return False
            if not tensor.data_ptr():  # a sharded weight that is not gathered
                return False
        return dtype in self.tables

    def parts(self, elements: int) -> int:
        """The threads that work on so many elements is worth."""
        return min(torch.get_num_threads(), 1 + elements // _ELEMENTS_A_PART)

    def run(self, name: str, dtype: torch.dtype, parts: int, *fields: float) -> None:
        """Run a kernel on the fields of its struct, in order: an int for each long or pointer, else a float."""
        _kernels.run(self.tables[dtype][name], self.parallel, parts, *fields)


@cache
def for_this_chip() -> Native | None:
    if _kernels is None:
        if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
            notice("instep was installed without its compiled kernels, so it is slower on the CPU than it could be.")
        return None
    parallel = _torch_parallel()
    if not _kernels.avx2_fp32 or not parallel:
        return None
    tables = {
        torch.float32: _kernels.avx512_fp32 or _kernels.avx2_fp32,
        torch.bfloat16: _kernels.amx_bf16 or _kernels.avx512_bf16 or _kernels.avx2_bf16,
    }
    chip = torch.cpu.get_capabilities()
    # MKL is near the peak on Intel's chips and far from it on AMD's.
    # In bf16, the kernels for AVX2 can't match torch's for AVX-512.
    faster = {
        torch.float32: "AMD" in str(chip.get("cpu_name")),
        torch.bfloat16: bool(_kernels.avx512_bf16 or not _kernels.avx512_fp32),
    }
    return Native(
        tables,
        vector_bytes=64 if _kernels.avx512_fp32 else 32,
        parallel=parallel,
        faster_matmuls=frozenset(dtype for dtype in faster if faster[dtype]),
    )


def _torch_parallel() -> int | None:
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    return None


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def readable(heads: Tensor) -> Tensor:
    """The (1, heads, rows, head_dim) tensor, copied if need be to put the elements of a head next to each other."""
    return heads if heads.stride(3) == 1 else heads.clone(memory_format=torch.contiguous_format)


def heads_fields(heads: Tensor) -> tuple[int, int, int]:
    """The struct `Heads`, of a tensor that is `readable`."""
    _, by_head, by_row, _ = heads.stride()
    return heads.data_ptr(), by_row, by_head

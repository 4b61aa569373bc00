"""Decoding on the CPU through the compiled kernels. They take addresses, so all that they rely on is checked here."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.decoding import CachedAttention, Decoding, Layer, MaskedCachedAttention, Places
from instep.notices import notice

try:
    from instep.devices import _few_rows
except ImportError:
    _few_rows = None  # type: ignore[assignment]

# With more rows, or more input than stays in a core's second cache, BLAS's copy of the weights pays for itself.
_MOST_ROWS = 64
_MOST_INPUTS = 1 << 17


def cpu_decoding() -> Decoding:
    if _few_rows is not None and _few_rows.LANES and (parallel := torch_parallel()):
        return CompiledDecoding(_few_rows.LANES, parallel)
    if _few_rows is None and (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        notice("instep was installed without a C compiler, so sampling on the CPU is slower than it could be.")
    return Decoding()


def torch_parallel() -> int | None:
    """The address of the function that runs work on torch's threads."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    return None


class CompiledDecoding(Decoding):
    rotates = True

    def __init__(self, lanes: int, parallel: int) -> None:
        self._lanes, self._parallel = lanes, parallel

    def cache_dtype(self, value: Tensor) -> torch.dtype:
        """torch's half-precision attention is slow on the CPU, and the kernel has none."""
        return torch.float32

    def attention(self, places: Places) -> CachedAttention:
        return _CompiledAttention(places, self._team())

    def linear(self, weight: Tensor, bias: Tensor | None) -> Layer | None:
        if not self._suits(weight) or (bias is not None and not _is_plain(bias)):
            return None
        team, (columns, depth) = self._team(), weight.shape
        most = min(_MOST_ROWS * depth, _MOST_INPUTS)

        def linear(x: Tensor) -> Tensor:
            if not (0 < (size := x.numel()) <= most and x.dtype == torch.float32 and x.shape[-1] == depth):
                return F.linear(x, weight, bias)
            x, out = x.contiguous(), x.new_empty((*x.shape[:-1], columns))
            offsets = 0 if bias is None else bias.data_ptr()
            _few_rows.linear(
                team, out.data_ptr(), x.data_ptr(), weight.data_ptr(), offsets, size // depth, columns, depth
            )
            return out

        return linear

    def rms_norm(self, weight: Tensor, epsilon: float) -> Layer | None:
        if not self._suits(weight):
            return None
        lanes, (width,) = self._lanes, weight.shape

        def rms_norm(x: Tensor) -> Tensor:
            if x.dtype != torch.float32 or x.shape[-1] != width:
                return F.rms_norm(x, (width,), weight.to(x.dtype), epsilon)
            out = torch.empty_like(x := x.contiguous())
            _few_rows.rms_norm(
                lanes, out.data_ptr(), x.data_ptr(), weight.data_ptr(), x.numel() // width, width, epsilon
            )
            return out

        return rms_norm

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        if x.dim() != 4 or not x.dtype == cosines.dtype == sines.dtype == torch.float32:
            return None
        batch, heads, rows, width = x.shape
        if batch != 1 or width % (2 * self._lanes) or not cosines.shape == sines.shape == (1, rows, width):
            return None
        x, cosines, sines, out = _readable(x), cosines.contiguous(), sines.contiguous(), x.new_empty(x.shape)
        _few_rows.rotate(
            self._lanes, out.data_ptr(), _heads(x), cosines.data_ptr(), sines.data_ptr(), heads, rows, width
        )
        return out

    def _suits(self, weight: Tensor) -> bool:
        return _is_plain(weight) and weight.shape[-1] % self._lanes == 0

    def _team(self) -> tuple[int, int, int]:
        return self._lanes, torch.get_num_threads(), self._parallel


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.is_cpu, tensor.is_contiguous()) == (torch.float32, True, True)
        and 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()
    )


class _CompiledAttention:
    """Each row reads only as far as it has come, and a group's rows all read their prompt from one slot."""

    def __init__(self, places: Places, team: tuple[int, int, int]) -> None:
        self._team, self._span, self._general = team, places.span, MaskedCachedAttention(places)
        self._places = np.ascontiguousarray(np.column_stack([places.positions.numpy(), places.origins]), np.int64)
        positions, slots, shared = self._places.T
        if self._places.min() < 0 or positions.max() >= places.span or slots.max() >= len(slots):
            raise ValueError("A row's place lies outside the cache.")
        if (shared > np.minimum(positions, positions[slots])).any():
            raise ValueError("A row shares tokens that are not in the cache yet.")
        self._address = self._places.ctypes.data

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
    ) -> Tensor:
        (slots, heads, length, width), rows, (lanes, threads, _) = keys.shape, len(self._places), self._team
        group = query.shape[1] // heads
        if not (
            width % lanes == 0
            and query.shape == (1, heads * group, rows, width)
            and key.shape == value.shape == (1, heads, rows, width)
            and (values.shape, keys.dtype, values.dtype) == (keys.shape, torch.float32, torch.float32)
            and keys.is_contiguous()
            and values.is_contiguous()
            and rows <= slots
            and self._span <= length
        ):
            return self._general(query, key, value, keys, values, scale=scale, window=window, soft_cap=soft_cap)
        dtype = value.dtype
        query, key, value = map(_readable, (query, key, value))
        out, scores = keys.new_empty((1, rows, heads * group, width)), keys.new_empty((threads, group, length + lanes))
        _few_rows.attend(
            self._team,
            out.data_ptr(),
            _heads(query),
            _heads(key),
            _heads(value),
            keys.data_ptr(),
            values.data_ptr(),
            self._address,
            scores.data_ptr(),
            length + lanes,
            rows,
            heads,
            group,
            width,
            length,
            window or 0,
            scale,
            soft_cap or 0.0,
        )
        return out if dtype == torch.float32 else out.to(dtype)


def _readable(new: Tensor) -> Tensor:
    return new if new.dtype == torch.float32 and new.stride(3) == 1 else new.float().contiguous()


def _heads(new: Tensor) -> tuple[int, int, int]:
    return new.data_ptr(), new.stride(1), new.stride(2)

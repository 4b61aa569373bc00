"""Attention on a GPU: for each call, the fastest kernel that is installed, takes the call and has passed its trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import numpy as np
import torch
from torch import Tensor

from instep.devices.contract import is_installed
from instep.devices.cuda.flash_libraries import FlashAttention2, FlashAttention3, FlashAttention4, TorchVarlen
from instep.devices.ops.attention import Attention, Packing, Send
from instep.devices.ops.flash_attention import FlashKernel, Heads, Scoring, flash_attention
from instep.devices.ops.portable_attention import blockwise_kernel
from instep.devices.trial import passes_trial, relative_error
from instep.notices import notice

_WIDEST_HEAD = 256
_MOST_GATHERED = 4
"""Libraries read a copy of each segment's context. They get a row only if those are at most this many rows long."""
_LONGEST_FOR_VERSION_2 = 16384
"""Its deterministic backward holds several fp32 copies of the queries: 1.3 GB at this length in an 8B model."""
_SHORTEST_IN_FP32 = 64
"""Every model is probed on a shorter row in fp32, and a run in bf16 should not wait for fp32 kernels to compile."""
_TOLERANCES = {torch.bfloat16: 0.015, torch.float16: 0.003, torch.float32: 2e-5}


@dataclass(frozen=True)
class Call:
    """What of a layer's call decides which kernels take it, and which of their variants runs."""

    dtype: torch.dtype
    group: int
    """The query heads for each key head."""
    head_dim: int
    value_dim: int
    windowed: bool
    capped: bool


def _triton(packing: Packing, send: Send) -> FlashKernel:
    from instep.devices.triton.attention import Chip, TritonKernel

    return TritonKernel(packing, send, Chip.current())


KERNELS: dict[str, Callable[[Packing, Send], FlashKernel]] = {
    "FlashAttention 3": FlashAttention3,
    "FlashAttention 4": FlashAttention4,
    "FlashAttention 2": FlashAttention2,
    "variable-length attention": TorchVarlen,
    "Triton attention": _triton,
}


class FastestAttention:
    """`Attention` through the first of `candidates` that passes its trial, or else through `fallback`."""

    def __init__(self, packing: Packing, device: torch.device, send: Send, fallback: Attention) -> None:
        self._packing, self._device, self._send, self._fallback = packing, device, send, fallback
        self._chosen: dict[Call, str | None] = {}
        self._kernels: dict[str, FlashKernel] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sizes = query.shape[1] // key.shape[1], key.shape[3], value.shape[3]
        name = self.choice(Call(value.dtype, *sizes, windowed=window is not None, capped=soft_cap is not None))
        if name is None:
            return self._fallback(query, key, value, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks)
        if name not in self._kernels:
            self._kernels[name] = KERNELS[name](self._packing, self._send)
        return flash_attention(self._kernels[name], query, key, value, Scoring(scale, window, soft_cap), sinks)

    def choice(self, call: Call) -> str | None:
        """The name of the kernel for such calls on this row. None is the fallback."""
        if call.dtype == torch.float32 and self._packing.bounds[-1] < _SHORTEST_IN_FP32:
            return None
        if call not in self._chosen:
            names = candidates(call, self._packing, _generation(self._device))
            self._chosen[call] = next((name for name in names if works(name, call, self._device)), None)
            if self._chosen[call] is None:
                _note_fallback(call.dtype, call.head_dim)
        return self._chosen[call]


def candidates(call: Call, packing: Packing, generation: int) -> Iterator[str]:
    """The installed kernels that take this call, fastest first. `generation` is the major compute capability."""
    widest = max(call.head_dim, call.value_dim)
    if generation < 8 or widest > _WIDEST_HEAD or call.dtype not in _TOLERANCES:
        return
    contexts = [len(context) for context in packing.contexts]
    half = call.dtype != torch.float32 and call.head_dim % 8 == call.value_dim % 8 == 0
    if half and sum(contexts) <= _MOST_GATHERED * packing.bounds[-1]:
        if generation == 9 and widest <= 192 and _has("flash-attn-3"):  # wider heads have no deterministic backward
            yield "FlashAttention 3"
        if generation in (9, 10, 11) and _has("flash-attn-4"):
            yield "FlashAttention 4"
        if call.head_dim == call.value_dim and (max(contexts) <= _LONGEST_FOR_VERSION_2 or not _has_triton()):
            if _has("flash-attn"):
                yield "FlashAttention 2"
            if not call.capped:
                yield "variable-length attention"
    if _has_triton():
        yield "Triton attention"


@cache
def works(name: str, call: Call, device: torch.device) -> bool:
    """Try a kernel once for each kind of call. Whether it runs depends on the chip, the build and the version."""
    limit = _TOLERANCES[call.dtype]
    return passes_trial(name, device, lambda: _error(name, call, device), limit=limit, instead="the next fastest runs")


def _error(name: str, call: Call, device: torch.device) -> float:
    """The relative error of both passes, on a row of several tiles in which the window and the soft cap matter.

    It has a sequence, two that continue parts of it, and a single token.
    """
    contexts = np.r_[0:333], np.r_[0:270, 333:480], np.r_[0:19, 480:517], np.r_[517:518]
    packing = Packing((333, 147, 37, 1), contexts)
    scoring = Scoring(1.5 * call.head_dim**-0.5, 100 if call.windowed else None, 3.0 if call.capped else None)
    generator, host = torch.Generator().manual_seed(0), torch.device("cpu")
    shapes = [
        (2 * call.group, call.value_dim),
        (2 * call.group, call.head_dim),
        (2, call.head_dim),
        (2, call.value_dim),
    ]
    inputs = [torch.randn(518, *shape, generator=generator, device=host).to(call.dtype) for shape in shapes]

    def send(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    def run(kernel: FlashKernel, upstream: Tensor, *heads: Tensor) -> list[Tensor]:
        out, log_sums = kernel.forward(Heads(*heads), scoring)
        return [out, log_sums, *kernel.backward(upstream, Heads(*heads), out, log_sums, scoring)]

    # The first call may come from a checkpointed layer, whose hooks must not count what a kernel saves here.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        actual = run(KERNELS[name](packing, send), *map(send, inputs))
    return relative_error(actual, run(blockwise_kernel(packing, host), *(tensor.float() for tensor in inputs)))


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@cache
def _has(distribution: str) -> bool:
    """By the distribution's name, since versions 2 and 4 install into one package."""
    return any(True for _ in metadata.distributions(name=distribution))


@cache
def _has_triton() -> bool:
    return is_installed("triton")


@cache
def _note_fallback(dtype: torch.dtype, head_dim: int) -> None:
    precision = str(dtype).removeprefix("torch.")
    notice(f"No flash kernel here takes heads of {head_dim} in {precision}, so attention runs a segment at a time.")

"""4-bit weights in bitsandbytes' layout: NF4 in blocks of 64, with a scale each that may be quantized in turn.

instep quantizes with plain operators that round alike on every device, so that the weights are part of the run and
not of the hardware. They give the bits that bitsandbytes gives on the CPU.
"""

import logging
import math
import sys
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
_SCALE_BLOCK = 256
_ALIGNMENT = 64
_HOST_PIECE, _DEVICE_PIECE = 1 << 19, 1 << 24
"""The weights that are worked on at a time: what stays in a CPU's cache, and what keeps a device busy."""
_KERNEL_PIECE = 1 << 30
"""bitsandbytes' kernels count weights in 32 bits, and a stack of experts can have more."""

# Imported on some CPUs, also by peft, bitsandbytes urges users to trust a kernel from the Hub that instep never calls.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@dataclass(frozen=True)
class FourBit:
    """A tensor in 4 bits. Weight i, in row-major order, is `levels[code i] * scale[i // block]`."""

    shape: tuple[int, ...]
    packed: Tensor
    """Two codes in each byte, the first in the high bits, as one column."""
    levels: Tensor
    scales: Tensor
    """fp32, or after double quantization 8-bit codes."""
    scale_levels: Tensor | None = None
    scale_scales: Tensor | None = None
    """After double quantization, scale j is `scale_levels[code j] * scale_scales[j // scale_block] + scale_offset`."""
    scale_offset: float = 0.0
    kind: str = "nf4"
    block: int = BLOCK
    scale_block: int = _SCALE_BLOCK

    def dequantize(self, dtype: torch.dtype, *, kernels: bool = False) -> Tensor:
        """The weights in `dtype`. `kernels` allows bitsandbytes' kernels, which give the same values sooner."""
        count, scales = math.prod(self.shape), self._plain_scales()
        kernels = kernels and self._has_kernel()
        size = _KERNEL_PIECE if kernels and not self.packed.is_cpu else _piece_size(self.packed.device)

        def piece(start: int) -> Tensor:
            packed = self.packed[start // 2 : (start + size) // 2]
            own = scales[start // self.block : (start + size) // self.block]
            if kernels:
                return self._by_kernel(packed, own, dtype)
            codes = torch.cat([packed >> 4, packed & 15], 1).flatten()
            return _scaled(self.levels, codes, own, self.block)[: count - start]

        if count <= size:
            return piece(0).to(dtype).view(self.shape)
        weights = _empty(count, dtype, self.packed.device)
        for start in range(0, count, size):
            weights[start : start + size] = piece(start)
        return weights.view(self.shape)

    def _plain_scales(self) -> Tensor:
        if self.scale_levels is None or self.scale_scales is None:
            return self.scales
        return _scaled(self.scale_levels, self.scales, self.scale_scales, self.scale_block) + self.scale_offset

    def _has_kernel(self) -> bool:
        """Where bitsandbytes has none, its fallback would call a compiler. They take only whole blocks."""
        import_module("bitsandbytes")
        # Not `supported_torch_devices`, which also lists devices that it has no backend for.
        has_backend = f"bitsandbytes.backends.{self.packed.device.type}.ops" in sys.modules
        return has_backend and math.prod(self.shape) % self.block == 0

    def _by_kernel(self, packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        # A row for each block, since the CPU's kernel takes the wrong scales for a block that spans two rows.
        shape = torch.Size((len(scales), self.block))
        state = QuantState(scales, shape, blocksize=self.block, quant_type=self.kind, dtype=dtype)
        return dequantize_4bit(packed, state).view(-1)


def _empty(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for a matrix that is made again for every matmul.

    torch asks for aligned memory, which glibc before 2.38 can't take from a freed block of the same size. A heap that
    keeps its pages would so grow by the whole dequantized model. NumPy's is plain.
    """
    if device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    size = count * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(dtype)


def _scaled(levels: Tensor, codes: Tensor, scales: Tensor, block: int) -> Tensor:
    values = levels.index_select(0, codes.int())
    if short := len(scales) * block - len(codes):
        values = F.pad(values, (0, short))
    return values.view(-1, block).mul_(scales[:, None]).view(-1)[: len(codes)]


def _piece_size(device: torch.device) -> int:
    return _HOST_PIECE if device.type == "cpu" else _DEVICE_PIECE


def quantize(weight: Tensor, device: torch.device, *, double: bool = False) -> FourBit:
    """A tensor of the host in NF4, again on the host. `device` does the work, and holds one piece at a time."""
    from bitsandbytes.functional import create_dynamic_map, get_4bit_type

    levels = get_4bit_type("nf4", device="cpu").clone()
    count, size = weight.numel(), _piece_size(device)
    packed, scales = torch.empty(-(-count // 2), 1, dtype=torch.uint8), torch.empty(-(-count // BLOCK))
    for number, piece in enumerate(weight.detach().reshape(-1).split(size)):
        values, own = _normalized(piece.to(device).float(), BLOCK)
        codes = _nearest(F.pad(values, (0, len(values) % 2)), levels)
        packed[number * size // 2 :][: size // 2, 0] = ((codes[::2] << 4) | codes[1::2]).cpu()
        scales[number * size // BLOCK :][: size // BLOCK] = own.cpu()
    single = FourBit(tuple(weight.shape), packed, levels, scales)
    if not double:
        return single
    offset = float(np.float32(scales.numpy().mean(dtype=np.float64)))  # torch's sum depends on the thread count
    values, scale_scales = _normalized(scales - offset, _SCALE_BLOCK)
    scale_levels = create_dynamic_map()
    codes = _nearest(values, scale_levels)
    return replace(single, scales=codes, scale_levels=scale_levels, scale_scales=scale_scales, scale_offset=offset)


def _normalized(values: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The values divided by the largest magnitude of their block, and those magnitudes."""
    whole = len(values) - len(values) % block
    blocks, rest = values[:whole].view(-1, block), values[whole:]
    scales = blocks.abs().amax(1)
    normalized = (blocks * scales.clamp(min=1e-38).reciprocal()[:, None]).view(-1)
    if not len(rest):
        return normalized, scales
    last = rest.abs().amax(0, keepdim=True).clamp(min=1e-38)
    return torch.cat([normalized, rest / last]), torch.cat([scales, last])


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    """The index of each value's nearest level."""
    bounds = (levels[:-1] + levels[1:]) / 2
    if not values.is_cpu or len(levels) > 16:
        return torch.bucketize(values, bounds.to(values.device), out_int32=True).to(torch.uint8)
    # A CPU mispredicts every branch of a binary search, and compares with all bounds several times as fast.
    numbers, codes = values.numpy(), np.zeros(len(values), np.uint8)
    for bound in bounds.numpy():
        codes += (numbers > bound).view(np.uint8)
    return torch.from_numpy(codes)

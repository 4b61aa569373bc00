"""The CPU."""

import platform
from contextlib import AbstractContextManager

import torch

from instep.devices import host_memory
from instep.devices.contract import Accelerator, Memory, Precision
from instep.devices.cpu import native
from instep.devices.cpu.attention import CompiledAttention
from instep.devices.cpu.decoding import CompiledDecoding
from instep.devices.cpu.layers import CompiledLayers
from instep.devices.ops.attention import Attention, Packing
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.layers import LayerKernels

# Free memory is an estimate and others draw on it too, so some of it is left alone.
_USABLE = 0.9
_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16")


class Cpu(Accelerator):
    name = "cpu"
    device_type = "cpu"
    backend = "instep"
    # Matrix products are at full speed from a few hundred rows on, and longer passes only fall out of the cache.
    fastest_micro_tokens = 768

    def __init__(self) -> None:
        self._ceilings: dict[str, int] = {}

    def count(self) -> int:
        return 1

    def select(self, local_rank: int, local_size: int) -> torch.device:
        if local_size > 1:
            share = int(_USABLE * host_memory.free_bytes()) // local_size
            self._ceilings["share"] = host_memory.resident_bytes() + share
        return torch.device("cpu")

    def chip(self) -> str:
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())

    def synchronize(self) -> None:
        pass

    def tune(self) -> None:
        host_memory.keep_freed_pages()

    def memory(self) -> Memory:
        used = host_memory.resident_bytes()
        rooms = [int(_USABLE * host_memory.free_bytes()), *(ceiling - used for ceiling in self._ceilings.values())]
        return Memory(used, host_memory.peak_bytes(), max(0, min(rooms)))

    def cap_memory(self, limit: int) -> None:
        self._ceilings["cap"] = limit

    def guard_memory(self) -> AbstractContextManager[None]:
        return host_memory.growth_limited(self.memory().available)

    def release_memory(self) -> None:
        host_memory.return_freed_pages()

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        signs = ("can't allocate memory", "not enough memory", "std::bad_alloc")
        return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)

    def out_of_memory_error(self) -> BaseException:
        return RuntimeError("DefaultCPUAllocator: can't allocate memory (injected)")

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "fp16")

    def fastest_precision(self) -> Precision:
        """bf16 is several times as fast as fp32 with instructions for it, and slower than fp32 without."""
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if any(capabilities.get(name) for name in _BF16_INSTRUCTIONS) else "fp32"

    def attention(self, packing: Packing, device: torch.device) -> Attention:
        general = super().attention(packing, device)
        return CompiledAttention(kernels, packing, general) if (kernels := native.for_this_chip()) else general

    def layer_kernels(self) -> LayerKernels:
        return CompiledLayers(kernels) if (kernels := native.for_this_chip()) else LayerKernels()

    def decoding(self) -> Decoding:
        return CompiledDecoding(kernels) if (kernels := native.for_this_chip()) else Decoding()

    def has_fused_optimizer(self) -> bool:
        return True

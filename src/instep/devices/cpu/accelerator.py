"""The CPU's entry in the registry."""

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
    """The host's processor, with the compiled kernels where they exist."""

    name = "cpu"
    device_type = "cpu"
    backend = "instep"
    # Matmuls are at full speed from a few hundred rows on, and longer micro-batches only fall out of the cache.
    fastest_micro_tokens = 768
    bulk_message_bytes = 16 << 20
    out_of_memory_signs = ("can't allocate memory", "not enough memory", "std::bad_alloc")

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
        ceiling = min([used + int(_USABLE * host_memory.free_bytes()), *self._ceilings.values()])
        return Memory(used, host_memory.peak_bytes(), max(0, ceiling - used))

    def cap_memory(self, limit: int) -> None:
        self._ceilings["cap"] = limit

    def guard_memory(self) -> AbstractContextManager[None]:
        return host_memory.growth_limited(self.memory().available)

    def release_memory(self) -> None:
        host_memory.return_freed_pages()

    def out_of_memory_error(self) -> BaseException:
        return RuntimeError("DefaultCPUAllocator: can't allocate memory (injected)")

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "fp16")

    def fastest_precision(self) -> Precision:
        """bf16 if the chip has instructions for it: it is several times as fast as fp32 then, and slower otherwise."""
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if any(capabilities.get(name) for name in _BF16_INSTRUCTIONS) else "fp32"

    def attention(self, packing: Packing, device: torch.device) -> Attention:
        fallback = super().attention(packing, device)
        kernels = native.for_this_chip()
        return CompiledAttention(kernels, packing, fallback) if kernels else fallback

    def layer_kernels(self) -> LayerKernels:
        kernels = native.for_this_chip()
        return CompiledLayers(kernels) if kernels else LayerKernels()

    def decoding(self) -> Decoding:
        kernels = native.for_this_chip()
        return CompiledDecoding(kernels) if kernels else Decoding()

    def has_fused_optimizer(self) -> bool:
        return True

"""The accelerators that need little beyond the contract. A limit that is in doubt is declared."""

import os
from importlib import import_module
from typing import ClassVar

import torch

from instep.devices import host_memory
from instep.devices.contract import Accelerator, Limits, Memory, Precision
from instep.devices.gpu.layers import gpu_layers
from instep.devices.ops.layers import LayerKernels

_CAUTIOUS = Limits(no_float64=True, no_average_collective=True)
_MODULE_ID = "HLS_MODULE_ID"


class IntelGpu(Accelerator):
    """Intel's GPUs."""

    name = device_type = "xpu"
    backend = "xccl"
    visibility_variables = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
    variable_prefixes = ("ZE_", "CCL_", "SYCL_")
    status_commands = ("xpu-smi discovery", "xpu-smi topology -m")
    runs_fla = True
    limits = _CAUTIOUS

    def evidence(self) -> str | None:
        return "this torch is built for Intel GPUs" if torch.version.xpu else None

    def free_and_total_memory(self) -> tuple[int, int]:
        """Integrated GPUs, whose memory is the host's, don't tell what is free. Nor does any under WSL."""
        try:
            return super().free_and_total_memory()
        except RuntimeError:
            total = self.module.get_device_properties().total_memory
            return min(total - self.module.memory_reserved(), host_memory.free_bytes()), total

    def layer_kernels(self) -> LayerKernels:
        return gpu_layers(self)


class Ascend(Accelerator):
    """Huawei's Ascend NPUs."""

    name = device_type = "npu"
    backend = "hccl"  # Gaudi's has the same name, so a backend's name never tells the device.
    plugins = ("torch_npu",)
    visibility_variables = ("ASCEND_RT_VISIBLE_DEVICES",)
    variable_prefixes = ("ASCEND_", "HCCL_")
    status_commands = ("npu-smi info", "npu-smi info -t topo")
    limits = _CAUTIOUS
    out_of_memory_signs = ("NPU out of memory",)
    runs_fla = True


class Cambricon(Accelerator):
    """Cambricon's MLUs."""

    name = device_type = "mlu"
    backend = "cncl"
    plugins = ("torch_mlu",)
    visibility_variables = ("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES")
    variable_prefixes = ("CNCL_",)
    status_commands = ("cnmon",)
    limits = _CAUTIOUS
    out_of_memory_signs = ("MLU out of memory",)
    runs_fla = True


class MooreThreads(Accelerator):
    """Moore Threads' GPUs."""

    name = device_type = "musa"
    backend = "mccl"
    plugins = ("torch_musa",)
    visibility_variables = ("MUSA_VISIBLE_DEVICES",)
    variable_prefixes = ("MUSA_", "MCCL_")
    status_commands = ("mthreads-gmi",)
    replaces_fsdp = True
    limits = _CAUTIOUS
    out_of_memory_signs = ("MUSA out of memory",)


class Gaudi(Accelerator):
    """Intel's Gaudi accelerators."""

    name = device_type = "hpu"
    backend = "hccl"
    plugins = ("habana_frameworks.torch", "habana_frameworks.torch.core", "habana_frameworks.torch.distributed.hccl")
    visibility_variables = ("HABANA_VISIBLE_MODULES", _MODULE_ID)
    variable_prefixes = ("HABANA_", "HCCL_", "PT_HPU_")
    status_commands = ("hl-smi",)
    limits = Limits(no_float64=True, no_int64_collectives=True, no_average_collective=True, fixed_shapes=True)
    fastest_micro_tokens = 4096  # Masked attention grows with the square of the row.
    out_of_memory_signs = ("PT_DEVMEM Allocation failed",)
    _own_choice: ClassVar[str | None] = None

    def count(self) -> int:
        if self._user_has_chosen():
            return min(super().count(), 1)
        visible = self._visible_modules()
        return super().count() if visible is None else min(super().count(), len(visible))

    def select(self, local_rank: int, local_size: int) -> torch.device:
        """Set HLS_MODULE_ID, unless the user has. A process takes that card, or any free one, as its device 0."""
        index = self.index_for(local_rank, local_size)
        visible = self._visible_modules()
        if (visible or local_size > 1) and not self._user_has_chosen():
            os.environ[_MODULE_ID] = Gaudi._own_choice = visible[index] if visible else str(index)
        return torch.device(self.device_type, 0)

    def _user_has_chosen(self) -> bool:
        return os.environ.get(_MODULE_ID) not in (None, self._own_choice)

    def _visible_modules(self) -> list[str] | None:
        listed = os.environ.get("HABANA_VISIBLE_MODULES")
        return None if listed is None else [module.strip() for module in listed.split(",") if module.strip()]

    def use_in_thread(self, device: torch.device) -> None:
        """No-op: a process has only one card."""

    def end_step(self) -> None:
        if os.environ.get("PT_HPU_LAZY_MODE") != "0":
            import_module("habana_frameworks.torch.core").mark_step()

    def read_memory(self) -> Memory:
        """The pool's figures. The whole pool counts as reserved, and what is free is a part of it."""
        return Memory(self.module.memory_allocated(), self.module.max_memory_allocated(), self.module.mem_get_info()[0])

    def enforce_cap(self, limit: int) -> None:
        """No-op: the pool's size is fixed when the card is opened."""

    def release_memory(self) -> None:
        """No-op: there is no cache to empty."""

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16")


class Apple(Accelerator):
    """The GPU of Apple silicon."""

    name = device_type = "mps"
    backend = "gloo"
    limits = Limits(no_float64=True, host_staged_collectives=True, fixed_shapes=True)
    fastest_micro_tokens = 2048
    out_of_memory_signs = ("MPS backend out of memory", "Invalid buffer size")
    _peak = 0

    def select(self, local_rank: int, local_size: int) -> torch.device:
        return torch.device(self.device_type, self.index_for(local_rank, local_size))

    def chip(self) -> str:
        return torch.backends.mps.get_name()

    def tune(self) -> None:
        """Cap memory. By default it swaps long before it raises, and a smaller micro-batch is faster than that."""
        self.enforce_cap(self._cap or self.module.recommended_max_memory())

    def read_memory(self) -> Memory:
        """Unified memory. torch keeps no peak, so the peak is the most that the driver held when asked."""
        used, held = self.module.current_allocated_memory(), self.module.driver_allocated_memory()
        self._peak = max(self._peak, held)
        ceiling = min(self.module.recommended_max_memory(), held + host_memory.free_bytes())
        return Memory(used, self._peak, ceiling - used)

    def enforce_cap(self, limit: int) -> None:
        self.module.set_per_process_memory_fraction(min(1.0, limit / self.module.recommended_max_memory()))

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "fp16") if torch.backends.mps.is_macos_or_newer(14, 0) else ("fp32", "fp16")

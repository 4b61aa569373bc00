"""The devices that torch calls `cuda`: NVIDIA's, AMD's and Kunlun's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from instep.devices.contract import Accelerator, Finding, Limits, Precision, is_installed
from instep.devices.cuda.attention import FastestAttention
from instep.devices.cuda.decoding import CudaDecoding
from instep.devices.cuda.links import nccl_hazards
from instep.devices.gpu.adamw import TritonAdamW
from instep.devices.gpu.layers import gpu_layers
from instep.devices.ops.adamw import AdamWKernels
from instep.devices.ops.attention import Attention, Packing
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.host_link import HostLink, StreamedHostLink
from instep.devices.ops.layers import LayerKernels
from instep.notices import notice

DEVICE_FILES = Path("/dev")


class Kunlun(Accelerator):
    """Kunlun's XPUs. Their plug-in puts its kernels behind `cuda` and BKCL behind `nccl`, so CUDA's paths are off."""

    name = "kunlun"
    device_type = "cuda"
    backend = "nccl"
    plugins = ("torch_xmlir",)
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    variable_prefixes = ("XPU_", "BKCL_")
    limits = Limits(no_float64=True, no_average_collective=True)
    out_of_memory_signs = ("out of memory",)


class Cuda(Accelerator):
    """NVIDIA's GPUs."""

    name = "cuda"
    device_type = "cuda"
    backend = "nccl"
    visibility_variables: tuple[str, ...] = ("CUDA_VISIBLE_DEVICES",)
    variable_prefixes: tuple[str, ...] = ("CUDA_", "NVIDIA_VISIBLE_", "NCCL_", "CUBLAS_")
    status_commands = (
        "nvidia-smi --query-gpu=index,name,driver_version,memory.total,memory.used,pci.bus_id --format=csv",
        "nvidia-smi topo -m",
    )
    kernel_packages = ("flash-attn", "flash-attn-3", "flash-attn-4")
    # The libraries' own workspaces are allocated outside torch's allocator.
    out_of_memory_signs = ("CUDA error: out of memory", "HIP error: out of memory", "STATUS_ALLOC_FAILED")
    runs_fla = True

    def detect(self) -> Finding:
        if is_installed(Kunlun.plugins[0]):
            return Finding("absent", f"{Kunlun.plugins[0]} is installed, so what torch calls cuda is --device kunlun")
        if not torch.backends.cuda.is_built() and (file := _nvidia_file()):
            notice(f"This machine has an NVIDIA GPU ({file}), but torch {torch.__version__} is built without CUDA.")
        return super().detect()

    def evidence(self) -> str | None:
        """The GPU's device file. torch's usual build has CUDA, so only the hardware counts."""
        file = _nvidia_file()
        return f"{file} exists" if file and torch.backends.cuda.is_built() else None

    def tune(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new shape, and rows' shapes all differ.

    def library_versions(self) -> dict[str, str]:
        versions = {"CUDA": torch.version.cuda, "HIP": torch.version.hip}
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return {name: version for name, version in versions.items() if version}

    def link_hazards(self, local_size: int) -> list[str]:
        return nccl_hazards(local_size, self.count())

    def send(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy through pinned memory, which torch keeps until it is read. A pageable copy would wait for the GPU."""
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def host_link(self, device: torch.device) -> HostLink:
        return StreamedHostLink(device, self.module)

    def out_of_memory_error(self) -> BaseException:
        return torch.OutOfMemoryError("CUDA out of memory (injected)")

    def precisions(self) -> tuple[Precision, ...]:
        native = self.module.is_bf16_supported(including_emulation=False)
        return ("fp32", "bf16", "fp16") if native else ("fp32", "fp16")

    def has_fused_optimizer(self) -> bool:
        return True

    def adamw_kernels(self, device: torch.device) -> AdamWKernels:
        if device.type == "cpu":
            return super().adamw_kernels(device)
        return TritonAdamW(partial(self.send, device=device), fused=True)

    @contextmanager
    def matrix_route(self, precision: Precision) -> Iterator[None]:
        """TF32 under mixed precision only. It keeps ten bits, as fp16 does, and fp32 must stay equal to the CPU's."""
        # The older switches, because setting the newer ones makes torch refuse models that read the older.
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        try:
            before = (torch.get_float32_matmul_precision(), cudnn.allow_tf32)
        except RuntimeError:  # the user has set the newer ones, and that choice stands
            before = None
        if before is not None:
            matmul.allow_tf32 = cudnn.allow_tf32 = precision != "fp32"
        try:
            yield
        finally:
            if before is not None:
                torch.set_float32_matmul_precision(before[0])
                cudnn.allow_tf32 = before[1]

    def attention(self, packing: Packing, device: torch.device) -> Attention:
        return FastestAttention(packing, device, partial(self.send, device=device), super().attention(packing, device))

    def layer_kernels(self) -> LayerKernels:
        return gpu_layers(self)

    def decoding(self) -> Decoding:
        return CudaDecoding()


class Rocm(Cuda):
    """AMD's GPUs."""

    name = "rocm"
    visibility_variables = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    variable_prefixes = ("HIP_", "HSA_", "NCCL_", "RCCL_")
    status_commands = ("rocm-smi --showdriverversion --showproductname", "rocm-smi --showtopo")

    def detect(self) -> Finding:
        return super().detect() if torch.version.hip else Finding("absent", "this torch is not built for ROCm")

    def evidence(self) -> str | None:
        return "this torch is built for ROCm"


def _nvidia_file() -> Path | None:
    return min(DEVICE_FILES.glob("nvidia[0-9]*"), default=None)

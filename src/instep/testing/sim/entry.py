"""The simulated device's entry, which registers through the entry point as a vendor's would."""

from functools import partial

import torch

from instep.devices.contract import Accelerator, Finding, Limits, Memory, Precision
from instep.devices.gpu.adamw import TritonAdamW
from instep.devices.gpu.decoding import TritonDecoding
from instep.devices.ops.adamw import AdamWKernels
from instep.devices.ops.attention import Attention, Packing
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.host_link import HostLink
from instep.devices.ops.layers import LayerKernels
from instep.testing.sim import in_flight
from instep.testing.sim.hardware import SimulatedOutOfMemory, hardware

BACKEND = "simccl"


class _LateLink(HostLink):
    """A side stream at its slowest: nothing is copied before `wait`, so code that forgets to wait reads old values."""

    non_blocking = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._queued: list[tuple[torch.Tensor, torch.Tensor]] = []

    def copy(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        self._queued += zip(sources, targets, strict=True)

    def wait(self) -> None:
        queued, self._queued = self._queued, []
        for source, target in queued:
            target.copy_(source, non_blocking=True)


class Simulated(Accelerator):
    """The accelerator `sim`, whose memory and limits are those of `hardware()`."""

    name = device_type = "sim"
    automatic = False
    fastest_micro_tokens = 1024
    bulk_message_bytes = 4096

    @property
    def limits(self) -> Limits:  # type: ignore[override]
        return hardware().limits

    @property
    def backend(self) -> str:  # type: ignore[override]
        return "gloo" if self.limits.host_staged_collectives else BACKEND

    def detect(self) -> Finding:
        from instep.testing.sim.plugin import install

        hardware()
        install(self.device_type, BACKEND)
        return Finding("found", f"{self.count()} simulated devices")

    def count(self) -> int:
        return 8

    def default_processes(self) -> int:
        return 1

    def select(self, local_rank: int, local_size: int) -> torch.device:
        self.index_for(local_rank, local_size)
        return torch.device(self.device_type, 0)  # Each process sees only its own.

    def chip(self) -> str:
        return "simulated accelerator"

    def synchronize(self) -> None:
        self.module.synchronize()

    def abort_collectives(self, group: "torch.distributed.ProcessGroup") -> None:
        in_flight.abort(group)

    def send(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device, non_blocking=True)

    def host_link(self, device: torch.device) -> HostLink:
        return _LateLink(device)

    def memory(self) -> Memory:
        device = hardware()
        return Memory(device.used, device.peak, max(0, device.capacity - device.used))

    def cap_memory(self, limit: int) -> None:
        hardware().capacity = min(hardware().capacity, limit)

    def release_memory(self) -> None:
        pass

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, SimulatedOutOfMemory)

    def out_of_memory_error(self) -> BaseException:
        return SimulatedOutOfMemory("The simulated device has no room (injected).")

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "fp16")

    def fastest_precision(self) -> Precision:
        return "fp32"

    def attention(self, packing: Packing, device: torch.device) -> Attention:
        if not _runs_triton():
            return super().attention(packing, device)
        from instep.testing.sim.as_gpu import TritonAttention

        return TritonAttention(packing, partial(self.send, device=device))

    def layer_kernels(self) -> LayerKernels:
        if not _runs_triton():
            return super().layer_kernels()
        from instep.testing.sim.as_gpu import layers

        return layers(torch.device(self.device_type, 0))

    def decoding(self) -> Decoding:
        return TritonDecoding() if _runs_triton() else super().decoding()

    def adamw_kernels(self, device: torch.device) -> AdamWKernels:
        if device.type == "cpu" or not _runs_triton():
            return super().adamw_kernels(device)
        return TritonAdamW(partial(self.send, device=device), fused=self.has_fused_optimizer())


def _runs_triton() -> bool:
    if hardware().triton:
        from instep.testing.sim.interpreter import accept_launches

        accept_launches()
    return hardware().triton

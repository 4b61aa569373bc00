"""The simulated device's memory: its tensors live in host memory, each with a CPU view of the same bytes."""

from typing import Any

import torch

from instep.testing.sim import internals
from instep.testing.sim.hardware import hardware
from instep.testing.sim.internals import device_type

_SET = torch.ops.aten.set_.source_Storage_storage_offset


class _Allocation:
    """Host memory that counts as the device's, and stays alive, for as long as a device storage points at it."""

    size = 0

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host, self.device = host, hardware()
        self.device.allocate(host.nbytes())
        self.size = host.nbytes()

    def __del__(self) -> None:
        self.device.used -= self.size

    def resize(self, size: int) -> None:
        """Free the memory or take it back, as FSDP2 does with a weight. What is read in between is NaN."""
        if size not in (0, self.host.nbytes()):
            raise RuntimeError("The simulated device can only empty a storage, and give it its size back.")
        self.device.allocate(size - self.size)
        self.size = size
        self.host.fill_(0xFF)  # type: ignore[attr-defined]

    def clone(self) -> torch.UntypedStorage:
        return device_storage(self.host.clone())

    def cpu(self) -> torch.UntypedStorage:
        self.device.synchronize()
        return self.host.clone()


def device_storage(host: torch.UntypedStorage) -> torch.UntypedStorage:
    allocation = _Allocation(host)
    storage = internals.storage_at(host.data_ptr(), host.nbytes(), torch.device(device_type(), 0))
    # To copy or save a storage, torch would ask the device's allocator, and one can't be written in Python.
    storage.allocation, storage.clone, storage.cpu = allocation, allocation.clone, allocation.cpu
    storage.resize_, storage.size = allocation.resize, lambda: allocation.size
    return storage


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The CPU tensor over a device tensor's bytes."""
    storage: Any = tensor.untyped_storage()
    host_view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host_view.set_(storage.allocation.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host_view.conj() if tensor.is_conj() else host_view


def on_device(host_view: torch.Tensor) -> torch.Tensor:
    """A new device tensor over a CPU tensor's bytes."""
    return _set_storage(internals.blank_tensor(host_view.dtype), device_storage(host_view.untyped_storage()), host_view)


def sync_layout(tensor: torch.Tensor, host_view: torch.Tensor) -> torch.Tensor:
    """Catch up with an in-place operator, which may have reshaped the host view or moved it to larger memory."""
    storage: Any = tensor.untyped_storage()
    host = host_view.untyped_storage()
    if host is not storage.allocation.host or host.nbytes() != storage.nbytes():
        return _set_storage(tensor, device_storage(host), host_view)
    return tensor if _layout(tensor) == _layout(host_view) else _set_storage(tensor, storage, host_view)


def _layout(tensor: torch.Tensor) -> tuple:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, host_view: torch.Tensor) -> torch.Tensor:
    return internals.call_cpu_kernel(_SET, tensor, storage, *_layout(host_view))

"""Device tensors that live in host memory: each has a CPU twin over the same bytes."""

from typing import Any

import torch

from instep.testing.sim import internals
from instep.testing.sim.hardware import hardware
from instep.testing.sim.internals import device_type

_SET = torch.ops.aten.set_.source_Storage_storage_offset


class _Block:
    """Keeps host memory alive, and counted as the device's, for as long as a device storage points at it."""

    size = 0

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host, self.device = host, hardware()
        self.device.allocate(host.nbytes())
        self.size = host.nbytes()

    def __del__(self) -> None:
        self.device.used -= self.size

    def resize(self, size: int) -> None:
        """As FSDP2 frees a weight and takes it back. What is read in between is NaN."""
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
    block = _Block(host)
    storage = internals.storage_at(host.data_ptr(), host.nbytes(), torch.device(device_type(), 0))
    # To copy or save a storage, torch would ask the device's allocator, and one can't be written in Python.
    storage.block, storage.clone, storage.cpu = block, block.clone, block.cpu
    storage.resize_, storage.size = block.resize, lambda: block.size
    return storage


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The CPU tensor over a device tensor's bytes."""
    storage: Any = tensor.untyped_storage()
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    twin.set_(storage.block.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.conj() if tensor.is_conj() else twin


def on_device(twin: torch.Tensor) -> torch.Tensor:
    """A new device tensor over a CPU tensor's bytes."""
    return _lay(internals.blank_tensor(twin.dtype), device_storage(twin.untyped_storage()), twin)


def follow(tensor: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Catch up with an in-place operator, which may have reshaped the twin or moved it to larger memory."""
    storage: Any = tensor.untyped_storage()
    host = twin.untyped_storage()
    if host is not storage.block.host or host.nbytes() != storage.nbytes():
        return _lay(tensor, device_storage(host), twin)
    return tensor if _layout(tensor) == _layout(twin) else _lay(tensor, storage, twin)


def _layout(tensor: torch.Tensor) -> tuple:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _lay(tensor: torch.Tensor, storage: torch.UntypedStorage, twin: torch.Tensor) -> torch.Tensor:
    return internals.call_cpu_kernel(_SET, tensor, storage, *_layout(twin))

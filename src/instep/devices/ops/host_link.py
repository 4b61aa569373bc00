"""Copies of contiguous tensors to the host and back, for the activations and weights that wait there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# torch rounds each pinned block up to a power of two, which could double what a whole tensor takes.
_PIECE_BYTES = 2**26


class HostCopy(NamedTuple):
    """A tensor's elements on the host, in order."""

    pieces: list[Tensor]
    shape: torch.Size


class HostLink:
    """Plain copies, which work on any device. Until `wait`, keep the tensors of a copy alive and read no result."""

    non_blocking = False
    """Whether copies from and to `empty_on_host` may be queued in a stream, with `non_blocking=True`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty_on_host(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu")

    def copy(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        """Copy in either direction. The host may read a target only after `wait` and a synchronisation."""
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)

    def to_host(self, tensor: Tensor) -> HostCopy:
        return HostCopy([tensor.to("cpu")], tensor.shape)

    def to_device(self, copy: HostCopy) -> Tensor:
        return copy.pieces[0].to(self._device)

    def wait(self) -> None:
        """Make the device's later work wait for all copies so far."""


class StreamedHostLink(HostLink):
    """Copies through pinned memory on a side stream, beside the computation. The host never waits for them."""

    non_blocking = True

    def __init__(self, device: torch.device, module: Any) -> None:
        """`module` is the device's, such as `torch.cuda`."""
        super().__init__(device)
        self._module = module
        self._stream = module.Stream(device)

    def empty_on_host(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def to_host(self, tensor: Tensor) -> HostCopy:
        sources = _pieces(tensor)
        pieces = [self.empty_on_host(len(source), source.dtype) for source in sources]
        self.copy(sources, pieces)
        return HostCopy(pieces, tensor.shape)

    def to_device(self, copy: HostCopy) -> Tensor:
        # Allocated for the computing stream, which uses and frees it.
        tensor = torch.empty(copy.shape, dtype=copy.pieces[0].dtype, device=self._device)
        self.copy(copy.pieces, _pieces(tensor))
        return tensor

    def wait(self) -> None:
        self._module.current_stream(self._device).wait_stream(self._stream)

    def copy(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        # Queued work may still write the source, or use the memory that the target has been given.
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)


def _pieces(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(_PIECE_BYTES // tensor.element_size()))

"""Decoding on CUDA and ROCm: Triton's kernels inside CUDA graphs, and tokens that are read one step late."""

from collections import deque

import torch
from torch import Tensor

from instep.devices.cuda.graphs import GraphDecoding
from instep.devices.gpu.decoding import TritonDecoding
from instep.devices.ops.decoding import Readback


class _LateReadback(Readback):
    """Copies each result as soon as it exists. The newest is never due, so the GPU has work while the host waits."""

    def __init__(self) -> None:
        self._copies: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def put(self, result: Tensor) -> None:
        copy, copied = result.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._copies.append((copy, copied))

    def take(self, *, everything: bool) -> list[Tensor]:
        due = [self._copies.popleft() for _ in range(len(self._copies) - (not everything))]
        if due:
            due[-1][1].synchronize()
        return [copy for copy, _ in due]


class CudaDecoding(TritonDecoding, GraphDecoding):
    """The kernels for decode steps on NVIDIA's and AMD's GPUs."""

    def readback(self) -> Readback:
        return _LateReadback()

"""A short causal convolution, with a filter for each channel, over the sequences of a packed row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from instep.devices.ops.attention import Packing, Send
from instep.lm.recurrent.waves import predecessors


class Windows:
    """For some tokens of a packed row, the last `width` of their sequences, with zeros before a sequence's start."""

    def __init__(self, packing: Packing, tokens: np.ndarray, width: int, send: Send) -> None:
        before, columns = predecessors(packing), [tokens]
        for _ in range(width - 1):
            columns.insert(0, before[columns[0]])
        places = np.stack(columns, 1)
        self._places = send(torch.from_numpy(np.where(places < 0, tokens[:, None], places).ravel()))
        self._real = send(torch.from_numpy(places[..., None] >= 0))

    def __call__(self, x: Tensor) -> Tensor:
        """From (row's tokens, channels) to (these tokens, width, channels)."""
        return x.index_select(0, self._places).unflatten(0, self._real.shape[:2]) * self._real


class RowConvolution:
    """Convolves along the whole row, and then redoes the first tokens of each segment, which saw its neighbour's."""

    def __init__(self, packing: Packing, width: int, send: Send) -> None:
        within = np.arange(packing.bounds[-1]) - np.repeat(packing.bounds[:-1], packing.lengths)
        first = np.flatnonzero(within < width - 1)
        self._first, self._windows = send(torch.from_numpy(first)), Windows(packing, first, width, send)

    def __call__(self, x: Tensor, taps: Tensor) -> Tensor:
        """x: (tokens, channels). taps: (width, channels), the last of them for the token itself."""
        return _AlongRow.apply(x, taps).index_copy_(0, self._first, (self._windows(x) * taps).sum(1))


class _AlongRow(torch.autograd.Function):
    """The convolution as sums of shifted rows. torch's own wants the channels first, and prepares each new shape."""

    @staticmethod
    def forward(context: Any, x: Tensor, taps: Tensor) -> Tensor:
        context.save_for_backward(x, taps)
        output = x * taps[-1]
        for lag in range(1, len(taps)):
            output[lag:].addcmul_(x[:-lag], taps[-1 - lag])
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        x, taps = context.saved_tensors
        by_x = upstream * taps[-1]
        for lag in range(1, len(taps)):
            by_x[:-lag].addcmul_(upstream[lag:], taps[-1 - lag])
        if not context.needs_input_grad[1]:
            return by_x, None
        by_lag = [(upstream[lag:] * x[: max(0, len(x) - lag)]).sum(0) for lag in range(len(taps))]
        return by_x, torch.stack(by_lag[::-1])

"""The recurrent states of a hybrid model's running replies, and the `Recurrence`s that fill and advance them."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import Send
from instep.lm.recurrent.convolution import Windows
from instep.lm.recurrent.row import RowRecurrence, ScanKernel
from instep.lm.recurrent.scan import Scan, step
from instep.lm.recurrent.waves import FinalStates


class StateCache:
    """A tensor for each convolution and scan, with a row for each running reply.

    The replies hold the first rows without gaps, so a decode step updates those in place and gathers nothing.
    Layers are identified by the order of their calls, and made when they are first seen.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.layers: list[Tensor] = []
        self._size = 0
        self._rows: dict[Hashable, int] = {}

    @property
    def bytes_per_reply(self) -> int:
        return sum(layer.shape[1:].numel() * layer.itemsize for layer in self.layers)

    def arrange(self, owners: Sequence[Hashable]) -> np.ndarray:
        """Each owner's row. Those that are not named lose theirs, and those beyond the end move into the gaps."""
        rows = np.array([self._rows.get(owner, -1) for owner in owners])
        is_homeless = (rows < 0) | (rows >= len(rows))
        old, new = rows[is_homeless], np.setdiff1d(np.arange(len(rows)), rows)
        if (old >= 0).any():
            sources, targets = self._send(torch.from_numpy(np.stack([old, new])[:, old >= 0].copy()))
            for layer in self.layers:
                layer.index_copy_(0, targets, layer.index_select(0, sources))
        rows[is_homeless] = new
        self._rows = dict(zip(owners, rows.tolist(), strict=True))
        return rows

    def reserve(self, rows: int) -> None:
        if rows > self._size:
            for index, layer in enumerate(self.layers):
                self.layers[index] = F.pad(layer, (0, 0) * (layer.dim() - 1) + (0, rows - len(layer)))
            self._size = rows

    def store(self, index: int, rows: Tensor, states: Tensor) -> None:
        if index == len(self.layers):
            self.layers.append(states.new_zeros(self._size, *states.shape[1:]))
        self.layers[index].index_copy_(0, rows, states)

    def release(self) -> None:
        self.layers = [layer.new_zeros(0, *layer.shape[1:]) for layer in self.layers]
        self._size, self._rows = 0, {}


class PrefillRecurrence:
    """Training's recurrence on a packed row of prompts, which also gives each reply a copy of its prompt's states."""

    def __init__(self, row: RowRecurrence, states: StateCache, last_tokens: np.ndarray, rows: np.ndarray) -> None:
        """The states after the packed row's token `last_tokens[i]` are stored in `rows[i]`."""
        self._row, self._states, self._rows = row, states, row.send(torch.from_numpy(rows))
        self._layer_numbers = count()
        self._windows = cache(partial(Windows, row.packing, last_tokens, send=row.send))
        self._last_tokens = last_tokens
        self._finals: dict[ScanKernel, FinalStates] = {}

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        self._states.store(next(self._layer_numbers), self._rows, self._windows(len(taps))(x)[:, 1:])
        return self._row.convolve(x, taps)

    def scan(self, scan: Scan) -> Tensor:
        kernel = self._row.kernel_for(scan)
        if kernel not in self._finals:
            self._finals[kernel] = FinalStates(kernel.waves, self._last_tokens, self._row.send)
        output = kernel(scan, final := self._finals[kernel])
        self._states.store(next(self._layer_numbers), self._rows, final.take())
        return output


class DecodeRecurrence:
    """The recurrence for a decode step, whose packed row holds one new token for each of the first rows of states."""

    def __init__(self, states: StateCache, advance: Tensor | None = None) -> None:
        """advance: a boolean. If it is false, the states stay as they are."""
        self._layers, self._advance = iter(states.layers), advance

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        earlier = next(self._layers)[: len(x)]
        window = torch.cat([earlier, x[:, None]], 1)
        earlier.copy_(window[:, 1:] if self._advance is None else window[:, 1:].where(self._advance, earlier))
        return (window * taps).sum(1)

    def scan(self, scan: Scan) -> Tensor:
        return step(scan, next(self._layers)[: len(scan.key)], self._advance)

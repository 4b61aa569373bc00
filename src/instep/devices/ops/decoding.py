"""What a device does for decode steps, which hold one new token for each of many rows."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import Send
from instep.devices.ops.drawing import draw
from instep.devices.ops.paged_attention import PagedLayer

_RESULTS_PER_WAIT = 8


class Readback:
    """A queue of results on their way to the host, which reads several at once so that it seldom waits."""

    def __init__(self) -> None:
        self._queued: list[Tensor] = []

    def put(self, result: Tensor) -> None:
        self._queued.append(result)

    def take(self, *, everything: bool) -> list[Tensor]:
        """The oldest results, on the host: those that are due, or all."""
        queued = self._queued
        if not queued or not (everything or queued[0].is_cpu or len(queued) >= _RESULTS_PER_WAIT):
            return []
        self._queued = []
        # Always as many, since a device may compile each new shape.
        whole = torch.cat(queued + queued[-1:] * (_RESULTS_PER_WAIT - len(queued))).cpu()
        sizes = [len(result) for result in queued]
        return list(whole[: sum(sizes)].split(sizes))


class Decoding:
    """A device's kernels for decode steps. These defaults work on any device."""

    replays = False
    """Whether `replay` gains anything, so that decode steps should keep their shapes."""

    def cache_layer(self, query: Tensor, key: Tensor, value: Tensor) -> PagedLayer:
        """An empty layer of the KV cache, for heads like these."""
        return PagedLayer(key, value)

    def draw(self, logits: Tensor, scores: Tensor, draws: np.ndarray, send: Send) -> Tensor:
        """See `drawing.draw`."""
        return draw(logits, scores, draws, send)

    def readback(self) -> Readback:
        return Readback()

    def replay(
        self, run: Callable[..., Tensor], depends_on: Hashable, *inputs: Tensor, idle: Sequence[Tensor] = ()
    ) -> Tensor:
        """`run(*inputs)`, perhaps from a recording for inputs of these shapes. The result lasts until the next call.

        Besides its inputs, `run` may depend only on what `depends_on` describes, such as the addresses of weights.
        If running it twice differs from running it once, `idle` are inputs with which it changes nothing.
        """
        return run(*inputs)

    def rest(self) -> None:
        """Decoding is over for now, and its memory is wanted for other work."""

"""The KV cache, and the attention wrappers that fill it in prefill and read it in decode."""

from itertools import count
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import Attention
from instep.devices.ops.decoding import CachedAttention, Decoding


class KVCache:
    """The keys and values of the running replies, with one slot for each.

    Layers are identified by the order of their calls, and allocated when they are first seen.
    """

    def __init__(self, slots: int, kernels: Decoding) -> None:
        self.slots, self.length = slots, 0
        self._kernels = kernels
        self._layers: list[list[Tensor]] = []
        """For each layer its keys and its values, as (slots, heads, length, head size)."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """That layer's keys and values. The new `key` and `value` give only their shape, dtype and device.

        A layer starts as zeros, because a mask does not hide a NaN.
        """
        if index == len(self._layers):
            shapes = [(self.slots, new.shape[1], self.length, new.shape[3]) for new in (key, value)]
            self._layers.append([value.new_zeros(shape, dtype=self._kernels.cache_dtype(value)) for shape in shapes])
        return self._layers[index]

    def grow(self, length: int) -> None:
        for pair in self._layers:
            pair[:] = [F.pad(stored, (0, 0, 0, length - self.length)) for stored in pair]
        self.length = length

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens of one slot to another."""
        for pair in self._layers:
            for stored in pair:
                stored[target, :, :length] = stored[source, :, :length]

    def bytes_per_token(self) -> int:
        return sum(stored.nbytes for pair in self._layers for stored in pair) // (self.slots * self.length)


class PrefillAttention:
    """Attention for a prefill: training's kernel on a packed row of prompts, which also fills the KV cache."""

    def __init__(self, kernel: Attention, cache: KVCache, places: Tensor, slots: Tensor, positions: Tensor) -> None:
        """The token at `places[i]` of the packed row is stored at `positions[i]` of slot `slots[i]`."""
        self._kernel, self._cache = kernel, cache
        self._layer_numbers = count()
        self._places, self._slots, self._positions = places, slots, positions

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        for stored, new in zip(self._cache.layer(next(self._layer_numbers), key, value), (key, value), strict=True):
            tokens = new[0].transpose(0, 1).index_select(0, self._places).to(stored.dtype)
            stored.transpose(1, 2).index_put_((self._slots, self._positions), tokens)
        return self._kernel(query, key, value, **options)


class DecodeAttention:
    """Attention for a decode step, whose packed row holds one new token for each of the first slots."""

    def __init__(self, kernel: CachedAttention, cache: KVCache) -> None:
        self._kernel, self._cache = kernel, cache
        self._layer_numbers = count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        keys, values = self._cache.layer(next(self._layer_numbers), key, value)
        return self._kernel(query, key, value, keys, values, **options)

"""The keys and values of the rows in hand, and the two attention kernels that fill and read them."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import Attention
from instep.devices.ops.decoding import CachedAttention, Decoding


class Cache:
    """A slot for each row. Layers are known by the order of their calls, and made when they are first seen."""

    def __init__(self, slots: int, kernels: Decoding) -> None:
        self.slots, self.length, self._kernels = slots, 0, kernels
        self._layers: list[list[Tensor]] = []
        """For each layer its keys and its values, as (slots, heads, length, width)."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if index == len(self._layers):
            # Zeros, because a mask does not hide a NaN.
            shapes = [(self.slots, new.shape[1], self.length, new.shape[3]) for new in (key, value)]
            self._layers.append([value.new_zeros(shape, dtype=self._kernels.cache_dtype(value)) for shape in shapes])
        return self._layers[index]

    def grow(self, length: int) -> None:
        for pair in self._layers:
            pair[:] = [F.pad(stored, (0, 0, 0, length - self.length)) for stored in pair]
        self.length = length

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each move is a slot, the slot that it goes to, and how many tokens it holds."""
        for source, target, length in moves:
            for stored in (stored for pair in self._layers for stored in pair):
                stored[target, :, :length] = stored[source, :, :length]

    def bytes_per_token(self) -> int:
        return sum(stored.nbytes for pair in self._layers for stored in pair) // (self.slots * self.length)


class PromptAttention:
    """Training's kernel over a packed row of prompts, which also stores each prompt in the slots of all its rows."""

    def __init__(self, kernel: Attention, cache: Cache, places: Tensor, slots: Tensor, positions: Tensor) -> None:
        """The token at each of `places` in the row goes to that position of that slot."""
        self._kernel, self._cache, self._calls = kernel, cache, 0
        self._places, self._slots, self._positions = places, slots, positions

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        for stored, new in zip(self._cache.layer(self._calls, key, value), (key, value), strict=True):
            tokens = new[0].transpose(0, 1).index_select(0, self._places).to(stored.dtype)
            stored.transpose(1, 2).index_put_((self._slots, self._positions), tokens)
        self._calls += 1
        return self._kernel(query, key, value, scale=scale, window=window, soft_cap=soft_cap)


class TokenAttention:
    """The packed row holds one new token for each of the first slots."""

    def __init__(self, kernel: CachedAttention, cache: Cache) -> None:
        self._kernel, self._cache, self._calls = kernel, cache, 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        keys, values = self._cache.layer(self._calls, key, value)
        self._calls += 1
        return self._kernel(query, key, value, keys, values, scale=scale, window=window, soft_cap=soft_cap)

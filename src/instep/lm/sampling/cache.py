"""The keys and values of the rows in hand, and the two attention kernels that fill and read them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.attention import Attention


class Cache:
    """A slot for each row. Layers are known by the order of their calls, and made when they are first seen."""

    def __init__(self, slots: int) -> None:
        self.slots, self.length = slots, 0
        self._layers: list[list[Tensor]] = []
        """For each layer its keys and its values, as (slots, heads, length, width)."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if index == len(self._layers):
            # Zeros, because a mask does not hide a NaN.
            shapes = [(self.slots, new.shape[1], self.length, new.shape[3]) for new in (key, value)]
            self._layers.append([value.new_zeros(shape) for shape in shapes])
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
    """The packed row holds one new token for each of the first slots. All attend in one call."""

    def __init__(self, cache: Cache, positions: Tensor, span: int) -> None:
        """`span` covers the longest row."""
        self._cache, self._span, self._calls = cache, span, 0
        self._places = positions.view(-1, 1, 1, 1)
        self._distance = self._places - torch.arange(span, device=positions.device)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        _, heads, rows, width = query.shape
        keys, values = (
            self._store(stored[:rows, :, : self._span], new)
            for stored, new in zip(self._cache.layer(self._calls, key, value), (key, value), strict=True)
        )
        self._calls += 1
        # The heads that share keys stand where a row's queries would, so each key is read once.
        queries = query.transpose(0, 2).reshape(rows, key.shape[1], -1, width).to(values.dtype)
        mask = self._mask(window, values.dtype)
        if soft_cap is None:
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            scores = torch.tanh(queries @ keys.transpose(2, 3) * (scale / soft_cap)) * soft_cap + mask
            output = scores.softmax(dim=-1, dtype=torch.float32).to(values.dtype) @ values
        return output.reshape(1, rows, heads, -1)

    def _store(self, stored: Tensor, new: Tensor) -> Tensor:
        new = new.transpose(0, 2).to(stored.dtype)
        return stored.scatter_(2, self._places.expand(new.shape), new)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            hidden = self._distance < 0 if window is None else (self._distance < 0) | (self._distance >= window)
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, float("-inf"))
        return self._masks[window]

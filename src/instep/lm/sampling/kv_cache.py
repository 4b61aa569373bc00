"""The paged KV cache, and the attention wrappers that fill it in prefill and read it in decode."""

import heapq
from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import Any

from torch import Tensor

from instep.devices.ops.decoding import Decoding
from instep.devices.ops.paged_attention import PAGE, PagedLayer, PageTable
from instep.lm.forward.attention import ModelAttention


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class KVCache:
    """A pool of pages, each with the keys and values of `PAGE` tokens in every layer. Replies may share full pages.

    Layers are identified by the order of their calls, and made when they are first seen. Page 0 is for padding.
    """

    def __init__(self, kernels: Decoding) -> None:
        self._kernels = kernels
        self.layers: list[PagedLayer] = []
        self.size = 0
        """In pages."""
        self._holders: Counter[int] = Counter()
        self._free: list[int] = []
        """A heap, so that a prompt's pages tend to lie side by side."""

    @property
    def used(self) -> int:
        return 1 + len(self._holders)

    def layer(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> PagedLayer:
        """That layer. The heads give only their shape, dtype and device."""
        if index == len(self.layers):
            self.layers.append(self._kernels.cache_layer(query, key, value))
            self.layers[index].resize(self.size)
        return self.layers[index]

    def grow(self, size: int) -> None:
        for layer in self.layers:
            layer.resize(size)
        self._free += range(max(1, self.size), size)
        self.size = size

    def release(self) -> None:
        """Forget all pages, and give their memory back."""
        self._holders.clear()
        self._free.clear()
        self.grow(0)

    def take(self) -> int:
        """A free page, which then has one holder."""
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        self._holders.update(pages)

    def free(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                heapq.heappush(self._free, page)


class PrefillAttention:
    """Attention for a prefill: training's kernel on a packed row of prompts, which also fills the KV cache."""

    def __init__(self, kernel: ModelAttention, cache: KVCache, places: Tensor, cells: Tensor) -> None:
        """The token at `places[i]` of the packed row is stored in `cells[i]`."""
        self._kernel, self._cache = kernel, cache
        self._layer_numbers = count()
        self._places, self._cells = places, cells

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        layer = self._cache.layer(next(self._layer_numbers), query, key, value)
        layer.store(self._cells, key.index_select(2, self._places), value.index_select(2, self._places))
        return self._kernel(query, key, value, **options)


class DecodeAttention:
    """Attention for a decode step, whose packed row holds one new token for each row of the page table."""

    def __init__(self, table: PageTable, cache: KVCache) -> None:
        self._table, self._layers = table, iter(cache.layers)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, chunk: int | None, **options: Any) -> Tensor:
        table = self._table if chunk is None else self._table.chunked(chunk)
        return next(self._layers).attend(table, query, key, value, **options)

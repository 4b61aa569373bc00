"""Attention over the paged KV cache through the CPU's compiled kernel."""

import torch
from torch import Tensor

from instep.devices.cpu.native import Native, heads_fields, readable
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.paged_attention import PAGE, PagedLayer, PageTable


class CompiledDecoding(Decoding):
    """The CPU's compiled kernels for decode steps."""

    def __init__(self, native: Native) -> None:
        self._native = native

    def cache_layer(self, query: Tensor, key: Tensor, value: Tensor) -> PagedLayer:
        """In fp32 unless the kernel takes these heads, since torch's half-precision attention is slow on the CPU."""
        native, size = self._native, value.shape[3]
        for dtype in (value.dtype, torch.float32):
            if dtype in native.tables and key.shape[3] == size and size * dtype.itemsize % native.vector_bytes == 0:
                return _CompiledLayer(native, key, value, dtype)
        return PagedLayer(key, value, torch.float32)


class _CompiledLayer(PagedLayer):
    """A layer whose pages are read in place, each row's only up to its length."""

    def __init__(self, native: Native, key: Tensor, value: Tensor, dtype: torch.dtype) -> None:
        super().__init__(key, value, dtype)
        self._native = native

    def attend(
        self,
        table: PageTable,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        native, keys, entries = self._native, self.keys, table.entries
        heads, cells, head_dim = keys.shape
        rows, width = table.pages.shape
        group = query.shape[1] // heads
        new = [readable(each.to(keys.dtype)) for each in (query, key, value)]
        if not (
            sinks is None
            and native.takes(keys, *new)
            and query.shape == (1, heads * group, rows, head_dim)
            and key.shape == value.shape == (1, heads, rows, head_dim)
            and entries.dtype == torch.int64
            and entries.is_contiguous()
        ):
            return super().attend(table, query, key, value, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks)
        if table.cells_needed > cells:
            raise ValueError("A row's page lies outside the KV cache.")
        out = keys.new_empty((1, rows, heads * group, head_dim))
        job = (
            *(out.data_ptr(), *heads_fields(new[0]), *heads_fields(new[1]), *heads_fields(new[2])),
            *(keys.data_ptr(), self.values.data_ptr(), entries.data_ptr()),
            *(rows, heads, group, head_dim, cells, width, window or 0),
            *(float(scale), float(soft_cap or 0)),
        )
        native.run("store_paged", keys.dtype, 1, *job)
        native.run("attend_paged", keys.dtype, native.parts(out.numel() * width * PAGE), *job)
        return out.to(value.dtype)

"""Attention over a paged KV cache, for rows that have one new token each. This portable form works on any device."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import additive_mask, attend

PAGE = 16
"""The tokens in a page. The kernels in C and Triton rely on it."""
_TOKENS_FOR_A_CALL = 16384
"""Shorter rows get an attention call of their own if that spares reading this many keys."""


class PageTable:
    """Where each row's keys and values are in the KV cache. It is made once a decode step, and read by every layer."""

    def __init__(self, entries: Tensor, lengths: np.ndarray | None = None) -> None:
        """entries: for each row its new token's position, that token's cell in the cache, and then the row's pages.

        lengths: the rows' lengths on the host, unless shapes must not depend on them. Long rows should come first.
        """
        self.entries, self._lengths = entries, lengths
        self.positions, self.cells, self.pages = entries[:, 0], entries[:, 1], entries[:, 2:]
        self._blocks: dict[tuple[int | None, torch.dtype], list[tuple[slice, Tensor, Tensor]]] = {}
        self._chunked: dict[int, PageTable] = {}

    @staticmethod
    def entries_of(positions: np.ndarray, pages: np.ndarray) -> np.ndarray:
        """(rows,) and (rows, width) give `entries`."""
        cells = pages[np.arange(len(pages)), positions // PAGE] * PAGE + positions % PAGE
        return np.column_stack([positions, cells, pages])

    @cached_property
    def cells_needed(self) -> int:
        """The size of the smallest cache that holds all these entries. It reads them, so it is for the CPU."""
        entries = self.entries.numpy()
        if entries.min() < 0 or entries[:, 0].max() >= self.pages.shape[1] * PAGE:
            raise ValueError("A row's position lies outside its pages.")
        return max(entries[:, 1].max() + 1, (entries[:, 2:].max() + 1) * PAGE)

    def chunked(self, size: int) -> "PageTable":
        """The table for chunked attention, in which a row begins with its latest chunk. A chunk is whole pages."""
        if size not in self._chunked:
            positions, width = self.entries[:, :1], self.pages.shape[1]
            within = torch.arange(min(width, size // PAGE), device=positions.device)
            columns = positions // size * (size // PAGE) + within
            pages = self.pages.gather(1, columns.clamp(max=width - 1))
            lengths = None if self._lengths is None else (self._lengths - 1) % size + 1
            self._chunked[size] = PageTable(torch.cat([positions % size, self.cells[:, None], pages], 1), lengths)
        return self._chunked[size]

    def blocks(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        """Runs of rows of like length, each with the pages that its rows see and the mask over their tokens."""
        if (window, dtype) not in self._blocks:
            self._blocks[window, dtype] = [self._block(rows, width, window, dtype) for rows, width in self._runs]
        return self._blocks[window, dtype]

    @cached_property
    def _runs(self) -> list[tuple[slice, int]]:
        rows, width = self.pages.shape
        if self._lengths is None:
            return [(slice(rows), width)]
        widths = np.maximum.accumulate(-(-self._lengths[::-1] // PAGE))[::-1].tolist()
        starts = [0]
        for row, own in enumerate(widths):
            widest = widths[starts[-1]]
            if 2 * own <= widest and (rows - row) * (widest - own) * PAGE >= _TOKENS_FOR_A_CALL:
                starts.append(row)
        return [(slice(start, stop), widths[start]) for start, stop in zip(starts, [*starts[1:], rows], strict=True)]

    def _block(self, rows: slice, width: int, window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor, Tensor]:
        pages, positions = self.pages[rows, :width], self.entries[rows, :1]
        if window is not None and (seen := (window + 2 * PAGE - 2) // PAGE) < width:
            first = (positions // PAGE + 1 - seen).clamp(min=0)
            pages = pages.gather(1, first + torch.arange(seen, device=pages.device))
            positions = positions - first * PAGE
        keys = torch.arange(pages.shape[1] * PAGE, device=pages.device)
        visible = keys <= positions if window is None else (keys <= positions) & (keys > positions - window)
        return rows, pages.flatten(), additive_mask(visible, dtype)[None, :, None]


class PagedLayer:
    """One layer's keys and values, as (heads, cells, head size). Page p is the `PAGE` cells from `p * PAGE` on."""

    least_width = 8
    """Where shapes must repeat, a page table is at least this wide. A narrower one would be hardly faster."""

    def __init__(self, key: Tensor, value: Tensor, dtype: torch.dtype | None = None) -> None:
        """An empty layer for heads like these, which are (1, heads, tokens, head size)."""
        self.keys, self.values = (
            new.new_zeros((new.shape[1], 0, new.shape[3]), dtype=dtype or value.dtype) for new in (key, value)
        )

    @property
    def bytes_per_token(self) -> int:
        return sum(len(stored) * stored.shape[2] * stored.itemsize for stored in (self.keys, self.values))

    def resize(self, pages: int) -> None:
        """New pages are zeros, because a mask does not hide a NaN."""
        padding = (0, 0, 0, pages * PAGE - self.keys.shape[1])
        self.keys, self.values = F.pad(self.keys, padding), F.pad(self.values, padding)

    def addresses(self) -> tuple[int, ...]:
        """What a recording of `attend` depends on."""
        return self.keys.data_ptr(), self.values.data_ptr(), self.keys.shape[1]

    def store(self, cells: Tensor, key: Tensor, value: Tensor) -> None:
        for stored, new in ((self.keys, key), (self.values, value)):
            stored.index_copy_(1, cells, new[0].to(stored.dtype))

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
        """Store all new keys and values, then attend. From (1, heads, rows, head size) to (1, rows, heads, value size).

        So rows may be successive tokens of one sequence. sinks: for each head, a score that takes a share of the
        softmax and has no value.
        """
        self.store(table.cells, key, value)
        # The heads that share keys stand where a row's queries would, so each key is read once.
        queries = query[0].unflatten(0, (len(self.keys), -1)).transpose(1, 2).to(self.keys.dtype)
        outputs = []
        for rows, pages, mask in table.blocks(window, self.keys.dtype):
            keys, values = (_gather(stored, pages, mask.shape[1]) for stored in (self.keys, self.values))
            if sinks is None:
                output = attend(queries[:, rows], keys, values, mask=mask, scale=scale, soft_cap=soft_cap)
            else:
                output = _attend_with_sinks(queries[:, rows], keys, values, mask, scale, soft_cap, sinks)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)[None].to(value.dtype)


def _gather(stored: Tensor, pages: Tensor, rows: int) -> Tensor:
    heads, _, size = stored.shape
    return stored.view(heads, -1, PAGE * size).index_select(1, pages).view(heads, rows, -1, size)


def _attend_with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, soft_cap: float | None, sinks: Tensor
) -> Tensor:
    scores = (queries @ keys.transpose(2, 3)).float() * scale
    scores = (scores if soft_cap is None else torch.tanh(scores / soft_cap) * soft_cap) + mask
    total = torch.logaddexp(scores.logsumexp(3, keepdim=True), sinks.float().view(len(keys), 1, -1, 1))
    return ((scores - total).exp().to(values.dtype) @ values).transpose(1, 2)

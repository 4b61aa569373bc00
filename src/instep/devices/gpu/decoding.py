"""Decode steps through Triton's kernels. Each is first tried on the device, at the model's own sizes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import Send
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.drawing import DRAW, draw
from instep.devices.ops.paged_attention import PAGE, PagedLayer, PageTable
from instep.devices.trial import passes_trial, relative_error


class TritonDecoding(Decoding):
    """Paged attention and the drawing of tokens as Triton kernels, where they pass their trials."""

    def cache_layer(self, query: Tensor, key: Tensor, value: Tensor) -> PagedLayer:
        if not _attention_works(value.device, value.dtype, query.shape[1], key.shape[1], key.shape[3], value.shape[3]):
            return super().cache_layer(query, key, value)
        from instep.devices.triton.paged_attention import TritonLayer

        return TritonLayer(key, value)

    def draw(self, logits: Tensor, scores: Tensor, draws: np.ndarray, send: Send) -> Tensor:
        if not _drawing_works(logits.device, logits.dtype, logits.shape[1]):
            return super().draw(logits, scores, draws, send)
        from instep.devices.triton import drawing

        return drawing.draw(logits, scores, draws, send)


@cache
def _attention_works(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    return passes_trial(
        "paged attention",
        device,
        lambda: _attention_error(device, dtype, *sizes),
        limit=1e-4 if dtype == torch.float32 else 0.03,
        instead="each decode step copies the KV cache's pages",
    )


def _attention_error(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, key_size: int, value_size: int
) -> float:
    """On rows of unequal length with scattered pages: plain and split over the length, then whole with all options."""
    from instep.devices.triton.paged_attention import TritonLayer

    generator = torch.Generator().manual_seed(0)

    def random(count: int, tokens: int, size: int) -> Tensor:
        return torch.randn(1, count, tokens, size, generator=generator).to(dtype)

    pages = 1 + np.random.default_rng(0).permutation(3 * 10).reshape(3, 10)
    entries = torch.from_numpy(PageTable.entries_of(np.array([149, 64, 0]), pages))
    cells = torch.arange((pages.size + 1) * PAGE)
    cached = cells, random(kv_heads, len(cells), key_size), random(kv_heads, len(cells), value_size)
    new = random(heads, 3, key_size), random(kv_heads, 3, key_size), random(kv_heads, 3, value_size)
    sinks = torch.linspace(-1, 4, heads)

    def run(layer: PagedLayer, where: torch.device, options: bool) -> Tensor:
        layer.resize(pages.size + 1)
        layer.store(*(each.to(where) for each in cached))
        return layer.attend(
            PageTable(entries.to(where)),
            *(each.to(where) for each in new),
            scale=2 * key_size**-0.5,
            window=70 if options else None,
            soft_cap=3.0 if options else None,
            sinks=sinks.to(where) if options else None,
        )

    key, value = new[1].to(device), new[2].to(device)
    actual = run(TritonLayer(key, value), device, False), run(TritonLayer(key, value, programs=1), device, True)
    expected = [run(PagedLayer(*new[1:], torch.float32), torch.device("cpu"), options) for options in (False, True)]
    return relative_error(actual, expected)


@cache
def _drawing_works(device: torch.device, dtype: torch.dtype, vocabulary: int) -> bool:
    return passes_trial(
        "token sampling",
        device,
        lambda: _drawing_error(device, dtype, vocabulary),
        limit=1e-4,
        instead="tokens are drawn in many small steps",
    )


def _drawing_error(device: torch.device, dtype: torch.dtype, vocabulary: int) -> float:
    """On each kind of setting, without a penalty and with one. A wrong token counts as 1."""
    from instep.devices.triton import drawing

    settings = [(0, 1, 1), (0, 0, 1), (0, 0.7, 0.3), (5, 1.3, 0.9)]
    draws = np.array([(2**62 + row, 3 * row, *each) for row, each in enumerate(settings)], DRAW)
    logits = (2 * torch.randn(len(draws), vocabulary, generator=torch.Generator().manual_seed(0))).to(dtype)
    on_device, scores = logits.to(device), logits.float().roll(1, 0)
    actual = [drawing.draw(on_device, each, draws, lambda t: t.to(device)) for each in (on_device, scores.to(device))]
    expected = [draw(logits, each, draws, lambda tensor: tensor) for each in (logits, scores)]
    found, wanted = torch.cat(actual).cpu(), torch.cat(expected)
    return relative_error([found[:, 1]], [wanted[:, 1]]) if torch.equal(found[:, 0], wanted[:, 0]) else 1.0

"""Rows over a paged KV cache, and their attention worked out a row at a time in fp64."""

import numpy as np
import torch

from instep.devices.ops.paged_attention import PAGE, PageTable

POSITIONS = (150, 37, 38, 32, 47, 16, 15, 0)


def check_layer(make_layer, dtype, device, sizes, tolerance, *, positions=POSITIONS, sinks=False, **options):
    """sizes: key heads, queries for each, key size and value size.

    Rows 1 to 3 share two pages, and rows 1 and 2 are successive tokens of one sequence. Row 0's first pages lie side by
    side. The scores spread far enough for some weights to vanish.
    """
    kv_heads, group, key_size, value_size = sizes
    generator = torch.Generator().manual_seed(0)
    rows, width = len(positions), max(positions) // PAGE + 1
    pages = 1 + np.random.default_rng(0).permutation(rows * width).reshape(rows, width)
    pages[0, :4] = rows * width + 1 + np.arange(4)
    pages[2], pages[3, :2] = pages[1], pages[1, :2]
    cells = (pages[:, :, None] * PAGE + np.arange(PAGE)).reshape(rows, -1)
    size = int(pages.max()) + 1

    def random(heads, tokens, head_size):
        return torch.randn(1, tokens, heads, head_size + 2, generator=generator).to(dtype)[..., 2:].transpose(1, 2)

    query = 9 * random(kv_heads * group, rows, key_size)
    new = random(kv_heads, rows, key_size), random(kv_heads, rows, value_size)
    cached = random(kv_heads, size * PAGE, key_size), random(kv_heads, size * PAGE, value_size)
    sinks = torch.linspace(-2, 12, kv_heads * group) if sinks else None
    options = {"scale": key_size**-0.5, "window": None, "soft_cap": None} | options

    layer = make_layer(*(each.to(device) for each in (query, *new)))
    layer.resize(size - 1)
    layer.resize(size)
    layer.store(torch.arange(size * PAGE, device=device), *(each.to(device) for each in cached))
    entries = torch.from_numpy(PageTable.entries_of(np.array(positions), pages))
    table, on_device = (
        PageTable(entries.to(device), np.array(positions) + 1),
        (each.to(device) for each in (query, *new)),
    )
    found = layer.attend(table, *on_device, sinks=None if sinks is None else sinks.to(device), **options)

    for stored, before, added in zip((layer.keys, layer.values), cached, new, strict=True):
        before[:, :, cells[np.arange(rows), positions]] = added
        assert torch.equal(stored.cpu().to(dtype), before[0])
    expected, soft_cap = [], options["soft_cap"]
    for row, position in enumerate(positions):
        seen = cells[row, : position + 1][-(options["window"] or position + 1) :]
        keys, values = (each[0, :, seen].double().repeat_interleave(group, 0) for each in cached)
        scores = (keys @ query[0, :, row, :, None].double())[:, :, 0] * options["scale"]
        scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        expected.append((scores.softmax(1)[:, None, : len(seen)] @ values)[:, 0])
    assert found.dtype == dtype
    torch.testing.assert_close(found[0].cpu().double(), torch.stack(expected), atol=tolerance, rtol=0)
    return table

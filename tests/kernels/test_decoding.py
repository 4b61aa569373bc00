"""The decoder's kernels: paged attention, and the drawing of tokens."""

import numpy as np
import pytest
import torch

from instep.devices.gpu import decoding
from instep.devices.gpu.decoding import TritonDecoding
from instep.devices.ops import drawing as plain
from instep.devices.ops.paged_attention import PagedLayer, PageTable
from instep.devices.triton import drawing, paged_attention
from instep.devices.triton.paged_attention import TritonLayer
from tests.devices.paged import check_layer
from tests.hearing import notices

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on infinities


@pytest.fixture(autouse=True)
def fresh_trials():
    yield
    decoding._attention_works.cache_clear()
    decoding._drawing_works.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "sizes", "programs", "options"),
    [
        (torch.float32, (2, 3, 24, 40), 1, {}),
        (torch.float32, (1, 1, 8, 8), 24, {"window": 70, "sinks": True}),
        (torch.float32, (1, 20, 16, 16), 1, {"window": 7, "soft_cap": 1.5, "sinks": True}),
        (torch.float16, (2, 4, 64, 64), 32, {"soft_cap": 30.0}),
    ],
)
def test_paged_attention_is_that_of_separate_rows(device, dtype, sizes, programs, options):
    tolerance = 3e-5 if dtype == torch.float32 else 4e-3
    check_layer(lambda _, key, value: TritonLayer(key, value, programs), dtype, device, sizes, tolerance, **options)


def draws_of(*settings):
    return np.array([(2**63 - 1 - 977 * row, 5 * row, *each) for row, each in enumerate(settings)], plain.DRAW)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "repeats"),
    [(50, torch.float32, 2), (9001, torch.bfloat16, 2), (4096, torch.float16, 1), (262_208, torch.float32, 0)],
)
def test_drawn_tokens_are_those_of_the_plain_path(device, vocabulary, dtype, repeats):
    settings = [(0, 1, 1), (0, 0, 1), (0, 0.6, 0.1), (7, 1.5, 1), (20, 1, 0.5), (10**6, 2, 0.9)] * repeats
    draws = draws_of(*settings or [(0, 1, 1)] * 2)
    logits = torch.randn(len(draws), vocabulary, generator=torch.Generator().manual_seed(0)).to(dtype)
    logits[:, 3:9] = -torch.inf
    logits[0, -40:] += 12  # at the largest size, they lie past three levels of blocks
    logits[1, [11, 40]] = 5  # a tie goes to the first
    on_device, penalized = logits.to(device), logits.float().flip(1)
    for scores, own in [(logits, on_device), (penalized, penalized.to(device))][: 1 + (repeats == 1)]:
        found = drawing.draw(on_device, own, draws, lambda tensor: tensor.to(device)).cpu()
        torch.testing.assert_close(found, plain.draw(logits, scores, draws, lambda tensor: tensor), atol=2e-5, rtol=0)


def test_logits_that_are_not_finite_give_nan_and_a_token_in_range(device):
    logits = torch.zeros(6, 100)
    logits[:2, 70], logits[2:4, 70], logits[4:] = torch.nan, torch.inf, -torch.inf
    logits = logits.to(device)
    found = drawing.draw(logits, logits, draws_of(*[(0, 0, 1), (5, 1, 0.5)] * 3), lambda t: t.to(device)).cpu()
    assert found[:, 1].isnan().all() and 0 <= found[:, 0].min() <= found[:, 0].max() < 100


def test_a_broken_kernel_is_dropped_at_load(device, monkeypatch):
    heads, logits = torch.zeros(1, 1, 1, 16, device=device), torch.arange(100.0, device=device)[None] / 100
    draws, send = draws_of((0, 1, 1)), lambda tensor: tensor.to(device)
    with notices() as said:
        assert type(TritonDecoding().cache_layer(heads, heads, heads)) is TritonLayer
        drawn = TritonDecoding().draw(logits, logits, draws, send)
    assert not said

    decoding._attention_works.cache_clear()
    decoding._drawing_works.cache_clear()
    monkeypatch.setattr(paged_attention, "PAGE", 8)
    draw = drawing.draw
    monkeypatch.setattr(drawing, "draw", lambda a, b, draws, send: draw(a, b, draws[::-1], send))
    with notices() as said:
        assert type(TritonDecoding().cache_layer(heads, heads, heads)) is PagedLayer
        torch.testing.assert_close(TritonDecoding().draw(logits, logits, draws, send), drawn)
    assert ["paged attention kernel" in said[0], "token sampling kernel" in said[1]] == [True, True]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "key_size", "value_size"),
    [(torch.bfloat16, 32, 8, 128, 128), (torch.float32, 8, 4, 256, 256), (torch.bfloat16, 128, 1, 576, 512)],
)
def test_paged_attention_compiles_once_for_all_lengths(compiled, dtype, heads, kv_heads, key_size, value_size):
    shapes = ((1, 1), (3, 14), (16, 128), (256, 30)) if heads == 32 else ((256, 30),)
    for rows, width in shapes:
        query, key, value = (
            torch.empty(1, rows, count, size, dtype=dtype).transpose(1, 2)
            for count, size in ((heads, key_size), (kv_heads, key_size), (kv_heads, value_size))
        )
        table = PageTable(torch.zeros(rows, 2 + width, dtype=torch.int64))
        TritonLayer(key, value).attend(table, query, key, value, scale=0.1, window=width - 1, soft_cap=None)
    assert len(compiled) == (4 if heads == 32 else 2)


def test_drawing_compiles_once_for_all_settings(compiled):
    for settings in ([(0, 0, 1)], [(5, 1, 0.9)] * 16):
        logits = torch.zeros(len(settings), 128_256, dtype=torch.bfloat16)
        drawing.draw(logits, logits, draws_of(*settings), lambda tensor: tensor)
    assert len(compiled) == 1

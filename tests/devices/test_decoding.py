"""The CPU's compiled kernels against torch, for each width of vector that this processor has."""

import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from instep.devices import cpu_decoding
from instep.devices.cpu import Cpu
from instep.devices.decoding import MaskedCachedAttention, Places

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the kernels are for Linux on x86-64"
)


@pytest.fixture(params=[(8, 1), (16, 1), (8, 3), (16, 2)], ids=str)
def kernels(request):
    lanes, threads = request.param
    if lanes > cpu_decoding._few_rows.LANES:
        pytest.skip("this processor's vectors are narrower")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    yield cpu_decoding.CompiledDecoding(lanes, cpu_decoding.torch_parallel())
    torch.set_num_threads(before)


def test_the_cpu_uses_them_on_torchs_own_threads():
    assert isinstance(Cpu().decoding(), cpu_decoding.CompiledDecoding)


@pytest.mark.parametrize(("columns", "depth"), [(1, 16), (201, 48), (50, 1552)])
def test_products_are_torchs(kernels, columns, depth):
    weight, bias, x = torch.randn(columns, depth), torch.randn(columns), torch.randn(1, depth, 70).transpose(1, 2)
    for offsets in (None, bias):
        linear, expected = kernels.linear(weight, offsets), F.linear(x.double(), weight.double())
        expected = (expected if offsets is None else expected + offsets).float()
        for rows in (0, 1, 2, 3, 5, 40, 45, 56, 64, 70):
            torch.testing.assert_close(linear(x[:, :rows]), expected[:, :rows], atol=3e-4, rtol=1e-5)


def test_what_the_kernels_cannot_read_is_left_to_torch(kernels):
    weight = torch.randn(32, 32)
    for unsuited in (weight.T, weight.bfloat16(), torch.randn(32, 20), weight.to("meta")):
        assert kernels.linear(unsuited, None) is None
    for wrong in (torch.randn(2, 16), torch.randn(2, 32).double()):
        with pytest.raises(RuntimeError):
            kernels.linear(weight, None)(wrong)
    with pytest.raises(ValueError, match="outside the cache"):
        kernels.attention(Places(torch.tensor([8]), 8, np.zeros((1, 2), np.int64)))


def test_the_norm_is_torchs(kernels):
    weight, x = torch.randn(48), torch.randn(1, 5, 3, 48).transpose(1, 2) / 100
    torch.testing.assert_close(kernels.rms_norm(weight, 1e-4)(x), F.rms_norm(x, (48,), weight, 1e-4))


def test_the_rotary_embedding_turns_elements_half_a_head_apart(kernels):
    x, (cosines, sines) = torch.randn(1, 5, 3, 64).transpose(1, 2), torch.randn(2, 1, 5, 64)
    expected = x * cosines + torch.cat([-x[..., 32:], x[..., :32]], 3) * sines
    torch.testing.assert_close(kernels.rotate(x, cosines, sines), expected)
    assert kernels.rotate(x, cosines[..., :32], sines[..., :32]) is None


@pytest.mark.parametrize(("width", "group"), [(16, 1), (80, 5)])
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (7, None), (20, 1.5)])
def test_attention_is_that_of_separate_rows(kernels, width, group, window, soft_cap):
    """Rows 2 and 3 begin with the 13 tokens of row 1. The scores spread far enough for some weights to vanish."""
    positions, origins = [0, 37, 13, 22, 16], np.array([(0, 0), (1, 13), (1, 13), (1, 13), (4, 16)])
    query, (key, value) = 9 * torch.randn(1, 5, 2 * group, width).transpose(1, 2), torch.randn(2, 1, 2, 5, width)
    cache = torch.randn(2, 6, 2, 40, width)
    cache[:, 2:4, :, :13] = cache[:, 1:2, :, :13]
    stored, expected = cache.clone(), []
    for row, position in enumerate(positions):
        stored[0, row, :, position], stored[1, row, :, position] = key[0, :, row], value[0, :, row]
        seen = stored[:, row, :, max(0, position + 1 - (window or 99)) : position + 1]
        keys, values = seen.double().repeat_interleave(group, 1)
        scores = query[0, :, row, None].double() @ keys.transpose(1, 2) * 0.3
        scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
        expected.append((scores.softmax(2) @ values)[:, 0].float())

    places = Places(torch.tensor(positions), 38, origins)
    for attend in (kernels.attention(places), MaskedCachedAttention(places)):
        found = attend(query, key, value, *(own := cache.clone()), scale=0.3, window=window, soft_cap=soft_cap)
        torch.testing.assert_close(found[0], torch.stack(expected), atol=3e-5, rtol=0)
        assert torch.equal(own, stored)

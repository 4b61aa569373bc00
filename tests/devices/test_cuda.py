"""The CUDA entry's own logic, with a stand-in for the flash kernel. tests/gpu has the same checks for a real one."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen as torch_varlen

from instep.devices.cuda import varlen_attention
from instep.devices.cuda.accelerator import Cuda
from instep.devices.ops.attention import SegmentAttention
from tests import hearing
from tests.gpu import checks

CPU = torch.device("cpu")


def flash_kernel(query, key, value, query_bounds, key_bounds, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What the kernel's documentation promises: each query is aligned with the end of its keys."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (max_q, max_k) == (query_bounds.diff().max(), key_bounds.diff().max())
    assert enable_gqa or query.shape[1] == key.shape[1]
    left, right = (np.inf if side < 0 else side for side in window_size)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    lengths, contexts, outputs = query_bounds.diff().tolist(), key_bounds.diff().tolist(), []
    for q, k, v in zip(query.float().split(lengths), key.float().split(contexts), value.split(contexts), strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill((ahead > right) | (ahead < -left), -np.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()))
    return torch.cat(outputs).to(query.dtype)


def flash_kernel_of_torch_2_11(query, key, value, query_bounds, key_bounds, max_q, max_k, *, scale, window_size):
    return flash_kernel(query, key, value, query_bounds, key_bounds, max_q, max_k, scale=scale, window_size=window_size)


def kernel_that_ignores_windows(*args, scale, window_size, enable_gqa):
    return flash_kernel(*args, scale=scale, window_size=(-1, 0), enable_gqa=enable_gqa)


@pytest.fixture
def notices(monkeypatch):
    caches = (varlen_attention.varlen_works, varlen_attention._takes_grouped_heads, varlen_attention._note_unfit)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with hearing.notices() as given:
        yield given
    for cached in caches:
        cached.cache_clear()


@pytest.mark.parametrize("kernel", [flash_kernel, flash_kernel_of_torch_2_11])
@pytest.mark.parametrize("window", [None, 6])
def test_variable_length_attention_agrees_with_separate_rows(kernel, window, notices, monkeypatch):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    assert isinstance(Cuda().attention(checks.PACKING, CPU), varlen_attention.VarlenAttention)
    checks.attention_agrees_with_separate_rows(Cuda(), CPU, torch.bfloat16, window=window)
    assert notices == []


@pytest.mark.parametrize(
    ("dtype", "options", "noted"),
    [(torch.float32, {}, 0), (torch.bfloat16, {"soft_cap": 2.0}, 1), (torch.bfloat16, {"head_dim": 12}, 1)],
)
def test_what_the_kernel_cannot_do_goes_a_segment_at_a_time(dtype, options, noted, notices, monkeypatch):
    monkeypatch.setattr(torch_varlen, "varlen_attn", flash_kernel)
    assert varlen_attention.varlen_works(CPU)
    monkeypatch.setattr(torch_varlen, "varlen_attn", None)
    checks.attention_agrees_with_separate_rows(Cuda(), CPU, dtype, **options)
    assert len(notices) == noted


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(torch_varlen.varlen_attn, "'CPU' backend"), (kernel_that_ignores_windows, "off the reference")],
    ids=["raises", "is wrong"],
)
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, reason, notices, monkeypatch):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    assert [type(Cuda().attention(checks.PACKING, CPU)) for _ in range(2)] == [SegmentAttention] * 2
    assert len(notices) == 1 and reason in notices[0]


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True), ("fp16", True)])
def test_tf32_serves_mixed_precision_only_and_is_switched_back(precision, tf32):
    def switches():
        with torch.backends.cudnn.flags():  # as some models do; it raises if the switches were set in mixed ways
            pass
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = switches()
    with Cuda().matrix_route(precision):
        assert switches() == (tf32, tf32)
    assert switches() == before


def test_bf16_is_not_offered_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert (Cuda().precisions(), Cuda().fastest_precision()) == (("fp32", "fp16"), "fp32")

"""The GPU's grouped matmuls: against float64, in a model, in their trial, and compiled at real models' sizes."""

from itertools import accumulate

import pytest
import torch

from instep.devices.ops.grouped_matmul import Groups
from instep.devices.triton import grouped_matmul, layers
from instep.lm.forward.patch_layers import fuse
from tests.agreement import assert_same_step, gradients
from tests.lm.mixtures import mixture

LIMITS = {torch.float32: 2e-6, torch.float16: 1e-3}  # the interpreter can't multiply in bf16


@pytest.fixture(autouse=True)
def new_trials():
    layers._has_grouped_matmul.cache_clear()
    yield
    layers._has_grouped_matmul.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "sizes", "depth", "width"),
    [
        (torch.float16, (0, 129, 0, 0, 64, 1), 130, 70),
        (torch.float32, (1, 0, 17), 70, 40),
        (torch.float16, (1,), 1, 130),
        (torch.float32, (0, 0, 0, 2), 20, 1),
    ],
    ids=str,
)
def test_each_group_meets_its_own_matrix(device, dtype, sizes, depth, width):
    torch.manual_seed(0)
    shapes = (sum(sizes), depth), (sum(sizes), width), (len(sizes), depth, width), (len(sizes), width)
    rows, upstream, matrices, bias = (torch.randn(shape).to(device, dtype) for shape in shapes)
    groups, total = Groups(torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=device)), matrices.float() * 2
    grouped_matmul.add_products(total, rows, upstream, groups)
    found = [
        grouped_matmul.multiply(rows, matrices, groups, bias),
        grouped_matmul.multiply(upstream, matrices.mT, groups, None),
        total,
    ]
    owners = torch.eye(len(sizes)).repeat_interleave(torch.tensor(sizes), 0).double()
    rows, upstream, matrices, bias = (each.cpu().double() for each in (rows, upstream, matrices, bias))
    expected = [
        torch.einsum("rg,rd,gdw->rw", owners, rows, matrices) + owners @ bias,
        torch.einsum("rg,rw,gdw->rd", owners, upstream, matrices),
        torch.einsum("rg,rd,rw->gdw", owners, rows, upstream) + 2 * matrices,
    ]
    for own, exact in zip(found, expected, strict=True):
        assert (own.cpu().double() - exact).norm() <= LIMITS[dtype] * exact.norm()


@pytest.mark.parametrize(("family", "method", "broken"), [("gpt_oss", "full", False), ("qwen3_moe", "lora", True)])
def test_a_model_agrees_and_a_broken_kernel_is_dropped(device, family, method, broken, monkeypatch, caplog):
    if broken:
        monkeypatch.setattr(grouped_matmul, "add_products", lambda *_: None)
    model, ids, steps = mixture(family, method).to(device), torch.arange(9, device=device)[None], []
    for _ in range(2):
        model.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        steps.append((loss.item(), gradients(model.named_parameters())))
        fuse(model, layers.TritonLayers(device))
    assert_same_step(steps[1], steps[0])
    assert sum("grouped matmul kernel is not usable" in text for text in caplog.messages) == broken


def test_they_compile_once_for_training_and_once_for_decoding(compiled):
    """At the sizes of Qwen3-30B-A3B."""
    groups, matrices = Groups(torch.zeros(128, dtype=torch.int32)), torch.empty(128, 1536, 2048, dtype=torch.bfloat16)
    for count in (8, 24, 4096, 5001):
        rows, upstream = (torch.empty(count, width, dtype=torch.bfloat16) for width in (2048, 1536))
        grouped_matmul.multiply(rows, matrices.mT, groups, upstream.new_empty(128, 1536))
        grouped_matmul.add_products(torch.empty(matrices.shape), upstream, rows, groups)
    grouped_matmul.multiply(upstream, matrices, groups, None)
    grouped_matmul.multiply(rows.float(), torch.empty(128, 2048, 1536), groups, None)
    assert len(compiled) == 5

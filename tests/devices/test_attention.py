"""The portable attention kernels and the CPU's, against attention written out a sequence at a time."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from instep.devices.cpu.accelerator import Cpu
from instep.devices.ops import portable_attention
from instep.devices.ops.portable_attention import MaskedAttention, SegmentAttention
from tests.devices.attention_kit import BRANCHING, LAYERS, PLAIN, Layer, assert_agrees, bytes_kept, results, row_of

CPU = torch.device("cpu")
KERNELS = {"segments": SegmentAttention, "masked": MaskedAttention, "the CPU's": Cpu().attention}


@pytest.fixture
def small_tiles(monkeypatch):
    for name, size in {"_TILE_QUERIES": 24, "_TILE_KEYS": 56, "_FIXED_TILE": 64, "_MASKED_QUERIES": 40}.items():
        monkeypatch.setattr(portable_attention, name, size)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kind_of_layer_agrees_without_the_kernel_that_builds_all_scores(kernel, layer, small_tiles):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for packing, dtype in ((PLAIN, torch.float32), (BRANCHING, torch.float32), (BRANCHING, torch.bfloat16)):
            assert_agrees(KERNELS[kernel](packing, CPU), packing, LAYERS[layer], dtype)


@pytest.mark.parametrize("chunk", [1, 20, 33, 145, 500])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_chunked_row_gives_chunked_attention(kernel, chunk):
    for layer in (Layer(), Layer(sinks=True)):
        if chunk > 1 or layer.sinks:  # alone, a query has no gradient to compare with
            assert_agrees(KERNELS[kernel](BRANCHING.chunked(chunk), CPU), BRANCHING, layer, chunk=chunk)


def test_the_comparison_sees_a_window_that_is_off_by_one():
    attention = SegmentAttention(BRANCHING, CPU)
    with pytest.raises(AssertionError, match="out"):
        assert_agrees(lambda *heads, **own: attention(*heads, **own | {"window": 38}), BRANCHING, LAYERS["window"])


@pytest.mark.parametrize("packing", [PLAIN, BRANCHING, BRANCHING.chunked(20)])
def test_links_spell_out_the_contexts(packing):
    for first, context in zip(packing.bounds, packing.contexts, strict=False):
        own = packing.links[packing.links[:, 0] == first]
        assert np.concatenate([np.arange(*link[2:4]) for link in own]).tolist() == context.tolist()
        assert (packing.positions[first] - packing.positions[own[:, 2]] == first - own[:, 2] + own[:, 4]).all()


@pytest.mark.parametrize("layer", [Layer(group=4), Layer(group=4, window=50), Layer(group=4, soft_cap=2.0, sinks=True)])
def test_backward_keeps_no_copy_of_a_shared_prompt_and_no_repeated_heads(layer):
    group = row_of(200, *[(5, 0, 200)] * 15)
    for packing in (group, PLAIN):
        assert bytes_kept(SegmentAttention(packing, CPU), packing, layer) < 1.1


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("layer", [Layer(head_dim=8, soft_cap=2.0), Layer(head_dim=8, sinks=True)])
def test_soft_caps_and_sinks_hold_one_tile_of_scores(layer):
    packing = row_of(2000)
    inputs = layer.inputs(packing, torch.float32)
    with LargestTensor() as largest:
        results(SegmentAttention(packing, CPU), layer, inputs)
    assert largest.elements == 4 * 128 * 1024

"""The Triton flash attention, against attention written out a sequence at a time."""

import pytest
import torch

from instep.devices.cuda import attention as choosing
from instep.devices.ops.flash_attention import Scoring, flash_attention
from instep.devices.triton import attention as kernels
from instep.devices.triton.attention import Chip, TritonKernel
from tests import hearing
from tests.devices.attention_kit import BRANCHING, LAYERS, Layer, assert_agrees, results, row_of
from tests.kernels.ahead_of_time import CHIPS

H100 = Chip(227 * 1024, 132)
SHORT = row_of(70, (21, 0, 50), (3, 1, 60), 1)


def triton_attention(packing, device, chip=None):
    chip = chip or (H100 if device.type == "cpu" else Chip.current())
    kernel = TritonKernel(packing, lambda tensor: tensor.to(device), chip)
    return lambda query, key, value, *, sinks, **scoring: flash_attention(
        kernel, query, key, value, Scoring(**scoring), sinks
    )


@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_agrees_on_a_branching_row(device, name):
    layer = Layer(**vars(LAYERS[name]) | {"key_heads": 1})
    assert_agrees(triton_attention(BRANCHING, device), BRANCHING, layer, torch.float16, device)


@pytest.mark.parametrize("processors", [1, 132], ids=["a group to a program", "a head to a program"])
def test_fp32_agrees_however_the_heads_are_dealt(device, processors):
    attention = triton_attention(SHORT, device, Chip(64 * 1024, processors))
    assert_agrees(attention, SHORT, Layer(window=45, soft_cap=5.0, sinks=True), torch.float32, device)


def test_chunks_may_start_inside_a_shared_prefix(device):
    attention = triton_attention(SHORT.chunked(32), device)
    assert_agrees(attention, SHORT, Layer(key_heads=1), torch.float16, device, chunk=32)


def test_a_nan_stays_in_its_own_sequence(device):
    packing, layer = row_of(20, 9, 20), Layer(key_heads=1)
    inputs = [tensor.to(device) for tensor in layer.inputs(packing, torch.float16)]
    for heads in inputs[1:]:
        heads[:, :, 20:29] = torch.nan
    out, *gradients = results(triton_attention(packing, device), layer, inputs)
    for found in (out.transpose(1, 2), *gradients):
        assert found.isnan().any(3).any(1)[0].tolist() == [False] * 20 + [True] * 9 + [False] * 20


@pytest.mark.parametrize("broken", [False, True])
def test_the_trial_drops_a_kernel_whose_window_is_off_by_one(device, broken, monkeypatch):
    launch = TritonKernel._launch

    def widened(self, kind, heads, scoring):
        return launch(self, kind, heads, Scoring(scoring.scale, scoring.window + (kind == "keys")))

    if device.type == "cpu":
        monkeypatch.setattr(kernels.Chip, "current", lambda: H100)
    if broken:
        monkeypatch.setattr(TritonKernel, "_launch", widened)
    call = choosing.Call(torch.float16, 1, 16, 16, windowed=True, capped=False)
    with hearing.notices() as said:
        assert choosing.works.__wrapped__("Triton attention", call, device) != broken
    assert len(said) == broken and all("off the reference" in text for text in said)


MODELS = {
    "Llama 3.1": (Layer(4, 128), torch.bfloat16),
    "gpt-oss": (Layer(8, 64, window=128, sinks=True), torch.bfloat16),
    "Gemma 2": (Layer(2, 256, soft_cap=50.0), torch.bfloat16),
    "DeepSeek-V3": (Layer(1, 192, 128), torch.bfloat16),
    "fp32": (Layer(4, 128), torch.float32),
}


@pytest.mark.parametrize("model", MODELS)
def test_three_kernels_serve_every_row_within_shared_memory(compiled, request, model):
    chip = Chip(CHIPS[request.node.callspec.params["compiled"]][1], 108)
    layer, dtype = MODELS[model]
    for packing in (row_of(1), row_of(16, 16), BRANCHING):
        results(triton_attention(packing, torch.device("cpu"), chip), layer, layer.inputs(packing, dtype))
    assert len(compiled) == 3

"""LoRA and QLoRA on a GPU against the CPU. Run with `make gpu`."""

import pytest
import torch

from instep.lm.hf.four_bit import quantize
from instep.lm.hf.nf4 import Nf4Weight
from tests.agreement import assert_same_run
from tests.gpu import checks
from tests.quantized import save_wide
from tests.tiny import read_metrics

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


def quantized_on(world, weight):
    """The weight as the device quantizes it, and as its kernel then dequantizes it."""
    return Nf4Weight(quantize(weight, world.device, double=True)).to(world.device).dequantize(torch.float32).cpu()


def test_a_gpu_makes_the_same_4_bit_weights_as_the_cpu(ranks):
    pytest.importorskip("bitsandbytes")
    weight = torch.randn(4097, 4160).bfloat16()
    assert torch.equal(ranks(1, "cuda").run(quantized_on, weight)[0], ranks(1).run(quantized_on, weight)[0])


@pytest.mark.parametrize(("family", "quantization"), [("llama", None), ("llama", "nf4"), ("qwen3_moe", "nf4")])
def test_adapters_train_as_on_the_cpu(ranks, settings, tmp_path, family, quantization):
    pytest.importorskip("bitsandbytes" if quantization else "peft")
    model = save_wide(tmp_path / "base", family)
    settings = settings | {"model": model, "lora_rank": 4, "add_tokens": ("sun",), "quantize": quantization}
    ranks(1).run(checks.train, settings, tmp_path / "cpu")
    expected = read_metrics(tmp_path / "cpu")
    assert_same_run(ranks(1, "cuda").run(checks.train, settings, tmp_path / "gpu")[0], expected)
    ranks(1, "cuda").run(checks.train, settings | {"precision": "bf16"}, tmp_path / "bf16")
    losses = [line["loss"] for line in read_metrics(tmp_path / "bf16")]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=0.03)

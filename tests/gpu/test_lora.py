"""LoRA and QLoRA on a GPU against the CPU. Run with `make gpu`."""

import pytest
import torch

from tests.agreement import assert_same_run
from tests.gpu import checks
from tests.tiny import ARCHITECTURES, read_metrics, tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_train_as_on_the_cpu(ranks, settings, tmp_path, quantize):
    pytest.importorskip("bitsandbytes" if quantize else "peft")
    config = ARCHITECTURES["llama"]()
    config.hidden_size, config.intermediate_size, config.head_dim = 64, 128, 16  # wide enough for the 4-bit kernels
    tiny_model(config=config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = settings | {"model": tmp_path / "base", "lora_rank": 4, "add_tokens": ("sun",), "quantize": quantize}
    ranks(1).run(checks.train, settings, tmp_path / "cpu")
    expected = read_metrics(tmp_path / "cpu")
    assert_same_run(ranks(1, "cuda").run(checks.train, settings, tmp_path / "gpu")[0], expected)
    ranks(1, "cuda").run(checks.train, settings | {"precision": "bf16"}, tmp_path / "bf16")
    losses = [line["loss"] for line in read_metrics(tmp_path / "bf16")]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=0.03)

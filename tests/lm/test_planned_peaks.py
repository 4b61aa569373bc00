"""Under each memory option, the simulated device peaks within a tenth of the plan's estimate.

The model is Llama 3.1 8B at a sixteenth of its width, rank and row. INSTEP_TEST_ALL_LAYOUTS=1 tries every option.
"""

import gc
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from instep.engine.microbatch.budget import Savings
from instep.engine.optim.adamw import AdamW, AdamW8bit
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.memory.estimate import estimate
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import make_language_model
from instep.model_source import find_model
from instep.testing.sim import simulate
from tests.lm.peaks import flash_attention, row_of, step

LAYERS, TOKENS = 4, 128
SIZES = {"vocab_size": 2048, "num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 896}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "tied": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "mixture": lambda: transformers.Qwen3MoeConfig(
        **SIZES, head_dim=32, num_experts=16, num_experts_per_tok=2, moe_intermediate_size=96
    ),
}
LORA = {"lora": Lora(1, 2)}
QLORA = LORA | {"quantize": "nf4", "quantize_experts": True}
DOUBLE = QLORA | {"double_quant": True}
CHECKPOINTED = Layout(expected=Savings(LAYERS))
SHARDED = replace(CHECKPOINTED, strategy="shard")
OFFLOADED = replace(SHARDED, offload=True)

# By name: the ranks, the model, its settings and its layout.
CASES = {
    "FSDP with offload": (2, "llama", {}, OFFLOADED),
    "a host embedding": (1, "llama", DOUBLE, Layout(expected=Savings(LAYERS, True), host_embedding=True)),
}
if os.environ.get("INSTEP_TEST_ALL_LAYOUTS"):
    CASES |= {
        "DDP": (2, "llama", {}, Layout()),
        "8-bit AdamW": (1, "llama", {"optimizer": AdamW8bit}, CHECKPOINTED),
        "DDP with offload": (1, "llama", {}, replace(CHECKPOINTED, offload=True)),
        "ZeRO-1": (2, "llama", {}, replace(CHECKPOINTED, strategy="shard-optimizer")),
        "ZeRO-1 with offload": (2, "llama", {}, replace(OFFLOADED, strategy="shard-optimizer")),
        "FSDP": (2, "llama", {}, Layout("shard")),
        "FSDP with offload, alone": (1, "llama", {}, Layout("shard", offload=True)),
        "FSDP with offload, tied": (2, "tied", {}, OFFLOADED),
        "LoRA": (1, "llama", LORA, Layout()),
        "LoRA under FSDP": (2, "llama", LORA, SHARDED),
        "QLoRA": (1, "llama", QLORA, CHECKPOINTED),
        "QLoRA under FSDP": (2, "llama", QLORA, SHARDED),
        "QLoRA with offload, alone": (1, "llama", QLORA, OFFLOADED),
        "QLoRA with offload, in part checkpointed": (2, "llama", DOUBLE, replace(OFFLOADED, expected=Savings(3))),
        "4-bit experts": (1, "mixture", QLORA, CHECKPOINTED),
    }


def estimate_over_peak(world, folder, settings, layout):
    """Through loading and two steps, of which the second has the optimizer's state."""
    gc.collect()
    optimizer = settings.pop("optimizer", AdamW)
    spec = ModelSpec(find_model(str(folder)), **settings)
    need = replace(ModelSizes.of(spec), moments_in_8_bits=optimizer is AdamW8bit)
    machine = replace(Machine.of(world, "bf16"), tokens=TOKENS, runtime=0)
    with (
        mock.patch("instep.lm.hf.four_bit._DEVICE_PIECE", 1 << 16),  # scaled down like the weights
        mock.patch("instep.devices.ops.adamw._PIECE_ON_DEVICE", 1 << 16),
        simulate() as device,
    ):
        before = device.used
        lm = make_language_model(
            build_model(spec, "auto"),
            lambda weights: optimizer([{"params": weights}], world.accelerator, lr=1e-4, betas=(0.9, 0.99)),
            world,
            precision="bf16",
            layout=layout,
        )
        lm.engine.saver.expected = lambda cost, items: layout.expected
        with flash_attention():
            for tokens in (8, TOKENS):
                step(lm, [row_of(tokens)] * world.size)
        return estimate([need], layout, machine).total / (device.peak - before)


@pytest.mark.parametrize("option", CASES)
def test_the_device_peaks_within_a_tenth_of_the_plan(ranks, tmp_path, option):
    size, model, settings, layout = CASES[option]
    transformers.AutoModelForCausalLM.from_config(CONFIGS[model](), dtype=torch.bfloat16).save_pretrained(tmp_path)
    ratio = ranks(size, "sim").run(estimate_over_peak, tmp_path, settings, layout)[0]
    print(f"{option}: the estimate is {ratio - 1:+.0%} off")
    assert ratio == pytest.approx(1, abs=0.1)

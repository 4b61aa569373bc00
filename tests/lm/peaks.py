"""The peaks of scaled-down models on the simulated device, beside the planner's estimates."""

import gc
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers

from instep.data.tokenized.sequence import TokenSequence
from instep.lm.hf.nf4 import Quantizer
from instep.lm.lora.inject import add_adapters
from instep.lm.lora.targets import linear_layers
from instep.lm.memory.estimate import estimate
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import make_language_model
from instep.testing.sim import simulate
from tests.tiny import tiny_model

LAYERS = 4


def scaled_llama(method="full"):
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = tiny_model(config=transformers.LlamaConfig(vocab_size=256, num_hidden_layers=LAYERS, **sizes))
    layers = list(linear_layers(model).values())
    if method != "full":
        add_adapters(model, 1, 2, (), seed=0)
    if method == "qlora":
        Quantizer(dict.fromkeys(layers, ("weight",)), double=False).pack(model)
    return model


def flash_attention():
    """Inside, attention keeps no scores, as on a card. The simulated device's own is torch's plain one."""

    def attend(query, key, value, mask, is_causal, scale):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, is_causal=is_causal, attn_mask=mask, scale=scale)[0]

    return mock.patch("instep.devices.ops.portable_attention.F", SimpleNamespace(scaled_dot_product_attention=attend))


def row_of(tokens):
    return TokenSequence(np.arange(tokens + 1) % 256, np.arange(tokens + 1) > 0)


def step(lm, rows):
    return lm.engine.step(rows, lm.forward.loss, cost=lambda row: len(row.ids) - 1, load=lm.forward.load)


def estimate_over_peak(world, method, precision, layouts, tokens, make=scaled_llama):
    """For each layout, which all have one strategy, with one row on each rank."""
    gc.collect()
    model = make(method)
    need = ModelSizes.of_model(model, trains=True)
    machine = replace(Machine.of(world, precision), tokens=tokens, runtime=0)
    before, ratios = world.accelerator.memory().used, []
    lm = make_language_model(model, torch.optim.AdamW, world, precision=precision, layout=layouts[0])
    for layout in layouts:
        lm.engine.saver.expected = lambda cost, items, savings=layout.expected: savings
        with flash_attention(), simulate() as device:
            step(lm, [row_of(tokens)] * world.size)
            ratios.append(estimate([need], layout, machine).total / (device.peak - before))
    return ratios

"""The memory model against the bytes that a device really holds, and the choice that follows from it."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from instep.devices import host_memory
from instep.engine.microbatch.budget import Savings
from instep.errors import InputError
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.planner import fastest_fitting
from instep.lm.memory.sizes import ModelSizes, ParameterCount
from instep.lm.model import make_language_model
from instep.testing.sim import simulate
from tests.tiny import gemma4_config, tiny_model

GB = 10**9
LLAMA_8B = ModelSizes(
    whole=ParameterCount(trained=8_030_261_248),
    block=ParameterCount(trained=218_112_000),
    outer=ParameterCount(trained=1_050_677_248),
    largest_trained=525_336_576,
    layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    key_heads=8,
    head_size=128,
    logits=128256,
)


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=384, num_hidden_layers=6, num_attention_heads=4
    )
    return tiny_model(config=config).bfloat16()


def test_parameters_are_counted_once_and_by_their_place():
    model = tiny_model()
    model.model.layers[1].mlp.requires_grad_(False)
    need = ModelSizes.of_model(model, trains=True)
    mlp = 3 * 32 * 48
    block = mlp + 2 * 32 * 32 + 2 * 32 * 16 + 2 * 32
    outer = 260 * 32 + 32
    assert (need.whole, need.outer) == (ParameterCount(2 * block + outer - mlp, mlp), ParameterCount(outer))
    assert ModelSizes.of_model(model, trains=False).whole == ParameterCount(0, 2 * block + outer)


def test_layers_of_unequal_sizes_count_as_the_largest():
    config = gemma4_config()
    config.per_layer_config = {1: {"head_dim": 16}}
    assert ModelSizes.of_model(tiny_model(config=config), trains=True).head_size == 16


def test_loading_never_holds_the_whole_model(ranks):
    def copies_in_loading(world):
        gc.collect()
        model = small_llama()
        whole = 4 * model.num_parameters()
        with simulate() as device:
            before = device.used
            make_language_model(model, torch.optim.AdamW, world, layout=Layout("shard", offload=True))
            return (device.peak - before) / whole

    assert ranks(2, "sim").run(copies_in_loading)[0] < 0.7


@pytest.mark.parametrize(
    ("devices", "memory", "expected"),
    [
        (8, 192, Layout("replicate")),
        (8, 96, Layout("shard-optimizer")),
        (8, 48, Layout("shard")),
        (8, 36, Layout("shard", expected=Savings(10))),
        (1, 80, Layout("replicate", offload=True)),
        (1, 40, Layout("shard", offload=True)),
    ],
)
def test_auto_takes_the_fastest_that_fits_and_says_why(devices, memory, expected):
    layout, reason = fastest_fitting([LLAMA_8B], Machine(devices, memory * GB, "bf16", on_host=False, tokens=2048))
    assert layout == expected
    assert f"of the {memory} GB" in reason and ("would need" in reason) == (layout != Layout())


def test_offloading_more_than_the_host_has_free_is_refused(ranks):
    def offload(world):
        words = r"Offloading needs \d+ kB of the host's memory .* each has 50 kB"
        with mock.patch.object(host_memory, "free_bytes", lambda: 100_000), pytest.raises(InputError, match=words):
            make_language_model(tiny_model(), torch.optim.AdamW, world, layout=Layout("shard", offload=True))

    ranks(2, "sim").run(offload)


def test_what_is_asked_for_is_kept_and_what_cannot_work_is_not_chosen():
    machine = Machine(8, 40 * GB, "bf16", on_host=False, tokens=2048)
    layout, reason = fastest_fitting([LLAMA_8B], machine, "replicate", offload=False, activation_checkpointing=False)
    assert layout == Layout(activation_checkpointing=False) and reason.startswith("nothing is expected to fit")
    assert fastest_fitting([LLAMA_8B], replace(machine, can_shard=False))[0].strategy == "shard-optimizer"
    layout, reason = fastest_fitting([LLAMA_8B], Machine(1, 40 * GB, "bf16", False, 2048, host_memory=64 * GB))
    assert not layout.offload and reason.startswith("nothing is expected to fit")
    assert not fastest_fitting([LLAMA_8B], replace(machine, memory=GB, on_host=True))[0].offload
    roomy = replace(machine, memory=160 * GB, longest_row=256)
    assert fastest_fitting([LLAMA_8B], roomy)[0] == Layout("shard-optimizer")

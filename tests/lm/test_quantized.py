"""4-bit weights and bases that are stored quantized, against bitsandbytes and against plain models."""

import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from instep.engine.parallel.placement import SHARDS_QUANTIZED
from instep.errors import InputError
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.hf import four_bit
from instep.lm.hf.deferred import fill
from instep.lm.hf.nf4 import Nf4Linear, Nf4Weight
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.memory.state import frozen_weight_bytes
from instep.lm.model import make_language_model
from instep.model_source import find_model
from tests.adapters import base_model, loaded_by_peft, logits, save_adapter
from tests.agreement import assert_same_step, gradient_error
from tests.hearing import notices
from tests.lm.steps import plain_steps, tuned_steps
from tests.quantized import SKIPPED, declare, in_bitsandbytes, in_fp8, in_mxfp4, save_wide, store
from tests.tiny import tiny_model

functional = pytest.importorskip("bitsandbytes").functional
CPU, LORA = torch.device("cpu"), Lora(4, 6)
BY_CHANNEL = {"config_groups": {"0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")

    def saved(family, dtype=torch.float32):
        path = folder / f"{family}-{dtype}"
        return str(path) if path.exists() else save_wide(path, family, dtype)

    return saved


def built(name, dtype=torch.float32, **settings):
    return build_model(ModelSpec(find_model(str(name)), **settings), dtype)


def assert_same_weights(found, expected):
    torch.testing.assert_close(dict(found.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)


def codes_on(world, weight):
    return four_bit.quantize(weight, world.device, double=True)


@pytest.mark.parametrize("shape", [(130, 192), (7, 33), (1, 32)])
def test_quantizing_gives_the_bits_of_bitsandbytes_on_any_device(ranks, monkeypatch, shape):
    monkeypatch.setattr(four_bit, "_HOST_PIECE", 128)
    monkeypatch.setattr(four_bit, "_KERNEL_PIECE", 4096)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[1:2] = 0
    packed, state = functional.quantize_4bit(weight, quant_type="nf4")
    single, double = four_bit.quantize(weight, CPU), four_bit.quantize(weight, CPU, double=True)
    assert torch.equal(single.packed, packed) and torch.equal(single.scales, state.absmax)
    codes = torch.cat([packed >> 4, packed & 15], 1).flatten()[: weight.numel()].long()
    expected = (state.code[codes] * state.absmax[torch.arange(len(codes)) // 64]).view(shape)
    for kernels in (False, True):
        assert torch.equal(single.dequantize(torch.float32, kernels=kernels), expected)
    torch.testing.assert_close(double.dequantize(torch.float32), expected, rtol=0.03, atol=0.03)

    (on_device,) = ranks(1, "sim").run(codes_on, weight)
    assert torch.equal(on_device.dequantize(torch.float32), double.dequantize(torch.float32))


def test_double_quantization_is_as_small_and_as_exact_as_that_of_bitsandbytes():
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact, ours = (four_bit.quantize(weight, CPU, double=double) for double in (False, True))
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
    errors = [(found - exact.dequantize(torch.float32)).norm() for found in (ours.dequantize(torch.float32), theirs)]
    assert 0 < errors[0] <= 1.01 * errors[1]
    assert sum(each.nbytes for each in Nf4Weight(ours).parameters()) == 256 * 256 * (4 + 8 / 64 + 32 / 64 / 256) / 8


@pytest.mark.parametrize(
    ("family", "double", "layouts"),
    [
        ("llama", True, [(3, "cpu", {"strategy": "shard"}), (1, "sim", {"strategy": "shard", "offload": True})]),
        ("qwen3_moe", False, [(1, "cpu", {}), (2, "cpu", {"strategy": "shard", "activation_checkpointing": True})]),
        ("gpt_oss", False, [(1, "cpu", {})]),
    ],
)
def test_a_qlora_step_is_a_plain_one_on_the_dequantized_weights(ranks, plain, tmp_path, family, double, layouts):
    experts = [] if family == "llama" else ["gate_up_proj", "down_proj"]
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": [f"experts.{name}" for name in experts]}
    adapter = save_adapter(tmp_path / "adapter", plain(family), targets)

    def by_peft(dequantized):
        model = loaded_by_peft(adapter, plain(family)).get_base_model()
        for name, weight in model.named_parameters():
            if dequantized and "_proj" in name and "lora_" not in name and not name.endswith("bias"):
                weight.data = four_bit.quantize(weight, CPU, double=double).dequantize(torch.float32)
        return model

    expected = plain_steps(partial(by_peft, True))
    assert gradient_error(expected[0][1], plain_steps(partial(by_peft, False))[0][1]) > 0.01
    make = partial(built, adapter, lora=LORA, quantize="nf4", double_quant=double, quantize_experts=True)
    assert not any(weight.dim() == 3 for weight in make().parameters())
    for size, device, layout in layouts:
        for steps, *_ in ranks(size, device).run(partial(tuned_steps, **layout), make, 128):
            for found, wanted in zip(steps, expected, strict=True):
                assert_same_step(found, wanted)


def embedding_device(world, make_model):
    model = make_model()
    make_language_model(model, None, world, layout=Layout(host_embedding=True))
    return model.get_input_embeddings().weight.device.type


def test_an_embedding_on_the_host_changes_no_step(ranks, plain, tmp_path):
    adapter = save_adapter(tmp_path, plain("llama"), {"trainable_token_indices": list(range(4, 200, 9))})
    make, sim = partial(built, adapter, lora=LORA, quantize="nf4"), ranks(1, "sim")
    ((expected, *_),) = ranks(1).run(tuned_steps, make, 128)
    for strategy in ("replicate", "shard"):
        ((steps, *_),) = sim.run(partial(tuned_steps, strategy=strategy, host_embedding=True), make, 128)
        for found, wanted in zip(steps, expected, strict=True):
            assert_same_step(found, wanted)
    assert sim.run(embedding_device, make) == ["cpu"]
    assert sim.run(embedding_device, partial(tiny_model, "llama")) != ["cpu"]  # it is the LM head too


@pytest.mark.parametrize(("double", "experts"), [(False, False), (True, True)])
def test_the_plan_counts_what_the_model_holds(plain, double, experts):
    settings = {"lora": LORA, "quantize": "nf4", "double_quant": double, "quantize_experts": experts}
    spec = ModelSpec(find_model(plain("qwen3_moe")), **settings)
    model, planned = build_model(spec), ModelSizes.of(spec)
    assert replace(ModelSizes.of_model(model, trains=True), bytes_per_quantized=planned.bytes_per_quantized) == planned
    held = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    one, two = (Machine(processes, 1e9, "fp32", False, 64) for processes in (1, 2))
    assert frozen_weight_bytes(planned, Layout(), one) == pytest.approx((held, 0), rel=1e-3)
    embedding = model.get_input_embeddings().weight.nbytes
    apart = frozen_weight_bytes(planned, Layout("shard", host_embedding=True), two)
    whole = 0 if SHARDS_QUANTIZED else sum(w.nbytes for w in model.parameters() if not w.is_floating_point())
    assert apart == pytest.approx(((held + whole - embedding) / 2, embedding), rel=1e-3)


def packed_bytes_held(world, make_model):
    model = make_model()
    lm = make_language_model(model, None, world, layout=Layout("shard"))
    assert lm.engine.strategy == "shard"
    return sum(weight.to_local().nbytes for name, weight in model.named_parameters() if name.endswith("packed"))


@pytest.mark.skipif(not SHARDS_QUANTIZED, reason="this torch can't shard integers")
def test_each_rank_holds_its_share_of_the_4_bit_weights(ranks, plain):
    make = partial(built, plain("qwen3_moe"), quantize="nf4", quantize_experts=True)
    whole = sum(weight.nbytes for name, weight in make().named_parameters() if name.endswith("packed"))
    assert ranks(2).run(packed_bytes_held, make) == [whole // 2] * 2


def test_4_bit_experts_keep_no_stack_for_backward(plain):
    def stacks_kept(**settings):
        model, kept = built(plain("qwen3_moe"), lora=LORA, quantize="nf4", **settings), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.numel()), lambda nothing: nothing
        ):
            model(torch.tensor([[1, 2, 3]]))
        return sum(count >= 11 * 64 * 64 for count in kept)

    assert stacks_kept(quantize_experts=True) == 0 < stacks_kept()


FORMS = {
    "FP8 in blocks that leave a rest": (
        "qwen3_moe", partial(in_fp8, 24, 48, "_scale_inv", {"quant_method": "fp8", "weight_block_size": [24, 48]})
    ),
    "FP8 by tensor": ("llama", partial(in_fp8, 64, 64, "_scale", {"quant_method": "fp8"})),
    "FP8 by channel": ("llama", partial(in_fp8, 1, 64, "_scale", {"quant_method": "compressed-tensors", **BY_CHANNEL})),
    "MXFP4": ("gpt_oss", in_mxfp4),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_fp8_and_mxfp4_load_as_the_models_that_they_stand_for(plain, tmp_path, form):
    family, make = FORMS[form]
    stored, decoded = store(plain(family, torch.bfloat16), tmp_path, *make())
    with notices() as said:
        model = built(stored, "auto")
    assert len(said) == 1 and f"is stored in {form.split()[0]}" in said[0]
    assert_same_weights(model, built(decoded, "auto"))
    assert torch.equal(logits(model.float()), logits(built(decoded)))
    assert not hasattr(model.config, "quantization_config")
    in_4_bits = {"quantize": "nf4", "quantize_experts": True}
    assert_same_weights(built(stored, **in_4_bits), built(decoded, **in_4_bits))


@pytest.mark.parametrize(("family", "double", "kind"), [("qwen3_moe", True, "nf4"), ("llama", False, "fp4")])
def test_a_bitsandbytes_release_is_taken_bit_for_bit(plain, tmp_path, family, double, kind):
    stored, decoded = store(plain(family), tmp_path, *in_bitsandbytes(double, kind))
    with notices() as said:
        model = build_model(ModelSpec.of_saved(find_model(stored)))
    assert not said
    layer, tensors = model.model.layers[0].self_attn.q_proj, load_file(f"{stored}/model.safetensors")
    assert torch.equal(layer.packed, tensors["model.layers.0.self_attn.q_proj.weight"])
    assert not isinstance(model.get_submodule(SKIPPED).q_proj, Nf4Linear)
    assert not any(weight.dim() == 3 for weight in model.parameters())
    assert torch.equal(logits(model), logits(built(decoded)))
    assert_same_weights(built(stored), base_model(decoded))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with gptq, which"),
        ({"quant_method": "awq"}, "quantized with awq, which"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}}},
            r"compressed-tensors \(int4\)",
        ),
    ],
)
def test_other_formats_are_refused_by_name(plain, tmp_path, settings, words):
    declare(shutil.copytree(plain("llama"), tmp_path / "model"), settings)
    with pytest.raises(InputError, match=words):
        built(tmp_path / "model")


@pytest.mark.parametrize(
    ("scales", "words"), [(None, "is in FP8, but has no scales"), (torch.ones(5, 7), "which fits no blocks of")]
)
def test_fp8_without_fitting_scales_is_refused(plain, tmp_path, scales, words):
    stored, _ = store(plain("llama"), tmp_path, *FORMS["FP8 by tensor"][1]())
    name, path = "model.layers.0.mlp.up_proj.weight_scale", f"{stored}/model.safetensors"
    tensors = load_file(path) | {name: scales}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, path, {"format": "pt"})
    with pytest.raises(InputError, match=words):
        built(stored)


def test_deferred_weights_take_no_memory_and_come_from_the_file_that_was_opened(plain, tmp_path):
    folder = shutil.copytree(plain("qwen3_moe"), tmp_path / "model")
    models = [build_model(ModelSpec(find_model(str(folder))), "auto", deferred=True) for _ in range(2)]
    matrices = [weight for weight in models[0].model.layers.parameters() if weight.dim() > 1]
    assert {weight.untyped_storage().nbytes() for weight in matrices} == {4}

    os.rename(folder / "model.safetensors", folder / "old")
    shutil.copy(f"{plain('llama')}/model.safetensors", folder)
    fill(*models[0].parameters())
    assert_same_weights(models[0], base_model(plain("qwen3_moe")))
    with open(folder / "old", "ab") as file:
        file.write(b"more")
    with pytest.raises(InputError, match="was overwritten"):
        fill(*models[1].parameters())

"""The plan's estimate of a vision tower's activations, beside the simulated device's peak."""

import gc
from unittest import mock

import pytest
import torch
import transformers

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.lm.building import ModelSpec, build_model
from instep.lm.model import make_language_model
from instep.model_source import find_model
from instep.testing.sim import simulate
from instep.workflows.plan.config import plan_config_class
from instep.workflows.plan.run import plan
from tests import images
from tests.lm.peaks import flash_attention, step
from tests.tiny import write_rows

# Towers that are large beside the language model, and that have the proportions of real ones.
SIGLIP = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "image_size": 64}
QWEN = {"hidden_size": 64, "intermediate_size": 192, "depth": 4}
TOWERS = {
    "idefics3": (SIGLIP, {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}),
    "gemma3": (SIGLIP, {"size": {"height": 64, "width": 64}}),
    "qwen2_vl": ({"embed_dim": 64, "depth": 4}, {}),
    "qwen2_5_vl": (QWEN, {}),
    "qwen3_vl": (QWEN, {}),
}


def saved(folder, family):
    config, (tower, processor) = images.CONFIGS[family](), TOWERS[family]
    config.vision_config.update(tower)
    if family == "idefics3":
        config.scale_factor = 8
    with mock.patch.dict(images.CONFIGS, {family: lambda: config}):
        model = images.save_vision_model(folder / "model", family)
    if processor:
        name = f"{family.capitalize()}ImageProcessorPil"
        getattr(transformers, name)(**processor).save_pretrained(model)
    images.picture(0, (64, 64)).save(folder / "0.png")
    data = write_rows(folder / "rows.jsonl", [{"messages": [images.asking(0), images.reply("a")]}])
    return {"model": model, "data": data} | ({} if processor else {"image_size": 64})


def flash(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)[0]


def estimate_over_peak(world, settings, trains, precision):
    gc.collect()
    config, source = DataConfig(**settings), find_model(settings["model"])
    tokenizer = load_tokenizer(source, config)
    data = prepare(config, tokenizer, seed=0)
    options = {"images": tokenizer.images, "image_tokens": data.image_tokens, "train_vision": trains}
    lm = make_language_model(build_model(ModelSpec(source)), torch.optim.SGD, world, precision=precision, **options)
    with flash_attention(), mock.patch("torch.nn.functional.scaled_dot_product_attention", flash):
        step(lm, data.train[0])  # so that the gradients exist
        lm.forward.vision.tower.forget()
        before = world.accelerator.memory().used
        with simulate() as device:
            step(lm, data.train[0])
    activations = lm.micro_batch_size.activations
    return activations.in_step(int(data.train.lengths[0]), lm.micro_batch_size.layout.expected) / (device.peak - before)


CASES = [("idefics3", True, "fp32"), ("gemma3", False, "fp32")]
WIDER = [(family, trains, precision) for family in TOWERS for trains in (False, True) for precision in ("fp32", "bf16")]
CASES += [pytest.param(*case, marks=pytest.mark.sweep) for case in WIDER if case not in CASES]


@pytest.mark.parametrize(("family", "trains", "precision"), CASES)
def test_a_step_peaks_in_the_tower_where_the_estimate_says(ranks, tmp_path, family, trains, precision):
    [ratio] = ranks(1, "sim").run(estimate_over_peak, saved(tmp_path, family), trains, precision)
    assert 0.85 < ratio < 1.2


def test_the_plan_counts_the_datas_largest_image_or_the_one_that_the_flags_allow(tmp_path):
    settings = saved(tmp_path, "qwen2_5_vl") | {"device_memory": "1GB", "max_length": 128, "micro_tokens": 128}

    def planned(*without, **changes):
        given = {name: value for name, value in settings.items() if name not in without}
        made = plan("sft", plan_config_class("sft")(**given, **changes))
        return made.needs[0].tower.image_tokens, made.options[0].estimate.activations

    text, frozen, trained = planned("data", "image_size"), planned(), planned(train_vision=True)
    assert (text[0], frozen[0], planned("data")[0]) == (0, 64, 64) and text[1] < frozen[1] < trained[1] / 2
    assert planned("data", "image_size", train_vision=True)[0] == 128

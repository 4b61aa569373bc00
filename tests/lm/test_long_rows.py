"""A language model's savings: they agree with the plain step, peak where the planner says, and are chosen in time."""

import pytest
import torch

import instep
from instep.engine.microbatch.budget import Savings
from instep.lm.hf.nf4 import Quantizer
from instep.lm.lora.inject import add_adapters
from instep.lm.lora.targets import linear_layers
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model, size_micro_batches
from instep.testing.sim import simulate
from tests.agreement import assert_same_step
from tests.lm.peaks import LAYERS, estimate_over_peak, flash_attention, row_of, scaled_llama, step
from tests.lm.steps import BATCHES, plain_steps, trained
from tests.tiny import ARCHITECTURES, tiny_model

EVERYTHING = Savings(2, offloaded=True, tiled=True)
EACH = [Savings(1), Savings(2, offloaded=True), Savings(tiled=True), EVERYTHING]
LADDER = [Savings(), Savings(2), Savings(LAYERS), Savings(LAYERS, True), Savings(LAYERS, True, True)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0)


def adapted(method, architecture="llama"):
    model = tiny_model(architecture)
    layers = list(linear_layers(model).values())
    if method != "full":
        add_adapters(model, 2, 4, (), seed=0)
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data.normal_(0, 0.2)
    if method == "qlora":
        Quantizer(dict.fromkeys(layers, ("weight",)), double=False).pack(model)
    return model


def steps_with(world, make, layout, all_savings):
    lm, steps = make_language_model(make(), sgd, world, layout=layout), []
    assert lm.engine.saver.tileable
    for savings in all_savings:
        lm.engine.saver.expected = lambda cost, items, savings=savings: savings
        report = lm.engine.step(BATCHES[1], lm.forward.loss, weight=trained, load=lm.forward.load)
        steps.append((report.loss, lm.engine.gradients()))
    return steps


def assert_savings_agree(pool, make, layout, all_savings):
    (expected,) = plain_steps(make, BATCHES[1:])
    for found in pool.run(steps_with, make, layout, all_savings)[0]:
        assert_same_step(found, expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_agrees_under_each_saving(ranks, architecture):
    assert_savings_agree(ranks(1), lambda: tiny_model(architecture), Layout(), EACH)


@pytest.mark.parametrize(
    ("method", "layout", "all_savings"),
    [
        ("full", Layout(), EACH),
        ("full", Layout("shard"), [EVERYTHING]),
        ("lora", Layout("shard-optimizer", offload=True), [EVERYTHING]),
        ("qlora", Layout("shard", offload=True, offload_activations=True), [Savings(tiled=True)]),
    ],
)
def test_the_simulated_device_agrees_under_every_strategy_and_with_adapters(ranks, method, layout, all_savings):
    assert_savings_agree(ranks(2, "sim"), lambda: adapted(method), layout, all_savings)


def test_an_mlp_that_mixes_positions_is_not_tiled():
    model = tiny_model()
    mixing, plain = (layer.mlp for layer in model.model.layers)
    mixing.up_proj.register_forward_hook(lambda module, args, output: output.cumsum(1))
    with instep.start("cpu") as world:
        tileable = make_language_model(model, sgd, world).engine.saver.tileable
    assert plain in tileable and model.model.norm in tileable and mixing not in tileable


@pytest.mark.parametrize(("method", "precision", "ladder"), [("full", "fp32", LADDER), ("qlora", "bf16", LADDER[-1:])])
def test_the_device_peaks_within_a_tenth_of_the_estimate(ranks, method, precision, ladder):
    layouts = [Layout(expected=savings) for savings in ladder]
    (ratios,) = ranks(1, "sim").run(estimate_over_peak, method, precision, layouts, 1024)
    assert ratios == pytest.approx([1] * len(ladder), abs=0.1)


def test_micro_batches_fill_the_memory_and_only_a_long_row_is_checkpointed_and_only_in_part(ranks):
    def train(world):
        lm, free = make_language_model(scaled_llama(), sgd, world), 12_000_000
        with flash_attention(), simulate(free=free) as device:
            size_micro_batches([lm], None)
            tokens = lm.engine.memory_plan.step_cost
            assert step(lm, [row_of(tokens)]).retries == 0
            assert 0.6 < (device.peak - device.used) / free < 0.9
            assert step(lm, [row_of(3 * tokens // 2)]).retries == 0
        chosen = [lm.engine.saver.expected(cost, 1) for cost in (tokens, 3 * tokens // 2, 100 * tokens)]
        assert chosen == [Savings(), Savings(2), Savings(LAYERS, True, True)]
        size_micro_batches([lm], None)
        assert lm.engine.memory_plan.step_cost == world.accelerator.fastest_micro_tokens > tokens

    ranks(1, "sim").run(train)

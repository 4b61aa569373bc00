"""Whole steps of tiny models on the GPU's layer kernels, against the plain loop over the unmodified model."""

from collections import Counter
from functools import partial

import pytest
import torch

import instep
from instep.devices.triton import cross_entropy, gated_activation, rms_norm, rope
from instep.engine.microbatch.budget import Savings
from instep.lm.forward import probe
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from tests.agreement import assert_same_step, gradient_error
from tests.kernels.layer_kit import all_on, widening_matmuls
from tests.lm.steps import FAST, plain_steps, sequences, trained
from tests.lm.with_adapters import adapted_model
from tests.tiny import tiny_model

BATCH = sequences(2, (8, 3))
KERNELS = rms_norm._forward, rms_norm._backward, rope._rope, gated_activation._gate, cross_entropy._read
pytestmark = pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")


@pytest.fixture
def world(device, monkeypatch):
    monkeypatch.setattr(probe, "_LENGTHS", (6, 2, 3))  # the interpreter takes its time over each token
    monkeypatch.setattr(probe, "_SHARED", 2)
    with instep.start(device.type) as world, widening_matmuls():
        monkeypatch.setattr(type(world.accelerator), "layer_kernels", lambda _: all_on(device))
        yield world


@pytest.fixture
def launches(monkeypatch):
    counts = Counter()
    for kernel in KERNELS:

        def run(*args, name=kernel.fn.__name__, launch=kernel.run, **kwargs):
            counts[name] += 1
            return launch(*args, **kwargs)

        monkeypatch.setattr(kernel, "run", run)
    return counts


def load(world, make, precision="fp32", **layout):
    settings = {"micro_tokens": 64, "precision": precision, "layout": Layout(**layout)}
    language_model = make_language_model(make(), lambda p: torch.optim.SGD(p, lr=0), world, **settings)
    assert language_model.forward.fast_paths == FAST
    return language_model


def step(language_model, loss=None):
    engine, forward = language_model.engine, language_model.forward
    report = engine.step(BATCH, loss or forward.loss, weight=trained, cost=lambda row: len(row.ids), load=forward.load)
    return report.loss, engine.gradients()


@pytest.mark.parametrize(
    ("architecture", "make", "checkpointing", "norms"),
    [
        ("llama", tiny_model, False, 5),
        ("qwen3", tiny_model, True, 9),
        ("gemma2", tiny_model, False, 9),
        ("gemma3", adapted_model, False, 13),
        ("llama", adapted_model, True, 5),
    ],
)
def test_a_step_agrees_with_the_plain_loop(world, launches, caplog, architecture, make, checkpointing, norms):
    make = partial(make, architecture)
    language_model = load(world, make, activation_checkpointing=checkpointing)
    launches.clear()
    assert_same_step(step(language_model), plain_steps(make, [BATCH])[0])
    assert not [message for message in caplog.messages if "slower" in message]
    passes = 2 if checkpointing else 1
    assert launches["_forward"] == passes * (norms - 1) + 1
    assert launches["_backward"] >= norms - 1  # under LoRA the first norm's input needs no gradient
    assert (launches["_rope"], launches["_gate"], launches["_read"]) == (2 * passes + 2, 2 * passes + 2, 1)


def test_tiles_agree_and_no_norm_is_computed_early_for_them(world, launches):
    language_model = load(world, tiny_model)
    language_model.engine.saver.expected = lambda cost, items: Savings(tiled=True)
    launches.clear()
    assert_same_step(step(language_model), plain_steps(tiny_model, [BATCH])[0])
    assert launches["_forward"] == 2 * launches["_backward"]  # each tile's runs again in backward


def test_a_step_in_half_precision_is_as_near_as_the_plain_models_for_any_loss(world):
    make = partial(tiny_model, "granite")  # it scales its logits and its residual branches
    language_model, (_, expected) = load(world, make, "fp16"), plain_steps(make, [BATCH])[0]
    rounding = gradient_error(plain_steps(lambda: make().half(), [BATCH])[0][1], expected)
    for loss in (None, lambda *micro: language_model.forward.sequence_losses(*micro).sum()):
        assert gradient_error(step(language_model, loss)[1], expected) < 2 * rounding < 0.05


def test_a_block_adds_once_forward_and_no_parameter_gets_a_gradient_of_its_own(world):
    language_model, seen = load(world, partial(tiny_model, "mistral"), "fp16"), set()
    for name, parameter in language_model.model.model.layers.named_parameters():
        parameter.register_hook(lambda gradient, name=name: None if gradient is None else seen.add(name))
    sums = []
    for layer in language_model.model.model.layers:
        layer.post_attention_layernorm.register_forward_pre_hook(
            lambda _, inputs: sums.append(inputs[0].grad_fn.name())
        )
    step(language_model)
    assert (seen, set(sums)) == (set(), {"_NormBackward"})


def test_without_gradients_it_gives_the_models_logits(world):
    model, ids = load(world, partial(adapted_model, "qwen3")).model, torch.from_numpy(BATCH[0].ids)[None]
    model.set_attn_implementation("eager")
    with torch.inference_mode():
        found, expected = model(ids.to(world.device)).logits.cpu(), adapted_model("qwen3")(ids).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)

"""Which layers get the device's kernels. test_same_step.py shows that they leave every architecture's step as it is."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama

import instep
from instep.devices.cpu import native
from instep.devices.cpu.layers import CompiledLayers
from instep.engine.blocks import Stage, has_transform
from instep.lm.model import make_language_model
from tests.lm.steps import BATCHES, FAST, assert_agrees, plain_steps, tuned_steps
from tests.tiny import ARCHITECTURES, tiny_model

pytestmark = pytest.mark.skipif(native.for_this_chip() is None, reason="there are no compiled kernels here")


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


@pytest.mark.parametrize(
    ("architecture", "norms", "rotations"),
    [("llama", 5, 4), ("qwen3", 9, 4), ("gemma2", 9, 4), ("phi3", 5, 4), ("gpt2", 0, 0)],
)
def test_a_micro_batch_runs_the_kernels(world, monkeypatch, architecture, norms, rotations):
    own_rope, calls, run = modeling_llama.apply_rotary_pos_emb, Counter(), native.Native.run
    language_model = make_language_model(tiny_model(architecture), None, world)
    monkeypatch.setattr(native.Native, "run", lambda self, name, *rest: (calls.update([name]), run(self, name, *rest)))
    language_model.engine.map(BATCHES[1], language_model.forward.log_probs, load=language_model.forward.load)
    assert (calls["normalize"], calls["rotate"]) == (norms, rotations)
    assert calls["attend"] == (0 if architecture == "gemma2" else 2)  # its scores have a soft cap
    assert modeling_llama.apply_rotary_pos_emb is own_rope


def test_other_models_keep_their_own_rope_while_a_patched_layer_runs_and_after_it_fails(world, monkeypatch):
    model, other, ids = tiny_model(), tiny_model(), torch.arange(5)[None]
    language_model = make_language_model(model, None, world)
    own_rope, rotated = modeling_llama.apply_rotary_pos_emb, []
    monkeypatch.setattr(CompiledLayers, "rotate", lambda *args: rotated.append(args))

    def run_the_other_and_fail(*_):
        assert modeling_llama.apply_rotary_pos_emb is not own_rope
        with ThreadPoolExecutor(1) as pool:
            pool.submit(other, ids).result()
        raise ZeroDivisionError

    model.model.layers[0].self_attn.q_proj.register_forward_hook(run_the_other_and_fail)
    with pytest.raises(ZeroDivisionError):
        language_model.forward.log_probs(model, language_model.forward.load(BATCHES[1]))
    assert rotated == []
    assert modeling_llama.apply_rotary_pos_emb is own_rope


def test_no_matrix_gets_a_gradient_of_its_own_in_a_step(world):
    language_model, seen = make_language_model(tiny_model(), lambda p: torch.optim.SGD(p, lr=0), world), set()
    for name, parameter in language_model.model.named_parameters():
        if parameter.dim() == 2:
            parameter.register_hook(lambda gradient, name=name: None if gradient is None else seen.add(name))
    language_model.engine.step(BATCHES[1], language_model.forward.loss, load=language_model.forward.load)
    assert not seen
    assert all(gradient.any() for gradient in language_model.engine.gradients().values())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
@pytest.mark.parametrize("micro_tokens", [30, 400])
def test_a_tied_weight_sums_the_gradients_of_the_embedding_and_the_lm_head(world, precision, tolerance, micro_tokens):
    def make():
        config = ARCHITECTURES["llama"]()
        config.tie_word_embeddings = True
        return tiny_model(config=config)

    steps, *_ = tuned_steps(world, make, micro_tokens, precision=precision)
    for (_, found), (_, expected) in zip(steps, plain_steps(make), strict=True):
        assert "lm_head.weight" not in expected
        name = "model.embed_tokens.weight"
        assert (found[name] - expected[name]).norm() < tolerance * expected[name].norm()


class CentredRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


def test_layers_that_only_look_like_the_usual_ones_keep_their_own_code(world):
    model = tiny_model()
    first, second = model.model.layers
    first.input_layernorm.__class__ = CentredRMSNorm
    make_language_model(model, None, world)
    assert not has_transform(first.input_layernorm, Stage.KERNELS)
    for layer in (first.mlp.up_proj, first.self_attn, second.input_layernorm):
        assert has_transform(layer, Stage.KERNELS)


def test_kernels_that_change_the_outputs_are_dropped_with_a_notice(world, monkeypatch, caplog):
    monkeypatch.setattr(CompiledLayers, "rms_norm", lambda self, x, weight, epsilon, offset: x * weight)
    result = tuned_steps(world, tiny_model, 400)
    assert result[1] == FAST
    assert len(caplog.messages) == 1 and "run on torch's own kernels" in caplog.messages[0]
    assert_agrees([result], tiny_model)


def test_without_compiled_kernels_the_step_is_the_same(world, monkeypatch):
    monkeypatch.setattr(native, "for_this_chip", lambda: None)
    monkeypatch.delattr(native.Native, "run")
    assert_agrees([tuned_steps(world, tiny_model, 400)], tiny_model)

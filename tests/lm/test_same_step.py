"""The tuned path against a plain loop, one row at a time, over the unmodified transformers model."""

import pytest
import torch
import transformers

import instep
from instep.lm.forward.logprobs import FastPaths
from instep.lm.model import make_language_model
from instep.testing.faults import Fault
from tests.agreement import gradient_error
from tests.lm.steps import FAST, LAYOUTS, assert_agrees, plain_steps, sequences, trained, tuned_steps
from tests.tiny import ARCHITECTURES, VOCABULARY, tiny_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_layout_agrees_with_the_plain_loop(ranks, architecture):
    def make():
        return tiny_model(architecture)

    results = [result for size, tokens in LAYOUTS for result in ranks(size).run(tuned_steps, make, tokens)]
    assert_agrees(results, make)
    assert {fast_paths for _, fast_paths, _ in results} == {FAST}
    assert gradient_error(results[0][0][0][1], plain_steps(make, shift=1)[0][1]) > 0.1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sharded_weights_agree_however_often_each_rank_calls_the_model(ranks, architecture):
    def make():
        return tiny_model(architecture)

    activation_checkpointing = architecture in ("llama", "qwen2_moe")
    assert_agrees(
        ranks(2).run(
            lambda world: tuned_steps(
                world, make, 400, strategy="shard", activation_checkpointing=activation_checkpointing
            )
        ),
        make,
    )


@pytest.mark.parametrize("strategy", ["replicate", "shard"])
def test_a_model_stored_in_bf16_is_probed_and_trained_in_fp32(ranks, strategy):
    def make():
        model = tiny_model()
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        return model

    results = ranks(2).run(lambda world: tuned_steps(world, make, 400, strategy=strategy))
    assert results[0][1] == FAST
    assert_agrees(results, lambda: make().float())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "phi3", "gpt2", "qwen3_5"])
def test_a_device_with_fixed_shapes_agrees_too(ranks, architecture):
    def make():
        return tiny_model(architecture)

    assert_agrees(ranks(1, "sim", env={"INSTEP_SIM_LIMITS": "all"}).run(tuned_steps, make, 128), make)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3"])
def test_activation_checkpointing_gives_the_same_step(ranks, architecture):
    def make():
        return tiny_model(architecture)

    results = ranks(1).run(tuned_steps, make, 60, Fault("oom", phase="backward"))
    assert results[0][2].shortfalls[0][1].checkpointed
    assert_agrees(results, make)


def test_dynamic_rope_scaling_depends_on_no_other_row(ranks):
    def make():
        config = ARCHITECTURES["llama"]()
        config.max_position_embeddings = 30
        config.rope_parameters = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
        return tiny_model(config=config)

    results = ranks(1).run(tuned_steps, make, 400)
    assert results[0][1] == FAST
    assert_agrees(results, make)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "opt"])
def test_half_precision_stays_close(ranks, architecture, precision):
    def make():
        return tiny_model(architecture)

    ((steps, *_),) = ranks(1).run(lambda world: tuned_steps(world, make, 100, precision=precision))
    loss, grads = plain_steps(make)[0]
    assert steps[0][0] == pytest.approx(loss, rel=0.01)
    assert 1e-5 < gradient_error(steps[0][1], grads) < 0.1


def test_five_updates_follow_the_plain_loop(ranks):
    batches = [sequences(seed) for seed in range(5)]

    def train(world):
        language_model = make_language_model(tiny_model(), lambda p: torch.optim.SGD(p, lr=0.3), world, micro_tokens=64)
        step = language_model.engine.step
        return [
            step(batch, language_model.forward.loss, weight=trained, load=language_model.forward.load).loss
            for batch in batches
        ]

    model, expected = tiny_model(), []
    for batch in batches:
        ((loss, grads),) = plain_steps(lambda: model, [batch])
        expected.append(loss)
        for name, parameter in model.named_parameters():
            parameter.data -= 0.3 * grads[name]
    assert ranks(2).run(train) == [pytest.approx(expected, rel=1e-4)] * 2


def with_a_twist(twist):
    """A Llama that does something which its config does not tell."""
    model = tiny_model()
    if twist == "logits":
        model.register_forward_hook(lambda module, args, output: type(output)(logits=output.logits * 1.02))
    elif twist == "mixing":
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
    elif twist == "window":  # longer than the probe, and Llama takes no notice of it
        model.config.sliding_window = 20
    elif twist == "restart":  # tells packed rows apart by their positions, which a shared prompt defeats

        def add_row_sums(module, args, kwargs, output):
            rows = (kwargs["position_ids"] == 0).cumsum(1)
            return output + 0.1 * (rows[:, :, None] == rows[:, None, :]).float().tril() @ output

        model.model.layers[0].register_forward_hook(add_row_sums, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("twist", "fast_paths", "words"),
    [
        ("logits", FastPaths(packing=True, sharing=True), "logits are computed at every position"),
        ("mixing", FastPaths(chunked_head=True), "rows are run one at a time"),
        ("window", FastPaths(chunked_head=True), "rows are run one at a time"),
        ("restart", FastPaths(packing=True, chunked_head=True), "shared prompt once for each row"),
    ],
)
def test_each_fast_path_falls_back_alone_with_a_notice(caplog, twist, fast_paths, words):
    with instep.start("cpu") as world:
        result = tuned_steps(world, lambda: with_a_twist(twist), 400)
    assert result[1] == fast_paths
    assert len(caplog.messages) == 1 and words in caplog.messages[0]
    assert_agrees([result], lambda: with_a_twist(twist))


def test_a_model_without_attention_trains_a_row_at_a_time(ranks):
    def make():
        config = transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4)
        return tiny_model(config=config)

    results = ranks(1).run(tuned_steps, make, 400)
    assert not results[0][1].packing
    assert_agrees(results, make)

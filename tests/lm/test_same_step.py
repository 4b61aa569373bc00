"""The tuned path against a plain loop, one row at a time, over the unmodified transformers model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import instep
from instep.data.tokenized.sequence import Sequence
from instep.lm.forward.logprobs import Route
from instep.lm.memory.planner import Layout
from instep.lm.model import make_policy
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.tiny import ARCHITECTURES, VOCABULARY, tiny_model

FAST = Route(packing=True, sharing=True, chunked_head=True)
LAYOUTS = [(1, 400), (1, 30), (2, 400), (3, 30)]


def sequences(seed, lengths=(90, 3, 41, 40, 17, 25, 25)):
    """Three begin alike, two of them for longer, and two are the same. Phi-3's frequencies change after 40."""
    random = np.random.RandomState(seed)
    rows = [random.randint(4, VOCABULARY, length) for length in lengths]
    if len(rows) == 7:
        rows[3][:10], rows[4][:14] = rows[5][:10], rows[5][:14]
        rows[6] = rows[5]
    weights = [(random.rand(len(ids)) < 0.5) * random.choice([1.0, 1.0, 0.5]) for ids in rows]
    for own in weights:
        own[0], own[-2] = 0, 1
    return [Sequence(ids, own.astype(np.float32)) for ids, own in zip(rows, weights, strict=True)]


# The second has fewer rows than there are ranks.
BATCHES = [sequences(0), sequences(1, (33, 5))]


def trained(sequence):
    return np.count_nonzero(sequence.weights)


def plain_steps(make_model, batches=BATCHES, shift=0):
    model, steps = make_model(), []
    for batch in batches:
        model.zero_grad()
        total = 0
        for row in batch:
            ids, weights = torch.from_numpy(row.ids), torch.from_numpy(np.roll(row.weights, shift))
            model(ids[None, :1])  # dynamic rotary scaling remembers a long row until it sees a short one
            losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            total = total + (losses * weights[1:]).sum() / sum(map(trained, batch))
        total.backward()
        steps.append((total.item(), gradients(model.named_parameters())))
    return steps


def tuned_steps(world, make_model, micro_tokens, *faults, precision="fp32", **layout):
    settings = {"micro_tokens": micro_tokens, "precision": precision, "layout": Layout(**layout)}
    policy = make_policy(make_model(), lambda p: torch.optim.SGD(p, lr=0), world, **settings)
    engine, forward, steps = policy.engine, policy.forward, []
    with inject(world, *faults):
        for batch in BATCHES:
            report = engine.step(batch, forward.loss, weight=trained, cost=lambda row: len(row.ids), load=forward.load)
            steps.append((report.loss, engine.gradients()))
    return steps, forward.route, engine.memory_plan


def assert_agrees(results, make_model):
    expected = plain_steps(make_model)
    for steps, *_ in results:
        for found, reference in zip(steps, expected, strict=True):
            assert_same_step(found, reference)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_layout_agrees_with_the_plain_loop(ranks, architecture):
    def make():
        return tiny_model(architecture)

    results = [result for size, tokens in LAYOUTS for result in ranks(size).run(tuned_steps, make, tokens)]
    assert_agrees(results, make)
    assert {route for _, route, _ in results} == {Route(chunked_head=True) if architecture == "qwen3_5" else FAST}
    assert gradient_error(results[0][0][0][1], plain_steps(make, shift=1)[0][1]) > 0.1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sharded_weights_agree_however_often_each_rank_calls_the_model(ranks, architecture):
    def make():
        return tiny_model(architecture)

    recompute = architecture in ("llama", "qwen2_moe")
    assert_agrees(
        ranks(2).run(lambda world: tuned_steps(world, make, 400, strategy="shard", recompute=recompute)), make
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
    assert results[0][2].recompute
    assert_agrees(results, make)


def test_dynamic_rotary_scaling_depends_on_no_other_row(ranks):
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
        policy = make_policy(tiny_model(), lambda p: torch.optim.SGD(p, lr=0.3), world, micro_tokens=64)
        step = policy.engine.step
        return [step(batch, policy.forward.loss, weight=trained, load=policy.forward.load).loss for batch in batches]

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
    ("twist", "route", "words"),
    [
        ("logits", Route(packing=True, sharing=True), "logits are computed at every position"),
        ("mixing", Route(chunked_head=True), "rows are run one at a time"),
        ("window", Route(chunked_head=True), "rows are run one at a time"),
        ("restart", Route(packing=True, chunked_head=True), "shared prompt once for each row"),
    ],
)
def test_each_saving_falls_back_alone_with_a_notice(caplog, twist, route, words):
    with instep.start("cpu") as world:
        result = tuned_steps(world, lambda: with_a_twist(twist), 400)
    assert result[1] == route
    assert len(caplog.messages) == 1 and words in caplog.messages[0]
    assert_agrees([result], lambda: with_a_twist(twist))


def test_a_model_without_attention_trains_a_row_at_a_time(ranks):
    def make():
        config = transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4)
        return tiny_model(config=config)

    results = ranks(1).run(tuned_steps, make, 400)
    assert not results[0][1].packing
    assert_agrees(results, make)

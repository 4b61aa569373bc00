"""Recurrent and convolutional layers on packed rows and in the fast decoder. `test_families` has whole families."""

import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import instep
from instep.devices.ops.paged_attention import PAGE
from instep.devices.trial import relative_error
from instep.lm.forward.logprobs import FastPaths
from instep.lm.forward.packing import pack
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.memory.recurrent import RecurrentSizes
from instep.lm.model import make_language_model
from instep.lm.recurrent import patch
from instep.lm.recurrent.chunked import CHUNK
from instep.lm.recurrent.row import RowRecurrence
from instep.lm.recurrent.scan import Scan
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.lm.sampling.decoding import CachedDecoder
from instep.lm.sampling.state import BatchLimits, initial_states
from instep.testing.sim.hardware import simulate
from tests.agreement import gradient_error
from tests.hearing import notices
from tests.lm.fla_standin import by_token, standing_in_for_fla
from tests.lm.sampled import WARM, assert_log_probs, count_forward_passes, ids_of, prompts, requests, sampler_for
from tests.lm.steps import FAST, assert_agrees, plain_steps, tuned_steps
from tests.tiny import VOCABULARY, tiny_model

RULES = {"qwen3_5": "gated_delta_rule", "kimi_linear": "kda", "falcon_h1": "simple_gla"}


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


@pytest.fixture(scope="module")
def forest():
    """Branches within a chunk, at its edge and off another branch, a branch of one token, and a sequence of one."""
    trunk = np.arange(2 * CHUNK + 5)
    rows = [np.r_[trunk[:shared], np.full(own, 1000 + own)] for shared, own in [(9, 40), (CHUNK, 1), (CHUNK + 2, 3)]]
    rows += [trunk, np.r_[rows[0][:10], 7, 7], trunk[:20], np.array([500]), np.array([600, 601])]
    return pack(rows, share=True, round_size=int)


def assert_as_each_alone(forest, inputs, packed, alone):
    """In outputs and gradients, where the loss reads every token of every sequence."""
    output = packed(*inputs)
    found = torch.cat([output[places] for places in forest.places])
    expected = torch.cat([alone(places) for places in forest.places])
    upstream = torch.randn_like(found)
    results = [[each, *torch.autograd.grad(each, inputs, upstream)] for each in (found, expected)]
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize(("delta", "decays"), [(True, 1), (True, 5), (False, 1)])
def test_the_chunked_scan_is_the_recurrence_of_each_sequence_alone(forest, delta, decays):
    torch.manual_seed(0)
    tokens = len(forest.ids)
    query, key = F.normalize(torch.randn(2, tokens, 2, 5), dim=-1)
    inputs = query, key, torch.randn(tokens, 4, 3), -0.1 * torch.rand(tokens, 4, decays), torch.rand(tokens, 4)
    inputs = [each.clone().requires_grad_() for each in inputs]

    def alone(places):
        q, k, v, g, beta = (each[places][None] for each in inputs)
        q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
        v, beta = (v, beta) if delta else (v * beta[..., None], None)
        return by_token(q, k, v, g, beta, 0.7, None, torch.tensor([0, len(places)]))[0][0]

    row = RowRecurrence(forest.packing, Tensor.clone, None)
    assert_as_each_alone(forest, inputs, lambda *inputs: row.scan(Scan(*inputs, delta, scale=0.7)), alone)


@pytest.mark.parametrize(("width", "dilation"), [(4, 1), (3, 2), (1, 1)])
def test_the_convolution_is_torchs_of_each_sequence_alone(forest, width, dilation):
    torch.manual_seed(0)
    x, weight, bias = inputs = [torch.randn(s, requires_grad=True) for s in [(len(forest.ids), 3), (3, width), 3]]
    row = RowRecurrence(forest.packing, Tensor.clone, None)

    def alone(places):
        padded = F.pad(x[places].T, ((width - 1) * dilation, 0))
        return F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=3).T

    def packed(*_):
        return patch._convolve(row, x.T[None], weight, bias, dilation=dilation)[0].T

    assert_as_each_alone(forest, inputs, packed, alone)


@pytest.mark.parametrize("family", ["lfm2", "nemotron_h"])
def test_a_recomputed_block_and_another_device_keep_the_rows_apart_too(world, ranks, family):
    make = partial(tiny_model, family)
    results = [
        tuned_steps(world, make, 400, activation_checkpointing=True),
        *ranks(1, "sim").run(tuned_steps, make, 400),
    ]
    assert [fast_paths for _, fast_paths, _ in results] == [FAST, FAST]
    assert_agrees(results, make)


@pytest.mark.parametrize("function", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"])
def test_the_probe_sees_a_leak_that_is_far_below_its_tolerance(world, monkeypatch, function):
    model = tiny_model("qwen3_5")
    model.model.layers[0].linear_attn.out_proj.weight.data *= 1e-7
    monkeypatch.delitem(patch._FUNCTIONS, function)
    with notices() as said:
        assert choose_fast_paths(model, world).fast_paths == FastPaths(chunked_head=True)
    assert len(said) == 1 and "GatedDeltaNet layers carry a state from one packed row into the next" in said[0]
    assert not patch.takes_recurrence(model)


def test_a_hybrid_whose_scan_is_unknown_runs_a_row_at_a_time(world):
    def make():
        layers = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        return tiny_model(config=transformers.JambaConfig(vocab_size=VOCABULARY, **layers, **sizes))

    with notices() as said:
        assert not choose_fast_paths(make(), world).fast_paths.packing
    assert "JambaMambaMixer layers carry a state" in said[0]


@pytest.mark.parametrize("family", RULES)
def test_half_precision_goes_through_flash_linear_attention(world, monkeypatch, family):
    make = partial(tiny_model, family)
    monkeypatch.setattr(world.accelerator, "runs_fla", True)
    with standing_in_for_fla() as calls, notices() as said:
        sampler_for(world, family).sample(requests()[:1], WARM)
        assert not calls  # fp32 stays exact
        steps, fast_paths, _ = tuned_steps(world, make, 400, precision="fp16", activation_checkpointing=True)
        sampler, asked = sampler_for(world, family, precision="fp16"), requests((19, 30), (2, 1))
        asked[1].prompt_ids[:12] = asked[0].prompt_ids[:12]
        calls.clear()
        groups = sampler.sample(asked, WARM)
    assert calls == {RULES[family]: 2 * len(patch.mixers(make()))}  # the shared prefix, and then both branches
    assert fast_paths == FAST and not any("slower" in text for text in said)
    assert gradient_error(steps[0][1], plain_steps(make)[0][1]) < 0.05
    assert_log_probs(make(), asked, groups, WARM.temperature, tolerance=0.03)


def test_a_library_that_is_missing_or_wrong_is_named_and_left_out(world, monkeypatch):
    def load(family="qwen3_5"):
        with notices() as said:
            sampler = sampler_for(world, family, precision="fp16")
        return said, ids_of(sampler.sample(requests()[:2], WARM))

    said, expected = load()
    assert not said  # a CPU has no use for it
    monkeypatch.setattr(world.accelerator, "runs_fla", True)
    monkeypatch.setattr("instep.lm.recurrent.fla.is_installed", lambda name: name in sys.modules)
    (message,), replies = load()
    assert "pip install flash-linear-attention" in message and replies == expected
    assert not load("lfm2")[0]
    with standing_in_for_fla(ignores_bounds=True):
        (message,), replies = load()
    assert "flash-linear-attention kernel is not usable here" in message and replies == expected


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_a_reply_keeps_its_states_while_others_join_leave_and_are_pre_empted(world, family):
    policy = make_language_model(tiny_model(family), None, world)
    decoder, sizes = CachedDecoder(policy.model, world, policy.forward), count_forward_passes(policy.model)
    limits = [5, 130, 130, 2, 30, 9]
    asked = [Request(ids, 2, (n,), n) for ids, n in zip(prompts(1, 5, 7, 33, 2, 11), limits, strict=True)]

    def run(batch_size, pages):
        sizes.clear()
        states = initial_states(asked, Sampling(max_new_tokens=130))
        with decoder.batch(BatchLimits(batch_size, 512, pages * PAGE), gathered=True, after_pass=lambda: None) as batch:
            batch.add(states)
            while batch:
                batch.step()
        return [states[start:end] for start, end in pairwise(range(0, len(states) + 1, 2))], sum(sizes)

    (roomy, tokens), (tight, more_tokens) = run(16, 999), run(6, 24)
    assert tokens == sum(len(r.prompt_ids) + 2 * (r.max_new_tokens - 1) for r in asked) < more_tokens
    assert ids_of(tight) == ids_of(roomy)
    assert_log_probs(tiny_model(family), asked, tight, 1.0, tolerance=5e-5)
    assert decoder.bytes_per_reply == 4 * {"qwen3_5": 3 * 80 + 4 * 8 * 12, "nemotron_h": 3 * 56 + 4 * 6 * 8}[family]
    assert decoder.bytes_per_reply == RecurrentSizes.of(policy.model).of_reply(4)
    assert not any(map(torch.numel, decoder._states.layers))


@torch.no_grad()
def test_a_next_turn_is_prefilled_whole(world):
    policy = make_language_model(tiny_model("qwen3_5"), None, world)
    [first] = initial_states([Request(prompts(40)[0])], Sampling(max_new_tokens=3))
    first.keeps_cache = True
    decoder = CachedDecoder(policy.model, world, policy.forward)
    with decoder.batch(BatchLimits(4, 512, 999), gathered=True, after_pass=lambda: None) as batch:
        batch.add([first])
        while batch:
            batch.step()
        second = replace(first, prompt=(*first.tokens(), 5, 6), ids=[], log_probs=[], previous=first)
        batch.add([second])
        while batch:
            batch.step()
    assert_log_probs(tiny_model("qwen3_5"), [Request(second.prompt)], [[second]], 1.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 4}),
        ("nemotron_h", {"ssm_state_size": 128, "mamba_head_dim": 64, "mamba_num_heads": 16, "n_groups": 1}),
        ("lfm2", {"hidden_size": 256}),
    ],
)
def test_the_plan_knows_what_a_recurrent_layer_keeps(family, sizes, dtype):
    config = tiny_model(family).config
    config.update(sizes)
    model, tokens, kept = tiny_model(config=config).to(dtype), 10 * CHUNK, {}
    layer, weights = patch.mixers(model)[0], {parameter.data_ptr() for parameter in model.parameters()}
    row = RowRecurrence(pack([np.arange(tokens)], share=False, round_size=int).packing, Tensor.clone, None)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    x = torch.randn(1, tokens, config.hidden_size, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        patch._block(type(layer).__module__, layer, x, packed_recurrence=row)
    found = sum(storage.nbytes() for address, storage in kept.items() if address not in weights) / tokens
    planned = RecurrentSizes.of(model).kept(dtype.itemsize) + x[0, 0].nbytes
    assert planned == pytest.approx(found, rel=0.15)


def test_the_batch_is_sized_for_its_recurrent_states(ranks):
    def body(world):
        config = tiny_model("qwen3_5").config
        config.linear_key_head_dim = config.linear_value_head_dim = 64  # 64 KiB a reply
        policy = make_language_model(tiny_model(config=config), None, world)
        sampler, sizes = make_sampler(policy), count_forward_passes(policy.model)
        with simulate(free=4_000_000), notices() as said:
            sampler.sample([Request([5, 6], 64)], Sampling(max_new_tokens=2))
        return max(sizes), said

    [(largest, said)] = ranks(1, "sim").run(body)
    assert 8 < largest < 40 and not said

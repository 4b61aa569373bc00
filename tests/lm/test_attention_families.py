"""Models with attention sinks, chunked attention and latent attention, on packed rows with shared prefixes."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

import instep
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.forward import attention
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.sampling import Sampling
from tests.agreement import gradient_error
from tests.hearing import notices
from tests.lm.sampled import WARM, assert_log_probs, ids_of, requests, sampler_for
from tests.lm.steps import FAST, assert_agrees, plain_steps, sequences, tuned_steps
from tests.tiny import OTHER_ATTENTION, VOCABULARY, tiny_model


def model_of(family, **changes):
    config = OTHER_ATTENTION[family]()
    config.update(changes)
    return tiny_model(config=config)


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


@pytest.mark.parametrize("family", OTHER_ATTENTION)
def test_packed_rows_agree_with_the_plain_loop(world, family):
    make = partial(model_of, family)
    results = [tuned_steps(world, make, 400), tuned_steps(world, make, 30, activation_checkpointing=True)]
    assert [fast_paths for _, fast_paths, _ in results] == [FAST, FAST]
    assert_agrees(results, make)
    assert gradient_error(results[0][0][0][1], plain_steps(make, shift=1)[0][1]) > 0.1


@pytest.mark.parametrize("family", OTHER_ATTENTION)
def test_sharded_weights_agree(ranks, family):
    make = partial(model_of, family)
    assert_agrees(ranks(2).run(partial(tuned_steps, strategy="shard"), make, 400), make)


@pytest.mark.parametrize("family", OTHER_ATTENTION)
def test_changing_one_row_leaves_its_neighbours_unchanged(world, family):
    batch, model = sequences(0), model_of(family)
    changed = [*batch[:4], TokenSequence(np.r_[batch[4].ids[:14], 7, 8, 9], batch[4].weights), *batch[5:]]
    changed[1] = TokenSequence(np.array([4, 5, 6]), batch[1].weights)
    with torch.no_grad():
        forward = choose_fast_paths(model, world)
        before, after = (forward.log_probs(model, forward.load(rows)) for rows in (batch, changed))
    moved = [not torch.allclose(a, b, rtol=0, atol=5e-6) for a, b in zip(before, after, strict=True)]
    assert forward.fast_paths == FAST and moved == [False, True, False, False, True, False, False]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("_at_own_temperature", lambda module, query, positions: query),
        ("_reach", lambda _: {"window": None, "chunk": None}),
    ],
)
def test_the_probe_sees_a_fault_that_real_sizes_would_hide(world, name, broken, monkeypatch):
    model = model_of("llama4", attention_chunk_size=8192, floor_scale=8192)
    monkeypatch.setattr(attention, name, broken)
    assert not choose_fast_paths(model, world).fast_paths.packing
    assert model.config.attention_chunk_size == model.model.layers[1].self_attn.floor_scale == 8192


@pytest.mark.parametrize("family", OTHER_ATTENTION)
def test_the_fast_decoders_greedy_replies_are_those_of_generate(world, family):
    plain, asked = model_of(family), requests((3, 29, 45), (1, 2, 1))
    with notices() as said:
        sampler = sampler_for(world, config=OTHER_ATTENTION[family]())
    assert said == []
    settings = transformers.GenerationConfig(max_new_tokens=8, pad_token_id=0, eos_token_id=[VOCABULARY])
    expected = [[plain.generate(torch.tensor([r.prompt_ids]), settings)[0, -8:].tolist()] * r.count for r in asked]
    assert ids_of(sampler.sample(asked, Sampling(temperature=0, max_new_tokens=8))) == expected
    assert_log_probs(plain, asked, sampler.sample(asked, WARM), WARM.temperature)


def test_chunks_that_end_inside_a_page_are_left_to_generate(world):
    config = OTHER_ATTENTION["llama4"]()
    config.attention_chunk_size = 24
    with notices() as said:
        sampler_for(world, config=config)
    assert "no multiple of the KV cache's pages" in said[0]

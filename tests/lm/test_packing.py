"""Sequence packing, prefix sharing and the chunked LM head, each by itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import instep
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.forward.attention import PACKED, current_attention
from instep.lm.forward.chunked_head import ChunkedHead, LogitTransform
from instep.lm.forward.packing import pack
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.lora.trainable_tokens import HeadParts
from tests.lm.steps import sequences
from tests.tiny import ARCHITECTURES, tiny_model

# Runs of one token make long shared prefixes likely.
rows = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 9)), min_size=1, max_size=4).map(
    lambda runs: np.array([token for token, count in runs for _ in range(count)])
)


@given(st.lists(rows, min_size=1, max_size=6), st.booleans(), st.sampled_from([1, 16]))
def test_each_token_keeps_its_id_its_position_and_exactly_its_own_past(given_rows, share, multiple):
    row = pack(given_rows, share=share, round_size=lambda size: -(-size // multiple) * multiple)
    segment_of = np.repeat(np.arange(len(row.packing.lengths)), row.packing.lengths)
    assert len(row.ids) % multiple == 0
    for ids, places in zip(given_rows, row.places, strict=True):
        assert row.ids[places].tolist() == ids.tolist()
        assert row.positions[places].tolist() == list(range(len(ids)))
        for position, place in enumerate(places):
            past = row.packing.contexts[segment_of[place]][: position + 1]
            assert past.tolist() == places[: position + 1].tolist()


def test_a_shared_prompt_is_held_once():
    prompt = np.arange(20)
    answers = [np.concatenate([prompt, [token] * 5]) for token in (50, 60, 70)]
    assert [len(pack(answers, share=share, round_size=int).ids) for share in (True, False)] == [35, 75]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_changing_one_packed_row_leaves_its_neighbours_unchanged(architecture):
    batch = sequences(0)
    changed = [*batch[:4], TokenSequence(np.r_[batch[4].ids[:14], 7, 8, 9], batch[4].weights), *batch[5:]]
    changed[1] = TokenSequence(np.array([4, 5, 6]), batch[1].weights)
    model = tiny_model(architecture)
    with instep.start("cpu") as world, torch.no_grad():
        forward = choose_fast_paths(model, world)
        before, after = (forward.log_probs(model, forward.load(rows)) for rows in (batch, changed))
    moved = [not torch.allclose(a, b, rtol=0, atol=5e-6) for a, b in zip(before, after, strict=True)]
    assert moved == [False, True, False, False, True, False, False]


def test_transformers_still_keeps_the_attention_setting_where_it_is_read():
    model = tiny_model("gemma3")
    assert current_attention(model) == "eager"
    model.set_attn_implementation(PACKED)
    assert current_attention(model) == PACKED


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.3), LogitTransform(2.0, 1.5)])
@pytest.mark.parametrize("chunk", [3, 64])
def test_the_chunked_lm_head_equals_cross_entropy(transform, chunk):
    torch.manual_seed(0)
    layer, hidden = nn.Linear(5, 11), torch.randn(8, 5, requires_grad=True)
    targets, weights = torch.randint(11, (8,)), torch.rand(8)
    logits = layer(hidden) * transform.scale
    logits = logits if transform.soft_cap is None else transform.soft_cap * torch.tanh(logits / transform.soft_cap)
    losses = F.cross_entropy(logits, targets, reduction="none")
    expected, inputs = (losses * weights).sum(), (hidden, layer.weight, layer.bias)

    head = ChunkedHead(HeadParts(layer.weight, layer.bias), transform, chunk)
    loss, log_probs = head.weighted_loss(hidden, targets, weights)
    torch.testing.assert_close((loss, log_probs), (expected, -losses))
    torch.testing.assert_close(torch.autograd.grad(0.7 * loss, inputs), torch.autograd.grad(0.7 * expected, inputs))
    with torch.no_grad():
        torch.testing.assert_close(head.weighted_loss(hidden, targets, weights), (expected, -losses))

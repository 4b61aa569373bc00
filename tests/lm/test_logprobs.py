"""Scores and differentiable log-probabilities of packed rows, against the unmodified model on one row."""

import numpy as np
import pytest
import torch
import transformers

from instep.lm.building import ModelSpec, build_model
from instep.lm.forward.chunked_head import ChunkedHead, LogitTransform
from instep.lm.forward.packing import pack, packed_length
from instep.lm.lora.trainable_tokens import HeadParts
from instep.lm.model import make_language_model
from instep.model_source import find_model
from tests.lm.steps import sequences
from tests.tiny import _SMALL, ARCHITECTURES, tiny_model

WITHOUT_A_CLASS = {
    "cohere": lambda: transformers.CohereConfig(**_SMALL),
    "mamba": lambda: transformers.MambaConfig(vocab_size=260, hidden_size=32, num_hidden_layers=2, state_size=4),
}


def scores(world, folder, rows):
    model = build_model(ModelSpec(find_model(str(folder)), head="score"), "auto")
    head = model.score.weight.detach().clone()
    language_model = make_language_model(model, None, world, micro_tokens=1000)
    forward = language_model.forward
    together = language_model.engine.map(rows, forward.scores, load=forward.load_whole)
    return head, torch.stack(together), language_model.engine.map(rows[1:2], forward.scores, load=forward.load_whole)[0]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *WITHOUT_A_CLASS])
def test_any_causal_model_scores_a_text_the_same_alone_or_among_longer_ones(ranks, architecture, tmp_path):
    model = tiny_model(config=(ARCHITECTURES | WITHOUT_A_CLASS)[architecture]())
    model.save_pretrained(tmp_path)
    rows = [sequence.ids for sequence in sequences(0)]
    head, together, alone = ranks(1).run(scores, tmp_path, rows)[0]
    with torch.no_grad():
        states = [model.base_model(torch.from_numpy(ids)[None])[0][0] for ids in rows]
    expected, one_off = (torch.stack([hidden[at] @ head[0] for hidden in states]) for at in (-1, -2))
    torch.testing.assert_close(together, expected, rtol=1e-4, atol=2e-6)
    torch.testing.assert_close(alone, expected[1], rtol=1e-4, atol=2e-6)
    assert (together - one_off).abs().max() > 1e-3


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("chunk", [3, 64], ids=["some chunks computed again", "one chunk"])
def test_the_chunked_head_gives_the_gradient_of_any_loss(cap, chunk):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(14, 8), (30, 8), (30,), (2, 8)]]
    hidden, weight, bias, changes = leaves
    targets, rows = torch.randint(30, (14,)), torch.tensor([4, 29])
    logits = 0.5 * (hidden @ weight.index_add(0, rows, changes).T + bias)
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / 0.6
    distribution = torch.distributions.Categorical(logits=logits)
    head = ChunkedHead(HeadParts(weight, bias, rows, changes), LogitTransform(0.5, cap).at(0.6), chunk)
    found, entropy = head.log_probs(hidden, targets, entropy=True)

    torch.testing.assert_close(entropy, distribution.entropy())
    both = (found, distribution.log_prob(targets))
    torch.testing.assert_close(*both)
    gradients = (torch.autograd.grad(each.cumsum(0).square().mean(), leaves) for each in both)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("share", [False, True])
def test_the_cost_of_a_micro_batch_is_the_length_of_its_row(share):
    rows = [sequence.ids for sequence in sequences(0)]
    assert packed_length(rows, share=share) == len(pack(rows, share=share, round_size=int).ids)
    assert (packed_length(rows, share=share) < len(np.concatenate(rows))) == share

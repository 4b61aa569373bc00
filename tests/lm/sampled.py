"""Requests to sample, and what a plain model on the CPU says of the replies."""

import numpy as np
import pytest
import torch

from instep.lm.model import make_language_model
from instep.lm.sampling import Request, Sampling, make_sampler
from tests.tiny import VOCABULARY, tiny_model

# About one token in thirteen stops a reply, so replies end at all sorts of times.
WARM = Sampling(temperature=0.6, max_new_tokens=12, stop_ids=range(20))


def prompts(*lengths):
    generator = np.random.default_rng(1)
    return [generator.integers(4, VOCABULARY, size=length).tolist() for length in lengths]


def requests(lengths=(3, 17, 34, 9, 45), counts=(1, 3, 2, 4, 1)):
    """Phi-3 changes its RoPE frequencies at 40 tokens, which the third prompt's replies may cross."""
    return [
        Request(ids, count, ("test", n)) for n, (ids, count) in enumerate(zip(prompts(*lengths), counts, strict=True))
    ]


def sampler_for(world, architecture="llama", config=None, **options):
    return make_sampler(make_language_model(tiny_model(architecture, config=config), None, world, **options))


def ids_of(groups):
    return [[reply.ids for reply in group] for group in groups]


def count_forward_passes(model):
    """A list that gets the number of tokens in each forward pass."""
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@torch.no_grad()
def assert_log_probs(model, asked, groups, temperature, tolerance=2e-5):
    for request, group in zip(asked, groups, strict=True):
        for reply in group:
            ids = torch.tensor([[*request.prompt_ids, *reply.ids[:-1]]])
            logits = model(input_ids=ids).logits[0, -len(reply.ids) :]
            expected = (logits / temperature).log_softmax(1)[range(len(reply.ids)), reply.ids]
            assert reply.log_probs == pytest.approx(expected.tolist(), abs=tolerance), (reply.log_probs, expected)

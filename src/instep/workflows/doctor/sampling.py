"""A check of sampling on the device, against the same small model computed a row at a time on the CPU."""

import numpy as np
import torch

from instep.distributed.world import World
from instep.workflows.doctor.llama import VOCABULARY, small_llama

_TOLERANCE = 1e-4


def check_sampling(world: World) -> str:
    """Sample groups for prompts of unequal length, whose replies end at different times, greedily and at random."""
    from instep.lm.model import make_language_model
    from instep.lm.sampling import Request, Sampling
    from instep.lm.sampling.sampler import cached_sampler

    sampler = cached_sampler(make_language_model(small_llama(), None, world))
    if isinstance(sampler, str):
        raise AssertionError(f"a plain model can't use the fast sampler: {sampler}")
    generator = np.random.default_rng(0)
    reference = small_llama()
    requests = [
        Request(generator.integers(VOCABULARY, size=3 + 2 * n), count=2, key=(n,), max_new_tokens=2 + n % 3)
        for n in range(2 * world.size)
    ]
    worst = 0.0
    for settings in (Sampling(temperature=0), Sampling(temperature=0.7, top_k=5, top_p=0.9)):
        for request, replies in zip(requests, sampler.sample(requests, settings), strict=True):
            for reply in replies:
                with torch.no_grad():
                    logits = reference(torch.tensor([[*request.prompt_ids, *reply.ids[:-1]]])).logits[0]
                log_probs = (logits[-len(reply.ids) :] / (settings.temperature or 1)).log_softmax(1)
                chosen = log_probs.gather(1, torch.tensor(reply.ids)[:, None])
                if (log_probs > chosen + _TOLERANCE).sum(1).max() >= (settings.top_k or 1):
                    raise AssertionError(f"at temperature {settings.temperature}, it chose too unlikely a token")
                worst = max(worst, float((chosen[:, 0] - torch.tensor(reply.log_probs)).abs().max()))
    found = f"log-probabilities {worst:.0e} off the CPU's"
    if not worst <= _TOLERANCE:
        raise AssertionError(f"{found}, where sampling allows {_TOLERANCE:.0e}")
    return found

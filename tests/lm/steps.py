"""Steps of the tuned path, and of the plain loop over the unmodified model that they must agree with."""

import numpy as np
import torch
import torch.nn.functional as F

from instep.data.tokenized.sequence import TokenSequence
from instep.lm.forward.logprobs import FastPaths
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.testing.faults import inject
from tests.agreement import assert_same_step, gradients
from tests.tiny import VOCABULARY

FAST = FastPaths(packing=True, sharing=True, chunked_head=True)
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
    return [TokenSequence(ids, own.astype(np.float32)) for ids, own in zip(rows, weights, strict=True)]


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
            model(ids[None, :1])  # dynamic RoPE scaling remembers a long row until it sees a short one
            losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            total = total + (losses * weights[1:]).sum() / sum(map(trained, batch))
        total.backward()
        steps.append((total.item(), gradients(model.named_parameters())))
    return steps


def tuned_steps(world, make_model, micro_tokens, *faults, precision="fp32", **layout):
    settings = {"micro_tokens": micro_tokens, "precision": precision, "layout": Layout(**layout)}
    language_model = make_language_model(make_model(), lambda p: torch.optim.SGD(p, lr=0), world, **settings)
    engine, forward, steps = language_model.engine, language_model.forward, []
    with inject(world, *faults):
        for batch in BATCHES:
            report = engine.step(batch, forward.loss, weight=trained, cost=lambda row: len(row.ids), load=forward.load)
            steps.append((report.loss, engine.gradients()))
    return steps, forward.fast_paths, engine.memory_plan


def assert_agrees(results, make_model):
    expected = plain_steps(make_model)
    for steps, *_ in results:
        for found, reference in zip(steps, expected, strict=True):
            assert_same_step(found, reference)

"""The routers' load-balancing loss and the experts' load, against transformers on one whole, padded batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import instep
from instep.engine.microbatch.budget import Savings
from instep.lm.experts.stacks import experts_in
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.lm.mixtures import mixture
from tests.lm.steps import BATCHES, trained

COEF = 0.5


def whole_batch(make, batch, coef=COEF):
    """The loss with its gradients, and the metrics, from one call of the unmodified model."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model = make()
    ids, weights, mask = (
        pad_sequence([of(row) for row in batch], batch_first=True)
        for of in (lambda r: torch.tensor(r.ids), lambda r: torch.tensor(r.weights), lambda r: torch.ones(len(r.ids)))
    )
    scores, layers = [], experts_in(model)
    for layer in layers:
        layer.router.register_forward_hook(lambda _, __, output: scores.append(output[not layers[0].takes_choices]))
    has_own = hasattr(model, "router_aux_loss_coef")
    output = model(
        ids, attention_mask=mask.long(), use_cache=False, **{"output_router_logits": True} if has_own else {}
    )
    logits = tuple(each.log() if each.min() >= 0 else each for each in scores)
    aux_loss = output.aux_loss if has_own else load_balancing_loss_func(logits, 6, 2, mask)
    losses = F.cross_entropy(output.logits[:, :-1].mT, ids[:, 1:], reduction="none")
    loss = (losses * weights[:, 1:]).sum() / sum(map(trained, batch)) + coef * aux_loss
    loss.backward()
    if not coef:  # only the loss makes a step compute what follows the last prediction
        mask = (weights.flip(1).cumsum(1).flip(1) > 0).roll(-1, 1) & (torch.arange(ids.shape[1]) < ids.shape[1] - 1)
    chosen = torch.stack([each[mask.flatten() > 0].topk(2).indices.flatten().bincount(minlength=6) for each in logits])
    load = (chosen.amax(1) / chosen.float().mean(1)).mean()
    metrics = {"expert_load": load.item(), "idle_experts": (chosen == 0).float().mean().item()}
    return (loss.item(), gradients(model.named_parameters())), metrics | ({"aux_loss": aux_loss.item()} if coef else {})


def steps(world, make, micro_tokens, layout, savings=None, faults=(), coef=COEF):
    sgd, found = partial(torch.optim.SGD, lr=0), []
    lm = make_language_model(make(), sgd, world, micro_tokens=micro_tokens, layout=layout, aux_loss_coef=coef)
    if savings:
        assert not savings.tiled or experts_in(lm.model)[0].block in lm.engine.saver.tileable
        lm.engine.saver.expected = lambda *_: savings
    with inject(world, *faults):
        for batch in BATCHES:
            report = lm.engine.step(
                batch, lm.forward.loss, weight=trained, cost=lambda row: len(row.ids), load=lm.forward.load
            )
            found.append(((report.loss, lm.engine.gradients()), report.metrics))
    assert lm.engine.retries >= len(faults)
    return found


def assert_agree(found, make, coef=COEF):
    for (step, metrics), batch in zip(found, BATCHES, strict=True):
        expected, expected_metrics = whole_batch(make, batch, coef)
        assert_same_step(step, expected)
        assert metrics == pytest.approx(expected_metrics, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "method", "coef", "tiled"),
    [
        ("gpt_oss", "full", COEF, True),
        ("llama4", "full", COEF, True),
        ("gemma4", "lora", COEF, False),
        ("qwen3_moe", "full", 0, False),
    ],
)
def test_it_is_that_of_transformers_on_the_whole_batch(family, method, coef, tiled):
    make = partial(mixture, family, method)
    with instep.start("cpu") as world:
        assert_agree(steps(world, make, 200, Layout(), Savings(tiled=tiled), coef=coef), make, coef)
    assert gradient_error(*(whole_batch(make, BATCHES[1], each)[0][1] for each in (COEF, 0.99 * COEF))) > 1e-5


@pytest.mark.parametrize(
    ("size", "device", "micro_tokens", "layout", "savings", "faults"),
    [
        (3, "cpu", 100, Layout("shard"), Savings(2), ()),
        (2, "cpu", 400, Layout(), None, [Fault("oom", rank=1, step=1, phase="accumulate")]),
        (2, "sim", 400, Layout(context_parallel=2), Savings(1), ()),
    ],
    ids=["sharded and checkpointed", "after a retry", "context parallel"],
)
def test_it_is_the_same_on_any_layout(ranks, size, device, micro_tokens, layout, savings, faults):
    make = partial(mixture, "qwen3_moe")
    assert_agree(ranks(size, device).run(steps, make, micro_tokens, layout, savings, faults)[-1], make)

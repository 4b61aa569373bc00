"""`sft` with a loss of the user's own."""

import pytest
import torch
import torch.nn.functional as F

import instep
from tests.agreement import assert_same_run
from tests.recipes.test_sft import by_hand
from tests.tiny import conversations, tiny_model


def uneven(log_probs, token_ids):
    """It depends on a token's probability, its id and its place in its sequence."""
    places = torch.arange(len(log_probs), device=log_probs.device)
    return -log_probs * (1 + 50 * log_probs.exp()) * (1 + 4 * (token_ids == 0)) / (1 + places)


def test_it_trains_as_a_plain_calculation_does_on_every_layout(runs):
    model, rows = tiny_model(), [by_hand(row) for row in conversations(22)]
    found = []
    for ids, on in next(instep.batches(rows, 5, seed=0)):
        log_probs = -F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[on[1:]]
        found.append(torch.stack([uneven(log_probs, ids[on]), -log_probs]))
    loss, cross_entropy = torch.cat(found, 1).mean(1)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])

    settings = {"loss": uneven, "steps": 3}
    lines = runs.finish("one", **settings)
    expected = {"loss": loss.item(), "cross_entropy": cross_entropy.item(), "grad_norm": norm.item()}
    assert {name: lines[0][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert_same_run(runs.finish("sharded", 2, strategy="shard", micro_tokens=64, **settings), lines)
    assert_same_run(runs.finish("simulated", device="sim", **settings), lines)
    runs.refused("one", "--loss has other contents", steps=3, loss=lambda log_probs: -log_probs)
    runs.refused("one", "--loss was python:uneven and is now not set", steps=3)
    assert instep.evaluate(runs.folder / "one")["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


def test_a_files_function_resumes_and_can_be_the_built_in_loss(runs):
    (runs.folder / "loss.py").write_text("def plain(log_probs):\n    return -log_probs\n")
    settings = {"loss": f"{runs.folder}/loss.py:plain", "schedule": "constant", "warmup": 0, "eval_every": 1}
    runs.finish("own", steps=1, **settings)
    assert_same_run(runs.finish("own", steps=2, **settings), runs.finish("plain", steps=2, **settings | {"loss": None}))


def test_a_faulty_function_is_refused_before_anything_is_written(runs):
    for loss, words in [
        (lambda log_probs: -log_probs.mean(), r"a loss for each token.*shape \(\)"),
        (lambda log_probs: -log_probs.detach(), "No gradient flows"),
        (lambda outputs, labels: 0, "log_probs of one sequence.*TypeError"),
    ]:
        runs.refused("run", words, loss=loss)
    with pytest.raises(instep.InputError, match=r"as file\.py:name, not 'dft'"):
        instep.sft(model="m", data="d", out="o", loss="dft")

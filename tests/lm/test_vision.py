"""Rows with images against transformers' own processor, forward pass and `generate`."""

import os
from functools import cache

import pytest
import torch

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.lm.building import ModelSpec, build_model
from instep.lm.forward.logprobs import FastPaths, Forward
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.lm.vision import tower
from instep.lm.vision.row import Vision
from instep.model_source import find_model
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.images import CONFIGS, asking, own_inputs, own_loss, own_model, reply, save_vision_model, write_with_images
from tests.lm.steps import FAST, trained

EVERYTHING = bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS"))
FAMILIES = list(CONFIGS)[: None if EVERYTHING else 4]
SYSTEM = {"role": "system", "content": "Answer in plain words."}
# The first two differ only in an image of the same size. Then one image in two rows, one shown twice, and none.
CONVERSATIONS = [
    [SYSTEM, asking("Look at ", 1, " and tell."), reply("a cat")],
    [SYSTEM, asking("Look at ", 100, " and tell."), reply("a cat")],
    [SYSTEM, asking("Look at ", 1, " and count."), reply("three")],
    [asking(2, 3, "Which?"), reply("the first"), asking("And ", 2), reply("sun")],
    [asking("No image here"), reply("none")],
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    data = write_with_images(folder / "rows.jsonl", [{"messages": turns} for turns in CONVERSATIONS], 101)
    return cache(lambda family: (save_vision_model(folder / family, family), data))


def loaded(world, folder, data, train_vision=True, micro_tokens=2000, **layout):
    config, source = DataConfig(model=folder, data=data, train_on="last"), find_model(folder)
    tokenizer = load_tokenizer(source, config)
    rows = prepare(config, tokenizer, seed=0).train
    settings = {"layout": Layout(**layout), "images": tokenizer.images, "train_vision": train_vision}
    model = build_model(ModelSpec(source))
    lm = make_language_model(model, lambda p: torch.optim.SGD(p, lr=0), world, micro_tokens=micro_tokens, **settings)
    return lm, [rows[index][0] for index in range(len(rows))], tokenizer


def tuned_step(world, folder, data, layout=None):
    lm, batch, _ = loaded(world, folder, data, **layout or {})
    report = lm.engine.step(batch, lm.forward.loss, weight=trained, cost=lambda row: len(row.ids), load=lm.forward.load)
    assert lm.forward.fast_paths == FAST
    return report.loss, lm.engine.gradients()


@cache
def own_step(folder):
    model = own_model(folder)
    losses, counts = zip(*(own_loss(model, folder, turns) for turns in CONVERSATIONS), strict=True)
    (loss := sum(losses) / sum(counts)).backward()
    return loss.item(), gradients(model.named_parameters()), torch.stack(losses).detach()


def in_this_process(ranks, function, *arguments):
    return ranks(1).run(function, *arguments)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_have_transformers_loss_and_gradient_in_the_tower_too(ranks, saved, family):
    found, expected = in_this_process(ranks, tuned_step, *saved(family)), own_step(saved(family)[0])
    assert_same_step(found, expected)
    of_tower = [{n: g for n, g in step[1].items() if "vis" in n} for step in (found, expected)]
    assert of_tower[0] and gradient_error(*of_tower) < 1e-4


def row_losses(world, folder, data):
    lm, batch, tokenizer = loaded(world, folder, data, train_vision=False)
    together = lm.engine.map(batch, lambda model, rows: lm.forward.sequence_losses(model, lm.forward.load(rows)))
    costs = [lm.forward.cost([batch[0].ids, other.ids]) - len(other.ids) for other in batch[1:3]]
    plain = build_model(ModelSpec(find_model(folder))).requires_grad_(False)
    unpacked = Forward(plain, world, FastPaths())
    unpacked.vision = Vision(plain, world, tokenizer.images)
    alone = unpacked.sequence_losses(plain, unpacked.load(batch))
    return torch.stack(together), alone, costs, [tokenizer.plain_ids(row.ids.tolist()) for row in batch], batch[0].ids


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_with_the_same_text_differ_by_their_images_as_they_do_alone(ranks, saved, family):
    together, alone, costs, tokens, first = in_this_process(ranks, row_losses, *saved(family))
    expected = own_step(saved(family)[0])[2]
    assert tokens == [own_inputs(saved(family)[0], turns)["input_ids"][0].tolist() for turns in CONVERSATIONS]
    torch.testing.assert_close(together, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(alone, expected, rtol=1e-5, atol=0)
    assert abs(expected[0] - expected[1]) > 1e-3
    # What the first row adds to another: all from its image on, unless that has the same.
    assert costs[0] == len(first) - (first < 0).argmax() and costs[1] == len("tell.") + 20


LAYOUTS = [
    ("idefics3", 2, "sim", {"micro_tokens": 150}),
    ("idefics3", 3, "cpu", {"strategy": "shard", "activation_checkpointing": True}),
    ("gemma3", 2, "cpu", {"context_parallel": 2}),
    ("qwen3_vl", 2, "cpu", {"context_parallel": 2, "strategy": "shard-optimizer"}),
]
if EVERYTHING:
    EACH = [{"strategy": "shard"}, {"strategy": "shard", "offload": True}, {"context_parallel": 2}]
    LAYOUTS += [(family, 2, "sim", layout) for family in FAMILIES[:4] for layout in EACH]


@pytest.mark.parametrize(("family", "size", "device", "layout"), LAYOUTS, ids=str)
def test_the_step_is_the_same_in_any_layout(ranks, saved, family, size, device, layout):
    found = ranks(size, device).run(tuned_step, *saved(family), layout)[0]
    assert_same_step(found, own_step(saved(family)[0]))


def greedy(world, folder, data):
    lm, batch, _ = loaded(world, folder, data, train_vision=False)
    requests = [Request(row.ids[: row.weights.argmax()], count=2) for row in batch]
    groups = make_sampler(lm).sample(requests, Sampling(temperature=0, max_new_tokens=5))
    return [group[1] for group in groups]


@pytest.mark.parametrize(("family", "device"), [*((family, "cpu") for family in FAMILIES), ("qwen2_5_vl", "sim")])
def test_the_sampler_gives_the_replies_of_transformers_generate(ranks, saved, family, device):
    folder, model = saved(family)[0], own_model(saved(family)[0])
    replies = ranks(2 if device == "sim" else 1, device).run(greedy, *saved(family))[0]
    for turns, found in zip(CONVERSATIONS, replies, strict=True):
        inputs = own_inputs(folder, turns[:-1], prompt=True)
        own = model.generate(
            **inputs, max_new_tokens=5, eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
        assert found.ids == own.sequences[0, -5:].tolist()
        assert found.log_probs == pytest.approx(torch.cat(own.logits).log_softmax(1).amax(1).tolist(), abs=1e-4)


def tower_calls(world, folder, data, room):
    lm, batch, _ = loaded(world, folder, data, train_vision=False)
    calls, passes = [], []
    with (
        pytest.MonkeyPatch.context() as patch,
        lm.model.model.connector.register_forward_hook(lambda *_: calls.append(1)),
    ):
        patch.setattr(tower, "_KEPT_BYTES", room)
        for _ in range(2):
            losses = lm.engine.map(batch, lambda model, rows: lm.forward.sequence_losses(model, lm.forward.load(rows)))
            passes.append((len(calls), torch.stack(losses).tolist()))
    return passes


def test_a_frozen_tower_sees_an_image_once_while_there_is_room_and_that_changes_no_bit(ranks, saved):
    (first, losses), again = in_this_process(ranks, tower_calls, *saved("idefics3"), 1 << 20)
    assert first and again == (first, losses)
    assert in_this_process(ranks, tower_calls, *saved("idefics3"), 0)[1] == (2 * first, losses)

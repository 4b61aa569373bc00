"""Runs on a device that is smaller than their model, and the commands that load their results on it."""

import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import transformers

from instep.lm.memory.layout import Layout
from instep.lm.sampling import Sampling
from instep.rl.rewards.model import RewardModel
from instep.testing.sim import simulate
from instep.workflows.chat import Chat
from instep.workflows.chat_model import ChatModel
from instep.workflows.evaluate import evaluate
from instep.workflows.score import score_replies
from tests.quantized import save_wide
from tests.recipes.runs import attempt
from tests.recipes.strategies import assert_agree, runs_of, traced
from tests.tiny import VOCABULARY, save_tiny_model, write_rows

ROOM = 9_000_000
"""The model has 11.5 MB."""


@contextmanager
def small(world):
    gc.collect()
    if world.device.type == "cpu":
        yield
        return
    with simulate(free=ROOM):
        yield


def train(world, settings, command):
    with small(world):
        assert not (error := attempt(world, settings, command=command).error), error


def held_out_loss(world, run):
    with small(world):
        return evaluate(run, world)["eval_loss"]


def reply(world, run):
    with small(world):
        chat = Chat(ChatModel(run), world, sampling=Sampling(0, max_new_tokens=3), precision="fp32")
        chat.reply("red", lambda text: None)
        return chat.history[-1]["content"]


def scores(world, run):
    with small(world):
        return score_replies(RewardModel.open(run, world), "red", ["cat", "sun"])


@pytest.mark.parametrize(("command", "use"), [("sft", reply), ("reward", scores)])
def test_eval_chat_and_score_load_what_trained_on_the_same_device(ranks, tmp_path, command, use):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = save_tiny_model(tmp_path / "base", config=transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))
    assert (tmp_path / "base/model.safetensors").stat().st_size > ROOM
    sides = {"completion": "cat"} if command == "sft" else {"chosen": "cat", "rejected": "dog"}
    train_on, held_out = (write_rows(tmp_path / f"{word}.jsonl", [{"prompt": word, **sides}]) for word in ("a", "b"))
    runs, run, sim = runs_of(command, tmp_path, ranks), str(tmp_path / "run"), ranks(1, "sim")
    settings = {"model": model, "data": train_on, "eval_data": held_out, "out": run, "micro_tokens": None}
    sim.run(train, runs.settings | settings | {"lora_rank": 1, "steps": 1, "batch_size": 1, "merge": False}, command)
    assert sim.run(held_out_loss, run) == pytest.approx([runs.metrics("run")[-1]["eval_loss"]], rel=1e-4)
    assert sim.run(use, run)[0] == pytest.approx(ranks(1).run(use, run)[0], abs=1e-4)


def choose_host_embeddings(world):
    chosen = Layout(host_embedding=True), "as the test asks"
    mock.patch("instep.lm.memory.planner.fastest_fitting", return_value=chosen).start()


def test_a_run_that_samples_agrees_with_its_embeddings_on_the_host(ranks, tmp_path):
    runs = runs_of("grpo", tmp_path, ranks)
    runs.settings |= {"model": save_wide(tmp_path / "untied"), "lora_rank": 2}
    ranks(1, "sim").run(choose_host_embeddings)
    try:
        found = traced(runs, "apart", 1, "sim")
    finally:
        ranks(1, "sim").run(lambda world: mock.patch.stopall())
    assert_agree(found, traced(runs, "plain", 1))

import io
import json
from contextlib import redirect_stdout

import numpy as np
import pytest
from transformers import LlamaForSequenceClassification

import instep
from instep.cli.main import run
from instep.data.prompts import Prompt
from instep.workflows.compare.config import CompareConfig
from instep.workflows.compare.results import Answer, Comparison
from instep.workflows.compare.run import compare
from instep.workflows.intervals import mean_of, share_of
from tests.hearing import notices
from tests.tiny import TEMPLATE, save_tiny_model, tiny_model, tiny_tokenizer, write_rows

FUNCTIONS = """
def length(prompts, replies, rows):
    return [None if row.get("skip") else len(reply.encode()) for reply, row in zip(replies, rows)]

def broken(prompts, replies, rows):
    raise SystemExit("no good")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    save_tiny_model(folder / "a")
    save_tiny_model(folder / "b", seed=1)
    (folder / "rewards.py").write_text(FUNCTIONS)
    texts = ["Hello", "[b]bold\x1b[0m", "x" * 600, "Hello", "three", "four"]
    write_rows(
        folder / "rows.jsonl", [{"prompt": text, "completion": "secret", "skip": text == "four"} for text in texts]
    )
    return folder


def command(*words):
    with redirect_stdout(io.StringIO()) as output:
        assert run(["compare", *map(str, words), "--max-new-tokens", "6", "--precision", "fp32"]) == 0
    return output.getvalue()


def test_replies_are_each_models_own_and_the_figures_follow_from_them(folder, tmp_path):
    out = tmp_path / "new" / "replies.jsonl"
    flags = ["--data", folder / "rows.jsonl", "--reward", f"{folder}/rewards.py:length", "--device", "cpu"]
    with notices() as said:
        summary = json.loads(command(folder / "a", folder / "b", *flags, "--out", out, "--json"))
    lines, tokenizer = [json.loads(line) for line in out.read_text().split("\n")[:-1]], tiny_tokenizer()
    assert [line["prompt"] for line in lines[::2]] == ["Hello", "[b]bold\x1b[0m", "three", "four"]
    for line, seed in zip(lines, [0, 1] * 4, strict=True):
        prompt = tokenizer.apply_chat_template(line["messages"], add_generation_prompt=True, return_tensors="pt")
        ids = tiny_model(seed=seed).generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
        assert line["reply"] == tokenizer.decode(ids).removesuffix("<|end|>").lstrip(" ")
        assert line["reward"] == (None if line["prompt"] == "four" else len(line["reply"].encode()))
    first, second = (np.array([line["reward"] for line in lines[start:6:2]]) for start in (0, 1))
    assert (summary["prompts"], summary["scored_prompts"]) == (4, 3) and (first != second).any()
    assert [model["reward"]["value"] for model in summary["models"]] == pytest.approx([first.mean(), second.mean()])
    assert summary["pairs"][0]["win_rate"]["value"] == pytest.approx(np.mean((second > first) + (second == first) / 2))
    for words in ("Left out 1 repeat", "Skipped 1 prompt that a model can't", "leave out 1 prompt"):
        assert any(words in text for text in said)


def test_the_table_shows_text_as_text_and_a_model_ties_with_itself(folder, monkeypatch):
    monkeypatch.chdir(folder)
    flags = ["--reward", "rewards.py:length", "--temperature", "1", "--device", "cpu"]
    output = command("a", "a", "--prompt", "[b]bold\x1b[0m", "two", "--show", "1", *flags)
    assert "1. [b]bold\\x1b[0m" in output and "\x1b" not in output and "1 more prompt" in output
    assert "a (2) against a (1)\n  win rate 50% (9% to 91%), ties 100%, reward +0.000 (+0.000 to +0.000)" in output


def test_any_processes_and_device_give_the_same_comparison(ranks, folder):
    def body(world, strategy):
        config = CompareConfig(
            models=(folder / "a", folder / "b"),
            prompt=("one", "and two"),
            reward=("regex:[a-z]{2}",),
            temperature=0.8,
            top_p=0.9,
            samples=3,
            max_new_tokens=5,
            precision="fp32",
            strategy=strategy,
        )
        return list(compare(config, world).lines())

    with instep.start("cpu") as world:
        expected = body(world, "auto")
    assert len({json.loads(line)["reply"] for line in expected}) == 12
    assert ranks(3).run(body, "shard") + ranks(2, "sim").run(body, "auto") == [expected] * 5


def test_a_reward_model_scores_the_replies_and_is_refused_as_a_chat_model_before_any_work(folder, tmp_path):
    scorer = LlamaForSequenceClassification.from_pretrained(folder / "a", num_labels=1, pad_token_id=2)
    scorer.score.weight.data.normal_()
    scorer.save_pretrained(tmp_path)
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path)
    settings, started = {"prompt": "Hello", "max_new_tokens": 4, "precision": "fp32"}, []
    with instep.start("cpu") as world:
        found = compare(CompareConfig(models=(folder / "a", folder / "b"), reward=str(tmp_path), **settings), world)
        with pytest.raises(instep.InputError, match="is a reward model"):
            compare(CompareConfig(models=(folder / "a", tmp_path), **settings), world, on_token=started.append)
    assert not started
    for [answer] in found.answers[0]:
        turns = [*found.prompts[0].messages, {"role": "assistant", "content": answer.reply}]
        expected = scorer(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert answer.reward == pytest.approx(expected, abs=1e-4)


def test_a_strict_template_gets_turns_joined_or_the_prompt_is_skipped(folder, tmp_path):
    rule = "{% for m in messages if m.role != 'system' %}"
    rule += "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    strict = save_tiny_model(tmp_path, template=rule + TEMPLATE)
    roles = [("user", "user"), ("assistant", "user"), ("user",)]
    prompts = [Prompt([{"role": role, "content": "hi"} for role in own]) for own in roles]
    config = CompareConfig(models=(folder / "a", strict), system_prompt="Sys", max_new_tokens=1)
    with instep.start("cpu") as world, notices() as said:
        found = compare(config, world, prompts)
    assert [[turn["content"] for turn in p.messages] for p in found.prompts] == [["Sys", "hi", "hi"], ["Sys", "hi"]]
    assert "Skipped 1 prompt" in said[0] and "joined" in said[1]


def test_replies_outlive_a_reward_that_raises(folder, tmp_path):
    flags = ["--reward", f"{folder}/rewards.py:broken", "--out", tmp_path / "out.jsonl", "--device", "cpu"]
    with pytest.raises(instep.InputError, match="no good"):
        command(folder / "a", folder / "b", "--prompt", "one", *flags)
    assert (tmp_path / "out.jsonl").read_text().count("\n") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a"], "two models or more"),
        (["a", "b", "--samples", "2"], "do nothing at temperature 0"),
        (["a", "b", "--prompt", " "], "is empty"),
        (["a", "b", "--prompt", "x" * 600], "no prompt that all.*leave no room"),
        (["a", "b", "--data", "rows.jsonl", "--out", "./rows.jsonl"], "would overwrite"),
        (["a", "b", "--out", "a"], "is a folder"),
        (["a", "b", "--out", "rows.jsonl"], "something other than a comparison's replies"),
        (["a", "b", "--prompt", "one", "--reward", "number"], "has no answer"),
    ],
)
def test_bad_input_is_refused(folder, monkeypatch, words, message):
    monkeypatch.chdir(folder)
    with pytest.raises(instep.InputError, match=message):
        command(*words, "--device", "cpu")


def test_several_samples_count_as_one_prompt():
    rewards = [[[0, 2], [1, 2]], [[5, None], [3, 4]]]
    answers = [[[Answer("", 1, True, reward) for reward in samples] for samples in by_model] for by_model in rewards]
    [pair] = Comparison(["a", "b"], [Prompt.of_text("")] * 2, answers).head_to_heads()
    assert (pair.model, pair.win_rate.value, pair.ties, pair.gain.value) == ("b", (2.5 / 4 + 0) / 2, 1 / 8, -0.5)


def test_intervals_are_those_of_the_tables():
    wilson = share_of(np.arange(263) < 81)  # Newcombe's first example: 0.2553 to 0.3662
    assert (wilson.low, wilson.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    for count, quantile in [(2, 12.706), (6, 2.571), (11, 2.228), (121, 1.980)]:
        values = np.arange(count, dtype=float)
        assert mean_of(values).high - values.mean() == pytest.approx(
            quantile * values.std(ddof=1) / count**0.5, rel=1e-3
        )
    assert mean_of(np.ones(1)).low is None

import fcntl
import json
import signal
from itertools import combinations

import numpy as np
import pytest

import instep
from instep.data.chat.template import CHATML_TEMPLATE
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.errors import StoppedError
from instep.lm.sampling import Reply
from instep.model_source import find_model
from instep.workflows.chat_model import ChatModel
from instep.workflows.generate.config import GenerateConfig
from instep.workflows.generate.run import generate
from instep.workflows.intervals import mean_of, share_of
from tests.commands import in_process
from tests.hearing import notices
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer, write_rows

SAMPLED = {"temperature": 1.0, "samples": 4, "reward": ("regex:[a-m]",), "stop": tuple("xyz")}
TOOLS = [{"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    texts = ["Hello", "x" * 600, "[b]bold\x1b[0m\u2028", *map(str, range(8)), "Hello"]
    data = write_rows(folder / "rows.jsonl", [{"prompt": text, "answer": "7"} for text in texts])
    return {"model": save_tiny_model(folder / "tiny"), "data": data, "max_new_tokens": 6, "precision": "fp32"}


@pytest.fixture(scope="module")
def sampled(ranks, settings, tmp_path_factory):
    """A whole file of sampled replies, and its figures."""
    out = tmp_path_factory.mktemp("sampled") / "replies.jsonl"
    return out, ranks(1).run(generated, settings | SAMPLED, out)[0]


def generated(world, settings, out, stop_at=None):
    """The figures, or the error. Rank 0 is signalled once so many prompts are done."""

    def on_progress(done, _):
        if stop_at is not None and done >= stop_at and world.rank == 0:
            signal.raise_signal(signal.SIGTERM)

    try:
        return generate(GenerateConfig(**settings, out=out), world, on_progress=on_progress)
    except instep.InstepError as error:
        return error


def command(*words):
    return in_process(None, [*words, "--device", "cpu"])


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_greedy_replies_are_transformers_own_and_end_at_a_stop_string(settings, tmp_path):
    out, tokenizer, model = tmp_path / "new" / "replies.jsonl", tiny_tokenizer(), tiny_model()
    flags = [settings["model"], "--data", settings["data"], "--max-new-tokens", 6, "--precision", "fp32", "--limit", 5]
    with notices() as said:
        printed = command("generate", *flags, "--out", out)
    lines = read(out)
    assert [line["index"] for line in lines] == [0, 2, 3, 4] and "4 replies to 4 prompts" in printed
    assert any("Skipped 1 prompt that the model can't answer" in text for text in said)
    for line in lines:
        prompt = tokenizer.apply_chat_template(line["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
        assert line["reply"] == tokenizer.decode(ids).removesuffix("<|end|>").lstrip(" ")
        assert (line["tool_calls"], line["ended"], line["tokens"]) == ([], bool(ids[-1] == 0), len(ids))
        assert "reward" not in line and line["label"] == line["ended"]

    stop = next(letter for line in lines for letter in line["reply"][1:-1] if letter.isalnum())
    command("generate", *flags, "--out", out, "--stop", stop, "--start-over")
    for whole, cut in zip(lines, read(out), strict=True):
        assert cut["reply"] == whole["reply"].partition(stop)[0]
        assert cut["ended"] == (whole["ended"] or stop in whole["reply"])
        assert cut["tokens"] < whole["tokens"] or stop not in whole["reply"][:-1]
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_the_figures_follow_from_the_lines(sampled):
    out, figures = sampled
    rewards = np.array([line["reward"] for line in read(out)]).reshape(11, 4)
    assert 0 < rewards.mean() < 1 and len({line["reply"] for line in read(out)}) > 30

    def by_prompt(values):  # the first prompt and the last are the same
        return np.array([(values[0] + values[-1]) / 2, *values[1:-1]])

    assert (figures.prompts, figures.scored_prompts, figures.replies) == (11, 10, 44)
    assert figures.reward == share_of(by_prompt(rewards.mean(1))) and list(figures.pass_at) == [1, 2, 4]
    for k, found in figures.pass_at.items():
        draws = [np.mean([max(draw) for draw in combinations(own, k)]) for own in rewards]
        assert found.value == pytest.approx(by_prompt(draws).mean())
    assert all(line["label"] == (line["ended"] and line["reward"] == 1) for line in read(out))


@pytest.mark.parametrize(("size", "device", "strategy"), [(2, "cpu", "shard"), (3, "cpu", "auto"), (1, "sim", "auto")])
def test_any_layout_continues_a_stopped_file_to_the_same_bytes(
    ranks, settings, sampled, tmp_path, size, device, strategy
):
    out, whole = tmp_path / "replies.jsonl", sampled[0].read_bytes()
    settings = settings | SAMPLED | {"strategy": strategy}
    if size < 3:
        errors = ranks(size, device).run(generated, settings, out, 1)
        assert all(isinstance(error, StoppedError) for error in errors) and len(read(out)) == 16 * size
    # As a kill leaves it: some of a prompt's lines, and part of another.
    out.write_bytes(whole[: len(b"".join(whole.splitlines(keepends=True)[:6])) + 25])
    for figures in ranks(size, device).run(generated, settings, out):
        assert (figures.reward, figures.pass_at) == (sampled[1].reward, sampled[1].pass_at)
    assert out.read_bytes() == whole


def test_a_file_is_extended_but_nothing_else_is_touched(ranks, settings, sampled, tmp_path):
    out, whole = tmp_path / "replies.jsonl", sampled[0].read_bytes()

    def attempt(**changes):
        return ranks(1).run(generated, settings | SAMPLED | changes, out)[0]

    assert attempt(limit=3).prompts == 2 and attempt().prompts == 11 and out.read_bytes() == whole
    other_model = save_tiny_model(tmp_path / "other", seed=1)
    for changes in ({"seed": 1}, {"stop": ()}, {"limit": 3}, {"model": other_model}, {"reward": ("number",)}):
        assert "--start-over" in str(attempt(**changes)) and out.read_bytes() == whole
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another job is writing" in str(attempt(start_over=True)) and out.read_bytes() == whole
    assert "no tool call" in str(attempt(start_over=True, reward=("tool_calls",))) and out.read_bytes() == whole

    for contents in (b"notes", b'{"index": 0, "text": "mine"}', b'{"index": 0}\n', whole + b"a remark\n"):
        out.write_bytes(contents)
        assert "not one that instep generate wrote" in str(attempt(start_over=True)) and out.read_bytes() == contents
    out.write_bytes(edited := whole[whole.index(b'{"index": 2') :])
    assert "lines were taken out" in str(attempt())
    assert attempt(start_over=True, limit=1).prompts == 1
    assert out.with_name("replies.jsonl.kept").read_bytes() == edited
    assert "among the --data files" in str(attempt(data=str(out)))


def test_the_best_reply_is_kept_and_the_figures_count_all(ranks, settings, sampled, tmp_path):
    (tmp_path / "rewards.py").write_text("def length(prompts, replies, rows):\n    return list(map(len, replies))\n")
    changes = {"reward": (f"{tmp_path}/rewards.py:length",), "keep": "best", "pass_reward": 5.0}
    [figures] = ranks(1).run(generated, settings | SAMPLED | changes, tmp_path / "best.jsonl")
    every, means = read(sampled[0]), []
    for line in read(tmp_path / "best.jsonl"):
        own = [other for other in every if other["index"] == line["index"]]
        assert line["reply"] == max(own, key=lambda other: (other["ended"], len(other["reply"])))["reply"]
        assert line["sample_rewards"] == [len(other["reply"]) for other in own]
        assert line["label"] == (line["ended"] and line["reward"] >= 5)
        means.append(np.mean(line["sample_rewards"]))
    assert figures.reward == mean_of(np.array([(means[0] + means[-1]) / 2, *means[1:-1]]))
    assert figures.replies == 11 and list(figures.pass_at) == [1, 2, 4]


def test_calls_and_reasoning_are_parsed_scored_and_fit_to_train_on(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "tiny", template=CHATML_TEMPLATE.replace("<|im_", "<|"))
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
    chat = '[{"role": "user", "content": "A chat as JSON"}]'
    texts = ["<think>\nHm.\n</think>\n\n" + call % 1 + "<|end|>", call % 2 + "<|end|>", chat + "<|end|>", "Cut o"]

    class Scripted:
        def sample(self, requests, *_):
            ids = map(tiny_tokenizer().encode, texts)
            return [[Reply(own, [], own[-1] == 0)] for _, own in zip(requests, ids, strict=True)]

    monkeypatch.setattr(ChatModel, "load_sampler", lambda *_: Scripted())
    asking = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    after = [asking, {"role": "tool", "content": {"sum": 1}}, {"role": "assistant", "content": "It is one."}]
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Earlier reply"}]
    turns = [(earlier, after), ([], [asking]), ([], after[2:]), ([], after[2:])]
    rows = [
        {"messages": [*a, {"role": "user", "content": f"Q{n}"}, *b], "tools": TOOLS} for n, (a, b) in enumerate(turns)
    ]
    out, data = tmp_path / "replies.jsonl", write_rows(tmp_path / "rows.jsonl", rows)
    figures = json.loads(command("generate", model, "--data", data, "--out", out, "--reward", "tool_calls", "--json"))
    first, *_ = lines = read(out)
    assert (first["reply"], first["reasoning"]) == ("", "Hm.")
    assert first["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    assert [(line["reward"], line["label"]) for line in lines] == [(1, True), (0, False), (1, True), (1, False)]
    assert (figures["reward"]["value"], figures["labelled_good"]) == (0.75, 2)

    config = DataConfig(model=model, data=(str(out),))
    tokenizer = load_tokenizer(find_model(model), config)
    rows = prepare(config, tokenizer, seed=0).train
    trained = [tokenizer.decode(one.ids[one.weights > 0].tolist()) for row in range(len(rows)) for one in rows[row]]
    assert trained == [texts[0], texts[2]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data": ()}, "needs prompts"),
        ({"stop": ("",)}, "--stop is empty"),
        ({"keep": "best", "reward": ("exact",)}, "--samples of 2"),
        ({"samples": 2}, "Add --temperature"),
        ({"pass_reward": 1.0}, "Add --reward"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(changes, words):
    with pytest.raises(instep.InputError, match=words):
        GenerateConfig(**{"model": "m", "data": ("d",), "out": "o"} | changes)

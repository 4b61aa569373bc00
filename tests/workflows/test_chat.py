import io
from dataclasses import replace

import pytest

import instep
from instep.cli.main import run
from instep.lm.sampling import Sampling
from instep.recipes.config import SftConfig
from instep.recipes.harness.run import run_recipe
from instep.workflows.chat import Chat
from instep.workflows.chat_model import ChatModel
from tests.commands import Command
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer, write_rows

GREEDY = Sampling(temperature=0, top_p=1)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A base model without a template, taught two answers and one that depends on the turn before."""
    folder = tmp_path_factory.mktemp("taught")

    def row(*texts):
        return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}

    rows = [row("hi", "é[b]\x1b!"), row("a", "one", "?", "two"), row("?", "none")]
    base, data = save_tiny_model(folder / "base", template=None), write_rows(folder / "rows.jsonl", rows)
    with instep.start("cpu") as world:
        run_recipe(
            "sft", SftConfig(model=base, data=data, out=folder / "run", steps=150, lr=0.01, system_prompt="Sys"), world
        )
    return str(folder / "run")


def test_piped_lines_are_answered_with_history_until_quit(taught):
    with Command("chat", taught, "--temperature", 0, stdin="hi\n/clear\n\na\n?\n/clear\n?\n/quit\nhi\n") as job:
        assert job.wait() == 0
        assert job.stdout == "é[b]\\x1b!\none\ntwo\nnone\n"
        assert "cut off" not in job.stderr


def test_a_reply_streams_in_whole_characters(taught):
    pieces = []
    with instep.start("cpu") as world:
        chat = Chat(ChatModel(f"{taught}/model"), world, sampling=replace(GREEDY, max_new_tokens=20))
        assert chat.reply("hi", pieces.append) and chat._tokenizer.system_prompt == "Sys"
    assert pieces == ["é", "[", "b", "]", "\x1b", "!"]


def test_a_reply_that_reaches_its_limit_says_so(taught, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\n"))
    assert run(["chat", taught, "--temperature", "0", "--max-new-tokens", "2", "--device", "cpu"]) == 0
    output = capsys.readouterr()
    assert output.out == "no\n" and "cut off" in output.err


def test_greedy_replies_are_transformers_own_and_the_seed_decides_sampled_ones(tiny):
    def reply(sampling, seed=0):
        with instep.start("cpu") as world:
            chat = Chat(
                ChatModel(tiny), world, sampling=replace(sampling, max_new_tokens=12), seed=seed, precision="fp32"
            )
            chat.reply("Hello", lambda text: None)
        return chat.history[-1]["content"]

    tokenizer, turn = tiny_tokenizer(), [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    generated = tiny_model().generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert reply(GREEDY) == tokenizer.decode(generated)
    sampled = Sampling(temperature=1, top_p=0.9)
    assert reply(sampled, 1) == reply(sampled, 1) != reply(sampled, 2)


def test_a_lora_run_answers_with_its_adapter(taught, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "two"}])
    settings = {"steps": 30, "lr": 0.01, "lora_rank": 4, "merge": False, "system_prompt": "Sys"}
    with instep.start("cpu") as world:
        run_recipe("sft", SftConfig(model=taught, data=data, out=tmp_path / "run", **settings), world)
        chat = Chat(ChatModel(str(tmp_path / "run")), world, sampling=replace(GREEDY, max_new_tokens=9))
        assert chat.reply("?", lambda text: None) and chat.history[-1]["content"] == "two"


def test_a_long_conversation_forgets_its_start_and_one_long_message_is_refused(tiny, caplog):
    with instep.start("cpu") as world:
        chat = Chat(ChatModel(tiny), world, sampling=replace(GREEDY, max_new_tokens=3))
        for letter in "abc":
            chat.reply(letter * 200, lambda text: None)
        assert [turn["content"][0] for turn in chat.history[::2]] == ["b", "c"] and "forgot 1 exchange" in caplog.text
        with pytest.raises(instep.InputError, match="has room for 512"):
            chat.reply("x" * 600, lambda text: None)

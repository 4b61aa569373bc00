"""`generate`, `evaluate` and `export` as calls, against their commands."""

import json

import pandas as pd
import pytest

import instep
from instep.cli.main import run
from tests.tiny import conversations, write_rows

PROMPTS = ["one", "two cats"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    out = tmp_path_factory.mktemp("trained")
    settings = {"eval_share": 0.25, "batch_size": 4, "steps": 2, "save_every": 1, "precision": "fp32"}
    return out, instep.sft(model=tiny, data=conversations(12), out=out, lora_rank=2, progress=False, **settings)


def test_generate_gives_the_commands_lines(tmp_path, trained, cpu_alone, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    run(["generate", str(trained[0]), "--data", data, "--out", "command.jsonl", "--max-new-tokens", "5"])
    expected = [json.loads(line) for line in (tmp_path / "command.jsonl").read_bytes().splitlines()]
    replies = instep.generate(trained[0], PROMPTS, max_new_tokens=5)
    assert replies.lines == expected and replies.texts == [line["reply"] for line in expected] and not replies.out
    assert instep.generate(trained[0], data=data, out="command.jsonl", max_new_tokens=5).lines == expected
    turns = [{"role": "user", "content": PROMPTS[1]}]
    scored = instep.generate(trained[0], turns, max_new_tokens=5, reward=lambda prompts, replies, rows: [0.25])
    assert scored.texts == replies.texts[1:] and scored.lines[0]["reward"] == 0.25
    assert sorted(path.name for path in tmp_path.iterdir() if path.name[0] != ".") == ["command.jsonl", "prompts.jsonl"]


def test_texts_line_up_with_the_prompts(tiny):
    def texts(prompts):
        return instep.generate(tiny, prompts, max_new_tokens=3, progress=False).texts

    first, second = texts(PROMPTS)
    table = pd.DataFrame({"question": [PROMPTS[0], "long " * 200, PROMPTS[1]]})
    assert texts(table.question) == [first, "", second]
    for prompts, words in [({"role": "user"}, "not a dict"), (table, "Rows go in data="), (["a", " "], "1 is empty")]:
        with pytest.raises(instep.InputError, match=words):
            texts(prompts)


def test_the_calls_work_inside_a_job(tmp_path, trained, ranks):
    out, finished = trained

    def use(world, name):
        exported = instep.export(out, step=1, out=tmp_path / name, dtype="fp32")
        loss = instep.evaluate(out, precision="fp32")["eval_loss"]
        texts = instep.generate(exported.path, PROMPTS, max_new_tokens=3, precision="fp32").texts
        return exported.step, sorted(exported.gaps), texts, loss

    results = [*ranks(1, "sim").run(use, "sim"), *ranks(2).run(use, "two")]
    assert [result[:3] for result in results] == [(1, ["adapter", "model"], results[0][2])] * 3
    assert [result[3] for result in results] == pytest.approx([finished.history[-1]["eval_loss"]] * 3, rel=1e-5)


def test_export_and_the_refusals(tmp_path, trained):
    exported = instep.export(trained[0], merge=False)
    assert exported.path == trained[0] / "exports/step-2" and (exported.path / "adapter_config.json").is_file()
    for call, words in [
        (lambda: instep.export(), "without run="),
        (lambda: instep.export(trained[0], format="gguf"), "needs a file to write"),
        (lambda: instep.generate(trained[0]), "needs prompts"),
        (lambda: instep.generate(trained[0], "a", data="b"), "Pass one of them"),
        (lambda: instep.evaluate(trained[0], json=True), "no use for `json`"),
    ]:
        with pytest.raises(instep.InputError, match=words):
            call()

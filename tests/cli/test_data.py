import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from instep.cli.main import run as instep
from instep.data.chat.tokenizer import ChatTokenizer, load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare, tokenise
from instep.errors import InputError
from instep.model_source import find_model
from tests.data import templates as t
from tests.data.kit import model_folder, raw_tokenizer, write_rows

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample data is not beside the checkout")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), t.PHI)


def test_the_report_describes_the_whole_file(tmp_path, model, capsys):
    same, long = {"prompt": "Hi", "completion": "Hello"}, {"prompt": "a", "completion": "Hello" + " Hello" * 30}
    data = write_rows(tmp_path / "a.jsonl", [same] * 150 + [long, same | {"completion": ""}])
    evaluation = write_rows(tmp_path / "b.jsonl", [same, same | {"completion": "b"}, same | {"prompt": "new"}])
    config = tmp_path / "config.yaml"
    config.write_text(f"model: {model}\ndata: {data}\nmax_length: 10\ncolumns: {{prompt: prompt}}\n")
    instep(["data", "--config", str(config), "--json"])
    report = json.loads(capsys.readouterr().out)
    expected = {
        "rows": 152,
        "used": 151,
        "tokens": 150 * 7 + 10,
        "trained_tokens": 150 * 2 + 6,
        "cut": 1,
        "duplicates": 149,
    }
    assert {key: report[key] for key in expected} == expected
    assert [(entry["up_to"], entry["rows"]) for entry in report["histogram"]] == [(8, 150), (16, 0), (32, 0), (64, 1)]

    instep(["data", "--data", str(data), "--model", model, "--eval-data", str(evaluation)])
    shown = capsys.readouterr().out
    assert "3 read, 3 used, 2 with a training row's prompt, 1 identical" in shown
    assert "<|user|>Hi<|end|><|assistant|>[[Hello<|end|>]]" in shown and "Skipped 1 row with an empty reply" in shown


def test_prompts_are_recognised_but_not_from_one_row_that_lacks_its_reply(tmp_path, model, capsys):
    instep(["data", str(write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi"}] * 2)), "--model", model, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["kind"], report["used"], report["trained_tokens"]) == ("prompts", 2, 0)
    mixed = write_rows(tmp_path / "b.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi", "completion": "Hello"}])
    with pytest.raises(InputError, match="line 1: has a prompt"):
        instep(["data", str(mixed), "--model", model])


def test_a_question_about_a_label_is_answered_on_the_command_line(tmp_path, model, capsys):
    rows = [{"prompt": "Hi", "completion": "Hello", "rating": stars, "image": "a.png"} for stars in (1, 4, 5)]
    command = ["data", str(write_rows(tmp_path / "a.jsonl", rows)), "--model", model, "--json", "--columns", "media="]
    with pytest.raises(InputError, match=r"line 1: .*--columns label=rating good=4\.\.5"):
        instep(command)
    for answer, used in ((["label=rating", "good=4..5"], 2), (["label=rating", "good=5"], 1), (["label="], 3)):
        instep([*command, *answer])
        assert json.loads(capsys.readouterr().out)["used"] == used


def test_the_users_text_is_shown_as_text_in_a_process_without_torch(tmp_path, model):
    row = {"prompt": "\x1b]0;title\x07 [bold]:smile: 猫", "completion": "\x1b[2J[/red]\x9b", "\x1b[31m": 1}
    data = write_rows(tmp_path / "a\x1b[5m.jsonl", [row])
    command = [sys.executable, "-X", "importtime", "-m", "instep", "data", data, "--model", model]
    env = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=200, check=True)
    assert r"\x1b]0;title\x07 [bold]:smile: \u732b" in done.stdout
    assert "\x1b[1;32m" + r"\x1b[2J[/red]\x9b<|end|>" + "\x1b[0m" in done.stdout and done.stdout.count("\x1b") == 2
    assert " tokenizers\n" in done.stderr and " torch.nn\n" not in done.stderr


@needs_shared
def test_every_sample_file_loads_with_its_documented_rows():
    table = re.findall(r"^\| (`.*?`) \| ([\d,]+) \|", (SHARED / "SOURCES.md").read_text(), re.MULTILINE)
    documented = {name: rows for names, rows in table for name in re.findall("`(.*?)`", names)}
    assert len(documented) == len([path for path in SHARED.glob("*/*") if path.parent.name != "licences"])
    del documented["tools/bfcl_simple_answers.jsonl"]  # the accepted calls of another file's requests, and no data set
    for name, rows in documented.items():
        columns = {"prompt": "dialogue", "completion": "section_text"} if "dialogue_summary" in name else {}
        config = DataConfig(model="unused", data=SHARED / name, columns=columns, max_length=50_000)
        [part], _ = tokenise(config, ChatTokenizer(raw_tokenizer(), config=config), kind=None)
        identical_pairs = {"polite_pairs_synthetic": 6, "hh_implicit_prompt": 1}.get(Path(name).stem, 0)
        assert part.store.summary.rows == int(rows.replace(",", "")) == len(part.store) + identical_pairs, name
        assert (part.store.summary.kind == "pairs") == ("pairs" in name or "hh_" in name)


@needs_shared
def test_real_conversations_get_the_ids_that_a_real_template_gives():
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "sft" / "oasst1.jsonl"
    config = DataConfig(model=name, data=path, eval_share=0, max_length=8192)
    try:
        tokenizer = load_tokenizer(find_model(name), config)
    except InputError as error:
        pytest.skip(f"the tokenizer can't be had: {error}")
    rows = prepare(config, tokenizer, seed=0).train
    for index, line in enumerate(path.read_bytes().splitlines()):
        messages = json.loads(line)["messages"]
        [sequence] = rows[index]
        assert sequence.ids.tolist() == tokenizer.tokenizer.apply_chat_template(messages)["input_ids"]
        replies = "".join(turn["content"] + "<|im_end|>" for turn in messages if turn["role"] == "assistant")
        assert tokenizer.decode(sequence.ids[sequence.weights > 0].tolist()) == replies

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock

import pandas as pd
import pyarrow as pa
import pytest
import torch.nn.functional as F
import torch.utils.data
import yaml

import instep
from instep.api.rows import with_rows_in_files
from instep.cli.main import run
from instep.training.run.folder import RunFolder
from tests.agreement import assert_same_run
from tests.api.toys import column, steady
from tests.commands import flags
from tests.tiny import conversations, pairs, read_metrics, tiny_model, write_rows

QUICK = {"batch_size": 4, "steps": 2, "precision": "fp32", "device": "cpu"}


def test_a_call_with_rows_in_memory_equals_the_command_and_can_be_repeated(tmp_path, tiny, cpu_alone, capsys):
    rows, handler = conversations(12), signal.getsignal(signal.SIGINT)
    settings = {"model": tiny, "eval_share": 0.25, **QUICK}
    run(["sft", *flags(settings | {"data": write_rows(tmp_path / "rows.jsonl", rows), "out": tmp_path / "command"})])
    capsys.readouterr()
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(instep.sft, data=rows, out=tmp_path / "call", **settings).result()
    assert "step 2/2" in capsys.readouterr().out and first.exported_step == 2
    assert steady(read_metrics(tmp_path / "call")) == steady(read_metrics(tmp_path / "command"))
    cached = Path(RunFolder(tmp_path / "call").require_record().settings["data"][0])
    cached.write_text("".join(cached.read_text().splitlines(keepends=True)[:6]))
    assert instep.sft(data=iter(rows), out=tmp_path / "call", **settings) == replace(first, exported_step=None, gaps={})
    assert first.history == read_metrics(tmp_path / "call") and not first.stopped
    branch = instep.sft(from_=f"{tmp_path / 'call'}@2", out=tmp_path / "branch", steps=3, progress=False)
    assert branch.step == 3 and not capsys.readouterr().out and signal.getsignal(signal.SIGINT) is handler

    _, header, card = (first.model / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["pipeline_tag"] == "text-generation" and str(tmp_path.parent) not in card
    lines = read_metrics(tmp_path / "call")
    assert f"| loss | {lines[0]['eval_start_loss']:.5g} | {lines[1]['eval_loss']:.5g} |" in card


def test_a_call_starts_its_own_ranks_with_a_function_that_no_file_holds(tmp_path, tiny):
    letters = "aeiou"

    def vowels(prompts, replies, rows):
        return [sum(map(reply.count, letters)) + len(reply) / 10 for reply in replies]

    settings = {"model": tiny, "data": conversations(8), "reward": vowels, "group_size": 2, "max_new_tokens": 4}
    settings |= {**QUICK, "steps": 3, "max_length": 256, "progress": False}
    instep.grpo(out=tmp_path / "one", **settings)
    logged, lock = [], Lock()  # which no other process could be sent
    callbacks = {"on_log": lambda line: lock and logged.append(line), "stop_when": lambda line: line["step"] == 2}
    stopped = instep.grpo(out=tmp_path / "two", processes=2, **settings, **callbacks)
    assert stopped.stopped and column(logged, "reward") == column(stopped.history, "reward") and len(logged) == 2
    assert instep.grpo(out=tmp_path / "two", **settings).exported_step == 3
    found, expected = read_metrics(tmp_path / "two"), read_metrics(tmp_path / "one")
    assert column(found, "reward") == pytest.approx(column(expected, "reward")) and any(column(found, "reward"))


def test_under_a_launcher_a_loss_of_ones_own_trains_as_the_built_in_one_does(tmp_path, tiny, ranks):
    def sigmoid(log_probs, reference, lengths):
        chosen, rejected = (log_probs - reference).unbind(1)
        return -F.logsigmoid(0.1 * (chosen - rejected))

    def hinge(log_probs, reference, lengths):
        chosen, rejected = (log_probs - reference).unbind(1)
        return F.relu(1 - chosen + rejected)

    def train(world):
        settings = {"model": tiny, "data": pairs(8), **QUICK, "steps": 3, "lr": 0.01, "progress": False}
        for name, loss in {"built-in": "sigmoid", "own": sigmoid, "hinge": hinge}.items():
            instep.dpo(out=tmp_path / name, loss=loss, **settings)
        with pytest.raises(instep.InputError, match="--loss has other contents"):
            instep.dpo(out=tmp_path / "own", loss=hinge, **settings)
        with pytest.raises(instep.InputError, match="this job already has 2"):
            instep.dpo(out=tmp_path / "own", processes=3, **settings)

    ranks(2).run(train)
    assert_same_run(read_metrics(tmp_path / "own"), read_metrics(tmp_path / "built-in"))
    assert read_metrics(tmp_path / "hinge")[0]["loss"] == pytest.approx(1, abs=1e-3)


def test_the_arguments_of_a_partial_preference_loss_define_the_run_and_a_branch_may_change_them(tmp_path, tiny):
    def scaled(log_probs, reference, lengths, scale):
        return scale * (log_probs[:, 1] - log_probs[:, 0])

    settings = {"model": tiny, "data": pairs(4), "out": tmp_path / "a", **QUICK, "steps": 1, "progress": False}
    instep.dpo(loss=partial(scaled, scale=1), **settings)
    with pytest.raises(instep.InputError, match="--loss has other contents"):
        instep.dpo(loss=partial(scaled, scale=2), **settings)
    branch = instep.dpo(from_=f"{tmp_path}/a@1", loss=partial(scaled, scale=0), out=tmp_path / "b", steps=2)
    assert branch.history[0]["loss"] != 0 == branch.history[1]["loss"]


def test_a_table_may_hold_times_and_paths():
    table = pd.DataFrame({"when": [pd.Timestamp("2024-05-01 12:00"), pd.NaT], "image": [Path("a.png"), None]})
    lines = with_rows_in_files({"data": table})["data"].read_text().splitlines()
    assert list(map(json.loads, lines)) == [
        {"when": "2024-05-01 12:00:00", "image": "a.png"},
        {"when": None, "image": None},
    ]


def test_several_data_sets_are_mixed_as_their_files_are(tmp_path, tiny):
    chats, texts = conversations(12), [{"text": f"Note {number} is short."} for number in range(6)]
    settings = {"model": tiny, "mix": [1, 3], "eval_share": 0.3, "progress": False, **QUICK}
    paths = [write_rows(tmp_path / f"data_{number}.jsonl", rows) for number, rows in enumerate((chats, texts))]
    expected = instep.sft(data=paths, out=tmp_path / "files", **settings).history
    found = instep.sft(data=[chats, pd.DataFrame(texts)], out=tmp_path / "rows", **settings).history
    assert steady(found) == steady(expected) and "eval_loss/data_1" in found[-1]


def test_a_list_is_told_to_be_rows_or_data_sets():
    def read(data):
        paths = with_rows_in_files({"data": data})["data"]
        files = paths if isinstance(paths, list) else [paths]
        return [[json.loads(line) for line in Path(path).read_text().splitlines()] for path in files]

    rows, turns = [{"q": "a"}, {"q": "b"}], [row["messages"] for row in conversations(2)]
    for one in (rows, turns, [["a", "b"], ["c", "d"]]):
        assert read(one) == read(iter(one)) == [one]
    assert read([rows, turns]) == [rows, turns] and read((turns, rows)) == [turns, rows]
    path = with_rows_in_files({"data": rows})["data"]
    kinds = [pa.Table.from_pylist(rows), path, iter(rows), torch.utils.data.Subset(rows, [0, 1])]
    assert read(kinds) == [rows] * 4 and read(kinds[0]) == read(kinds[3]) == [rows]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batchsize": 3}, r"no setting 'batchsize'\. Did you mean batch_size\?"),
        ({"schedule": "cosin"}, "schedule takes one of cosine"),
        ({"steps": 1e3}, "steps takes a whole number"),
        ({"data": {"train": []}}, "Of several splits, pass one"),
        ({"data": [{"text": object()}]}, "one holds a object"),
        ({"model": tiny_model}, "not an object of type function"),
        ({"on_log": []}, "on_log takes a function"),
        ({"data": [conversations(2), {"text": "a"}]}, r"data\[1\] takes paths or rows"),
        ({"log_to": "mlflow"}, "one of tensorboard, wandb"),
    ],
)
def test_wrong_keywords_are_named(tmp_path, changes, words):
    with pytest.raises(instep.InputError, match=words):
        instep.sft(**{"model": "m", "data": "d", "out": tmp_path / "run"} | changes)
    with pytest.raises(instep.InputError, match="without model= and data="):
        instep.sft(out=tmp_path / "run")

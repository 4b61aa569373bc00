"""--eval-reward, and the held-out loss of each source."""

import json
from pathlib import Path

import pytest

import instep
from instep.console.progress import showing_progress
from instep.errors import StoppedError
from instep.recipes.config import SftConfig
from instep.testing.faults import Fault
from instep.workflows.evaluate import evaluate
from tests.commands import in_process
from tests.recipes.runs import Runs
from tests.tiny import conversations, pairs, write_rows

FUNCTION = "def code(prompts, replies, rows):\n    return [sum(reply.encode()) for reply in replies]\n"


@pytest.fixture(scope="module")
def runs(ranks, tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("eval-reward"), ranks)
    (runs.folder / "rewards.py").write_text(FUNCTION)
    runs.reward = f"{runs.folder}/rewards.py:code"
    runs.settings |= {"steps": 4, "eval_every": 2, "eval_reward": (runs.reward,), "eval_max_new_tokens": 5}
    runs.finish("whole", keep_best="reward")
    return runs


def rewards(lines):
    return [lines[0]["eval_start_reward"], *(line["eval_reward"] for line in lines if "eval_reward" in line)]


def samples(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


def test_the_reward_is_that_of_generate_and_chooses_the_export(runs, tmp_path):
    logged = rewards(runs.metrics("whole"))
    assert len(set(logged)) == 3
    for model, expected in ((runs.settings["model"], logged[0]), (runs.folder / "whole", max(logged[1:]))):
        words = ["generate", model, "--data", runs.settings["eval_data"], "--out", tmp_path / "out", "--start-over"]
        words += ["--reward", runs.reward, "--max-new-tokens", 5, "--precision", "fp32", "--device", "cpu", "--json"]
        assert json.loads(in_process(None, words))["reward"]["value"] == pytest.approx(expected)
    logged_samples = samples(runs.folder / "whole")
    assert [sample["step"] for sample in logged_samples] == [0] * 7 + [2] * 7 + [4] * 7
    assert sum(sample["reward"] for sample in logged_samples[:7]) / 7 == pytest.approx(logged[0])

    in_process(None, ["report", runs.folder / "whole", "--out", tmp_path / "report.html"])
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("last eval_reward", "Sample replies", logged_samples[0]["prompt"], "step 4"))


def test_sampling_leaves_training_as_it_was(runs):
    plain = runs.finish("plain", eval_reward=(), eval_max_new_tokens=256)
    for line, with_reward in zip(plain, runs.metrics("whole"), strict=True):
        assert all(line.get(name) == with_reward.get(name) for name in ("loss", "grad_norm", "eval_loss"))
    assert not (runs.folder / "plain/samples.jsonl").exists()


@pytest.mark.parametrize(("size", "device", "strategy"), [(2, "cpu", "shard"), (1, "sim", "auto")])
def test_a_resume_on_another_layout_gives_the_same_answers(runs, size, device, strategy):
    stop = Fault("sigterm", step=3)
    assert isinstance(runs.attempt(device, faults=[stop]).error, StoppedError)
    lines = runs.finish(device, size, device=device, strategy=strategy)
    assert rewards(lines) == rewards(runs.metrics("whole"))
    assert samples(runs.folder / device) == samples(runs.folder / "whole")


def measured(world, run, changes):
    return evaluate(run, world, precision="fp32", **changes)


def test_eval_runs_a_function_only_if_it_is_named_again(runs, ranks):
    run, best = str(runs.folder / "whole"), max(rewards(runs.metrics("whole"))[1:])
    assert "eval_reward" not in ranks(1).run(measured, run, {})[0]
    assert ranks(1).run(measured, run, {"eval_reward": (runs.reward,)})[0]["eval_reward"] == pytest.approx(best)


@pytest.mark.parametrize(("command", "rows"), [("sft", conversations), ("dpo", pairs), ("reward", pairs)])
def test_each_source_of_a_mix_has_its_loss_and_only_held_out_prompts_are_answered(ranks, tmp_path, command, rows):
    runs, all_rows = Runs(tmp_path, ranks, command, rows), rows(24)
    data = (write_rows(tmp_path / "a.jsonl", all_rows[:16]), write_rows(tmp_path / "b.jsonl", all_rows[16:]))
    runs.settings |= {"data": data, "mix": (1, 1), "eval_data": (), "eval_share": 0.3, "steps": 1}
    answering = {} if command == "reward" else {"eval_reward": ("regex:e",), "eval_max_new_tokens": 2}
    [line] = runs.finish("mixed", keep_best="loss/b", **answering)
    low, high = sorted(line[f"eval_loss/{name}"] for name in "ab")
    assert low < line["eval_loss"] < high
    if answering:
        assert len({sample["prompt"] for sample in samples(tmp_path / "mixed")}) == 7 and "eval_reward" in line

    [both] = runs.finish("both", eval_data=data, eval_share=None)
    [alone] = runs.finish("alone", eval_data=data[1:], eval_share=None)
    assert both["eval_loss/b"] == pytest.approx(alone["eval_loss"], rel=1e-5) and "eval_loss/b" not in alone


def test_what_cannot_work_is_refused_before_anything_is_written(runs):
    runs.refused("new", "--eval-reward needs held-out prompts", eval_data=(), eval_share=0)
    runs.refused("new", "--eval-reward nmber is no model folder", eval_reward=("nmber",))
    runs.refused("new", "--eval-reward tool_calls found no tool call", eval_reward=("tool_calls",))
    runs.refused("new", "Name one with --eval-reward", eval_reward=(), eval_max_new_tokens=256, keep_best="reward")
    runs.refused("whole", "--eval-reward has other contents", eval_reward=("regex:a",), steps=5)
    with pytest.raises(instep.InputError, match="--eval-prompts does nothing without"):
        SftConfig(model="m", data=("d",), out=Path("o"), eval_prompts=3)


def test_the_terminal_shows_samples_as_text(capsys):
    with showing_progress() as display:
        display.sampled(20, [{"prompt": "Two\nlines", "reply": "\x1b[2J[b]Hi", "reward": 1.0, "ended": False}])
    shown = capsys.readouterr().out
    assert shown == "held-out answers after step 20\n  > Two lines\n    \\x1b[2J[b]Hi  (reward 1, cut off)\n"

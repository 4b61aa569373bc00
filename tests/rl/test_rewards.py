"""Prompts as rewards get them, and users' functions that misbehave."""

import datetime
import json
import math
import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest
import torch

from instep import InputError
from instep.data.prompts import Prompt, prompt_of, read_prompts
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import ExampleReader
from instep.data.schema.raw_row import as_json
from instep.recipes.online.base import rollout_contents
from instep.recipes.online.config import GrpoConfig
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.config import RewardsConfig
from instep.rl.sample_log import SampleLog
from instep.training.run.folder import RunFolder
from tests.data import kit
from tests.data import templates as t
from tests.data.kit import assistant, user
from tests.rl.kit import scored
from tests.tiny import write_rows


@pytest.mark.parametrize(
    ("row", "columns", "answer"),
    [
        ({"question": "Q", "answer": "SECRET", "level": 3}, {}, "SECRET"),
        ({"problem": "Q", "solution": "SECRET, at length", "answer": "SECRET"}, {}, "SECRET"),
        ({"prompt": "Q", "answers": ["SECRET", "other"], "tests": [{"in": 1}]}, {}, "SECRET"),
        ({"text": "Q", "ground_truth": "SECRET"}, {}, "SECRET"),
        ({"prompt": [user("Q")], "checker": {"truth": "SECRET"}}, {"answer": "checker.truth"}, "SECRET"),
        ({"prompt": "Q", "body": "SECRET"}, {"answer": "body"}, "SECRET"),
        ({"messages": [user("Q"), assistant("SECRET")]}, {}, "SECRET"),
        ({"messages": [user("Q"), assistant("SECRET, at length")], "answer": "SECRET"}, {}, "SECRET"),
        ({"prompt": "Q", "chosen": "SECRET", "rejected": "no"}, {}, "SECRET"),
        ({"prompt": "Q", "response": "SECRET", "rejected": "no"}, {}, "SECRET"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: SECRET", "rejected": "\n\nHuman: Q\n\nAssistant: no"}, {}, "SECRET"),
        ({"prompt": "Q", "note": "SECRET"}, {}, None),
    ],
)
def test_the_answer_and_every_column_are_kept_and_never_reach_the_prompt(tmp_path, row, columns, answer):
    path = write_rows(tmp_path / "rows.jsonl", [row])
    done = kit.Run(path, t.PHI, kind="prompts", columns=columns)
    assert done.texts() == ["<|user|>Q<|end|><|assistant|>"] and "Skipped" not in done.notices
    assert (
        done.rows.prompt(0) == Prompt([user("Q")], row, answer, f"{path}, line 1") == read_prompts([path], columns)[0]
    )


def test_prompts_of_many_batches_keep_their_own_rows_and_leave_room_for_the_reply(tmp_path):
    rows = [{"prompt": f"{n}" + "x" * 200 * (n % 10 == 0), "answer": n, "more": "é" * 3000} for n in range(100)]
    rows.append({"chosen": "an answer", "rejected": "another"})
    config = GrpoConfig(
        model="-", out="-", reward="number", data=write_rows(tmp_path / "rows.jsonl", rows), max_length=220,
        max_new_tokens=30,
    )  # fmt: skip
    data = kit.prepare(config, kit.ChatTokenizer(kit.raw_tokenizer(t.PHI), config=config), seed=0, kind="prompts")
    assert [data.train.prompt(index).row for index in range(90)] == [row for n, row in enumerate(rows) if n % 10]
    assert "Skipped 10 rows whose prompt leaves no room for --max-new-tokens 30 within" in str(data.notices)
    assert "Skipped 1 row with two answers but no prompt" in str(data.notices)
    assert 'did not read "answer", "more" into the prompt' in "".join(data.notices)


def test_prompts_whose_turns_do_not_alternate_are_mended_or_skipped(tmp_path):
    rows = [{"prompt": [user("A"), user("B")]}, {"prompt": [assistant("Hi"), user("Q")]}]
    done = kit.Run(write_rows(tmp_path / "rows.jsonl", rows), t.GEMMA, kind="prompts")
    assert len(done.rows) == 1 and "A\n\nB" in done.texts()[0] and "assistant speaks first" in done.notices


def test_rows_are_written_as_they_were_read(tmp_path):
    (tmp_path / "rows.jsonl").write_text(line := '{"prompt": "Q", "answer": 1.10, "big": 1e400, "none": null}')
    [prompt] = read_prompts([str(tmp_path / "rows.jsonl")])
    assert (as_json(prompt.row), prompt.answer) == (line, "1.10")
    assert json.loads(as_json({1: [datetime.date(2020, 1, 2), b"a", math.nan]})) == {"1": ["2020-01-02", "a", None]}


def test_a_weighted_sum_of_whole_groups_with_their_rows(score, tmp_path):
    (tmp_path / "neighbour.py").write_text("HUNDRED = 100")
    source = """from neighbour import HUNDRED
async def f(p, r, rows):
    assert p == [f"Q{row['id']}" for row in rows] and len(set(p)) == 1
    return (None if reply == "skip" else HUNDRED * row["id"] + len(r) for reply, row in zip(r, rows))"""
    reward = (f"{tmp_path / 'mine.py'}:f", "number", "exact", "regex:^so", lambda replies, **_: map(len, replies))
    replies = [["7", "so 7.0"], ["skip", "8", ""], ["7"]]
    found = score(source, replies, 2, reward=reward, reward_weights=(1, 0.5, 0.25, -2, 0), reward_workers=2)
    assert found.total.tolist() == pytest.approx([2.75, 0.5, math.nan, 103, 103, 201.75], nan_ok=True)
    assert list(found.parts) == ["f", "number", "exact", "regex", "lambda"]
    assert found.parts["lambda"].tolist() == [1, 6, 4, 1, 0, 1]


def test_the_modules_beside_the_worker_script_shadow_none_of_the_users(score, tmp_path):
    for name in ("config", "model", "functions"):
        (tmp_path / f"{name}.py").write_text("ONE = 1")
    source = """import config, functions, importlib.util, model
def f(**_):
    assert importlib.util.find_spec("combined") is None
    return [config.ONE + model.ONE + functions.ONE]"""
    assert score(source, [["a"]]).total.tolist() == [3]


def test_a_time_out_ends_the_call_and_what_it_started(score, tmp_path):
    source = """import os, re, subprocess
def f(prompts, replies, rows):
    if "slow" in replies:
        open(__file__ + ".pids", "w").write(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
        re.match("(a+)+$", "a" * 60 + "b")
    return [1] * len(replies)"""
    found = score(source, [["a"], ["b", "slow"], ["c"]], reward_timeout=1.0)
    assert found.total.tolist() == pytest.approx([1, math.nan, math.nan, 1], nan_ok=True) and found.timed_out == 2

    def living():
        pids = set(map(int, (tmp_path / "mine.py.pids").read_text().split()))
        return [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]

    deadline = time.monotonic() + 10
    while living():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert score("", [["a"]], reward=lambda **_: time.sleep(100), reward_timeout=0.2).timed_out == 1


@pytest.mark.parametrize(("device", "forks"), [("cpu", 3), ("sim", 1)])
def test_a_function_from_python_is_forked_once_unless_the_weights_are_on_the_host(ranks, device, forks):
    def body(world):
        with Rewards(RewardsConfig(reward=lambda **_: [os.getpid()]), world) as rewards:
            prompt = prompt_of(ExampleReader(ColumnMap.parse({})).read_prompt({"prompt": "Q"}))
            return {rewards.score([prompt], [["a"]]).total[0] for _ in range(3)}

    assert len(ranks(1, device).run(body)[0]) == forks


def test_a_function_from_python_may_use_torch_after_the_trainer_has_used_threads(ranks):
    def body(world):
        torch.set_num_threads(2)
        torch.ones(200_000).exp()
        return scored(world, {"reward": lambda **_: [torch.ones(200_000).exp().log().mean()]}, [["a"]])[0]

    assert ranks(1).run(body)[0].total.tolist() == pytest.approx([1])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def g(): ...", "is not in its file, which defines g"),
        ("def f(:", "raised SyntaxError"),
        ("import missing_module", "No module named 'missing_module' (line 1 of mine.py)"),
        ("def f(completions, anser): ...", "takes (completions, anser), but nothing supplies anser"),
        ("def f(completions): ...", "returned None, and not a list"),
        ("def f(**_): return 1", "returned 1, and not a list"),
        ("def f(**_): return [1]", "returned a list of 1 for 2 replies"),
        ("def f(**_): return [1, '2']", "the reward '2', which is neither"),
        ("def f(**_): raise SystemExit(0)", "raised SystemExit"),
        ("import os\ndef f(**_): os._exit(3)", "ended its process, with status 3"),
        ("def f(**_): raise KeyError('\\x1b[2J')", "row 0, the reward function"),
    ],
)
def test_a_broken_function_is_named_on_every_rank(score, source, words):
    error = score(source, [["a", "b"]], 2, reward_retries=0)
    assert isinstance(error, InputError) and words in str(error) and "\x1b" not in str(error)


JUDGE = """import email.utils, time, types, urllib.error
calls = []
def f(completions, **_):
    calls.append(time.monotonic())
    if len(calls) <= {failures}:
        {failure}
    return [calls[-1] - calls[0]]"""


@pytest.mark.parametrize(
    ("failure", "failures", "least_wait"),
    [
        ("raise urllib.error.HTTPError('judge', 429, 'Too Many Requests', {'Retry-After': '1'}, None)", 1, 1),
        ("raise ConnectionError", 2, 0.5 + 1),
    ],
)
def test_a_function_that_raises_is_tried_again_after_a_wait(score, failure, failures, least_wait):
    assert score(JUDGE.format(failure=failure, failures=failures), [["a"]], 2).total[0] >= least_wait


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ("{}", "after 1 retry"),
        ("{'retry-after': 'soon'}", "after 1 retry"),
        ("{'retry-after': '9000'}", "asked to wait 9,000 seconds"),
        ("{'Retry-After': email.utils.formatdate(time.time() + 8500, usegmt=True)}", "asked to wait 8,"),
    ],
)
def test_retries_and_their_waits_are_bounded(score, headers, words):
    failure = f"e = OSError(429); e.response = types.SimpleNamespace(headers={headers}); raise KeyError from e"
    assert words in str(score(JUDGE.format(failure=failure, failures=2), [["a"]], reward_retries=1))


def test_math_runs_in_workers_where_a_reply_that_takes_too_long_is_wrong_and_spoils_no_other(score):
    replies = [["\\boxed{\\sqrt{49}}", "\\boxed{5^{5^{5^{5^5}}}}", "\\boxed{8}", "It is 7."], ["7"]]
    rows = [{"prompt": "Q", "answer": "7"}, {"prompt": "Q", "answer": "Paris"}]
    found = score("", replies, rows=rows, reward="math", reward_timeout=2.0, reward_workers=2)
    assert found.total.tolist() == pytest.approx([1, 0, 0, 1, math.nan], nan_ok=True)
    assert found.gaps == ['row 1 has no formula in its answer, "Paris", so --reward math skips its replies.']


def test_math_without_its_extra_is_refused_before_anything_loads(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"pip install 'instep\[math\]'"):
        rollout_contents(GrpoConfig(model="-", out="-", data="-", reward="math"))


def test_answers_that_number_cannot_read_are_counted_before_training(ranks):
    rows = [{"prompt": "Q", "answer": answer} for answer in ("1", "3\\sqrt{2}", "(1, 2)", "Paris")]
    _, said = ranks(1).run(scored, {"reward": "number"}, [["1"]] * 4, rows)[0]
    assert "will skip 1 of 4 rows: row 3 has no number" in said[0] and "In 2 of 4 rows" in said[1]
    assert all("--reward math" in text for text in said[:2])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"reward": "regex:("}, "no valid pattern"),
        ({"reward": "mine.py"}, "Write mine.py:NAME"),
        ({"reward": "python:f"}, "was passed from Python"),
        ({"reward": ("number", "exact"), "reward_weights": 1}, "one weight for each"),
        ({"reward": ()}, "--reward is empty"),
    ],
)
def test_bad_reward_settings(settings, words):
    with pytest.raises(InputError, match=words):
        RewardsConfig(**settings)


def test_samples_stay_text_and_are_not_repeated_after_a_resume(tmp_path):
    class Alone:
        rank = 0

    run, sample = RunFolder(tmp_path), {"reply": "é\x1b\x9b\u2028\u202e", "reward": math.nan}
    for steps in ([1, 2, 3], [2]):
        samples = SampleLog(run, Alone)
        for step in steps:
            samples.write(step, [sample], held_out=False)
    lines = run.samples.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2] and "é" in lines[0] and lines[0].isprintable()
    assert json.loads(lines[0]) == {"step": 1, "held_out": False, "reply": sample["reply"], "reward": None}


def test_a_function_can_terminate_a_process_that_it_has_started(ranks):
    def runs_code(**_):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
        return [child.exitcode]

    scores = ranks(1).run(scored, {"reward": runs_code}, [["a"]])[0][0]
    assert scores.total.tolist() == [-signal.SIGTERM]

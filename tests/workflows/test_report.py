import json
from functools import partial
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep.cli.main import run
from instep.testing.faults import Fault
from instep.workflows.report.best import best_runs
from instep.workflows.report.charts import log_ticks, ticks
from instep.workflows.report.runs import read_runs
from tests.api.toys import Points, attempt, fit
from tests.tiny import write_rows

MARKUP = '</td></style><script>alert("x")</script><img src=x onerror=alert(1)> & \x1b[31m'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def section(self, first, after):
        return self.texts[self.texts.index(first) : self.texts.index(after)]

    def chart(self, title, axis):
        """The tags of one chart that are drawn on that axis."""
        start = next(at for at, (_, found) in enumerate(self.tags) if found.get("aria-label") == f"{title} by step")
        end = next((at for at in range(start + 1, len(self.tags)) if self.tags[at][0] == "svg"), None)
        tags, current = [], None
        for name, found in self.tags[start:end]:
            current = found["class"] if found.get("class") in ("linear", "log") else current
            tags += [(name, found)] * (current == axis)
        return tags

    def drawn(self, title, shape, axis="linear"):
        """The points of each run's shape in one chart."""
        shapes = [found["points"].split() for name, found in self.chart(title, axis) if name == shape]
        return [[tuple(map(float, point.split(","))) for point in points] for points in shapes]


def report(folder, *words):
    assert run(["report", *map(str, words), "--out", str(folder / "report.html")]) == 0
    return Page(folder / "report.html")


def test_two_runs_are_overlaid_with_their_differences_and_events_and_all_text_is_escaped(tmp_path, ranks):
    first, second = tmp_path / "runs/a", tmp_path / 'runs/<b id="x">'
    settings = {"eval_data": Points(5), "settings": {"note": MARKUP}}
    history = fit(first, **settings).history
    ranks(1).run(partial(attempt, **settings, seed=1, steps=3), second, [Fault("oom", step=2)])
    ranks(2).run(partial(attempt, **settings, seed=1), second, [Fault("nan", step=5, phase="reduce")])
    write_rows(first / "samples.jsonl", [{"step": 0, "prompt": MARKUP, "reply": "\ud800" + MARKUP, "reward": None}])
    compared = write_rows(tmp_path / "c.jsonl", [{"model": MARKUP, "prompt": "p", "reply": "r", "reward": 0.25}])
    with (first / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 8, MARKUP: 1, "loss": None}) + '\n{"step": 9, "lo')

    page = report(tmp_path, tmp_path / "runs", "--samples", compared)
    assert not {name for name, _ in page.tags} & {"script", "img", "b", "link", "iframe", "a"}
    assert not {key for _, found in page.tags for key in found} & {"src", "href", "onerror"}
    assert page.texts.count(MARKUP.replace("\x1b", r"\x1b")) >= 4 and "reward 0.25" in page.texts
    assert page.section("Settings that differ", "Settings that are the same")[4:] == ["seed", "1", "0"]
    events = " ".join(page.section("Retries and resumes", "Settings that differ"))
    assert all(words in events for words in ("2 Work was redone 1 time", "3 Resumed", "2 processes", "5 An update was"))

    _, own = page.drawn("loss", "polyline")
    assert sorted(range(7), key=lambda at: -own[at][1]) == sorted(range(7), key=lambda at: history[at]["loss"])
    assert [len(points) for points in page.drawn("eval_loss", "polyline")] == [4, 4]
    assert page.drawn("rows a second", "polyline") and page.drawn("peak memory of a process, GB", "polyline")


def test_mfu_is_drawn_and_averaged_over_the_time_in_steps(tmp_path):
    fit(tmp_path / "run", steps=1)
    lines = [{"step": 1, "tokens": 300, "seconds": 3, "mfu": 0.1}, {"step": 2, "tokens": 500, "seconds": 1, "mfu": 0.5}]
    write_rows(tmp_path / "run/metrics.jsonl", lines)
    page = report(tmp_path, tmp_path / "run")
    assert "200 tokens/s, 20.0% MFU" in page.texts and "run, step 2: 50" in page.texts
    assert page.drawn("MFU, % of the peak", "polyline") and page.drawn("tokens a second", "polyline")


def test_a_long_run_makes_a_small_page_that_keeps_its_one_spike(tmp_path):
    fit(tmp_path / "run", steps=1)
    write_rows(tmp_path / "run/metrics.jsonl", [{"step": n, "loss": 9 * (n == 7001) + 1} for n in range(1, 20001)])
    (band,) = report(tmp_path, tmp_path / "run").drawn("loss", "polygon")
    assert min(y for _, y in band) == 10 and (tmp_path / "report.html").stat().st_size < 30_000
    (tmp_path / "run/metrics.jsonl").unlink()
    assert "No step has been logged yet." in report(tmp_path, tmp_path / "run").texts


@given(st.floats(-1e38, 1e38), st.floats(-1e38, 1e38))
def test_an_axis_has_a_few_ticks_that_span_its_values(one, other):
    low, high = sorted([one, other])
    levels = ticks(low, high)
    slack = 1e-6 * (levels[-1] - levels[0])
    assert 2 <= len(levels) <= 8 and slack > 0 and levels[0] - slack <= low and high <= levels[-1] + slack


@given(st.floats(1e-99, 1e60), st.floats(2, 1e30))
def test_a_log_axis_has_a_few_ticks_that_span_its_values(low, ratio):
    levels = log_ticks(low, low * ratio)
    assert 2 <= len(levels) <= 9 and levels[0] <= low * 1.000001 and low * ratio <= levels[-1] * 1.000001


def test_a_log_axis_is_offered_for_positive_values_and_starts_on_where_they_would_be_squashed(tmp_path):
    fit(tmp_path / "run", steps=1)
    lines = [{"step": n, "loss": 10.0**-n, "rising": n, "signed": n - 2} for n in range(1, 6)]
    write_rows(tmp_path / "run/metrics.jsonl", lines)
    page = report(tmp_path, tmp_path / "run")
    assert [y for _, y in page.drawn("loss", "polyline", "log")[0]] == [10, 56.5, 103, 149.5, 196]
    assert ["checked" in found for name, found in page.tags if name == "input"] == [True, False]
    assert page.drawn("rising", "polyline", "log") and not page.drawn("signed", "polyline", "log")


def test_the_best_run_and_step_are_marked_beside_the_settings_that_differ(tmp_path):
    losses = {"a": [3, 2, 2.5], "b": [3, 1, 2.8]}
    for seed, (name, values) in enumerate(losses.items()):
        fit(tmp_path / "runs" / name, steps=1, seed=seed, eval_data=Points(5))
        lines = [{"step": step, "eval_loss": value} for step, value in enumerate(values, 1)]
        write_rows(tmp_path / "runs" / name / "metrics.jsonl", lines)
    page = report(tmp_path, tmp_path / "runs")
    overview = page.section("differs in", "Curves")
    assert overview.count("best") == 1 and overview[overview.index("best") - 1] == "b"
    assert "eval_loss 1 at step 2" in overview and any("seed 1" in text for text in overview)
    rings = [(float(at["cx"]), float(at["cy"])) for _, at in page.chart("eval_loss", "linear") if at.get("r") == "6"]
    assert rings == [curve[at] for curve, at in zip(page.drawn("eval_loss", "polyline"), (1, 1), strict=True)]

    runs = read_runs([str(tmp_path / "runs")])
    runs[0].record.settings["sft_weight"] = 0.5  # another loss, whose figures are on another scale
    assert best_runs(runs) == set()
    for history in runs:
        history.curves["eval_reward"] = history.curves["eval_loss"][1:2]
    assert best_runs(runs) == {0}
    for temperature, history in enumerate(runs, 1):
        history.record.settings.update(reward=["exact"], temperature=temperature)
    assert best_runs(runs) == set()
    runs[1].record.settings["temperature"] = 1
    assert best_runs(runs) == {0}
    for history in runs:  # now each has held out other rows, by its seed
        history.record.settings["data"] = ["rows.jsonl"]
    assert best_runs(runs) == set()


def test_an_episode_with_tools_is_shown_whole_and_as_text(tmp_path):
    fit(tmp_path / "run", steps=1)
    call = {"type": "function", "function": {"name": "<b>add", "arguments": {"a": "<i>"}}}
    question, answer = {"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "It is 3."}
    calling = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    result = {"role": "tool", "name": "add", "content": "<script>" + "7" * 5000}
    samples = [
        {"prompt": "Sum?", "reply": "It is 3.", "messages": [question, calling, result, answer]},
        {"prompt": "Plain?", "reply": "Yes.", "messages": [question, answer], "extra": {"judge": "<b>Score: 9"}},
        {"prompt": "Odd?", "reply": "Very.", "messages": [1, {"tool_calls": [{"function": 2}, None]}], "extra": 3},
    ]
    page = report(tmp_path, tmp_path / "run", "--samples", write_rows(tmp_path / "samples.jsonl", samples))
    turns = ["user", "Sum?", "assistant", "Hm.", '<b>add({"a": "<i>"})', "tool add", result["content"], "assistant"]
    assert page.section("user", "Odd?") == [*turns, "It is 3.", "Plain?", "Yes.", "judge", "<b>Score: 9"]
    assert not {name for name, _ in page.tags} & {"script", "b"}


def test_wrong_input_is_named_and_overwrites_nothing(tmp_path):
    fit(tmp_path / "run", steps=1)
    for words, message in (
        ([tmp_path / "nothing"], "is not a run folder"),
        ([tmp_path / "run", "--out", tmp_path / "run/metrics.jsonl"], "no name for a web page"),
        ([tmp_path / "run", "--samples", tmp_path / "run/metrics.jsonl"], "no JSON line with a prompt"),
        ([tmp_path / "run", "--out", tmp_path / "run/config.yaml/a.html"], "Can't write the report"),
    ):
        with pytest.raises(InputError, match=message):
            run(["report", *map(str, words)])

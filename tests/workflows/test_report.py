import json
from functools import partial
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep.cli.main import run
from instep.testing.faults import Fault
from instep.workflows.report.charts import ticks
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

    def drawn(self, title, shape):
        """The points of each run's shape in one chart."""
        start = next(at for at, (_, found) in enumerate(self.tags) if found.get("aria-label") == f"{title} by step")
        end = next((at for at in range(start + 1, len(self.tags)) if self.tags[at][0] == "svg"), None)
        shapes = [found["points"].split() for name, found in self.tags[start:end] if name == shape]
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

"""`make gpu` keeps what it has measured, whatever happens next. `make gpu-rehearsal` tries the measurements."""

import json
import os
import time

import pytest

from benchmarks.gpu.runner import Bench, figure
from instep.notices import notice


def raising():
    raise ValueError("no such kernel")


@pytest.mark.parametrize(
    ("mishap", "limit", "failure"),
    [
        (raising, 60, "ValueError: no such kernel"),
        (lambda: os._exit(3), 60, "its process ended with status 3"),
        (lambda: time.sleep(60), 2, "it ran out of time"),
    ],
)
def test_results_outlive_a_failure_and_the_next_measurement_runs(tmp_path, mishap, limit, failure):
    def measurement():
        yield {"speed": 1}
        mishap()

    def next_one():
        notice("A kernel was dropped.")
        yield {"speed": 2}

    bench = Bench(tmp_path, tmp_path, None, is_toy=True)
    assert bench.measure("first", measurement, limit=limit) == [{"speed": 1}]
    assert bench.measure("second", next_one, limit=60) == [{"speed": 2}]
    assert bench.has_failed and bench.remarks == [f"FAILED: first: {failure}", "second: A kernel was dropped."]
    records = [json.loads(line) for line in (tmp_path / "gpu.jsonl").read_text().splitlines()]
    assert [record.get("speed", record.get("failure")) for record in records] == [1, failure, None, 2]


def test_a_part_that_has_used_its_time_starts_nothing_more(tmp_path):
    bench = Bench(tmp_path, tmp_path, None, is_toy=True)
    bench.begin("sft", 0)
    assert bench.measure("late", lambda: iter([{"speed": 1}]), limit=60) == []
    assert bench.remarks == ["FAILED: late: its part had no time left"]


def test_a_figure_is_judged_only_if_it_was_measured():
    assert [figure("", value, "{}", least=2).is_met for value in (1, 2, None)] == [False, True, None]
    assert [figure("", value, "{}", most=2).is_met for value in (2, 3, None)] == [True, False, None]

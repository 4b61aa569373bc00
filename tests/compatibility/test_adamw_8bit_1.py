"""`adamw-8bit-1/run` holds the first format of 8-bit moments, in the shards of two processes. Never write it again.

It was stopped on a signal. `uninterrupted.jsonl` has the lines of the same run on one process, to its end.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import instep
from tests.agreement import assert_same_run
from tests.tiny import read_metrics

FIXTURE = Path(__file__).with_name("adamw-8bit-1")
SETTINGS = {"model": "base", "data": "rows.jsonl", "eval_share": 0.25, "batch_size": 4, "steps": 5, "lr": 0.01}


def train(world, folder, **changes):
    with chdir(folder):
        instep.sft(**SETTINGS, out="run", optimizer="adamw-8bit", precision="fp32", progress=False, **changes)


@pytest.mark.parametrize(("size", "strategy"), [(1, "replicate"), (3, "shard-optimizer")])
def test_it_resumes_on_any_layout_as_the_release_that_wrote_it_would_have(ranks, tmp_path, size, strategy):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    before = read_metrics(folder / "run")
    ranks(size).run(lambda world: train(world, folder, strategy=strategy))
    lines = read_metrics(folder / "run")
    assert lines[:2] == before, "it began again"
    assert_same_run(lines, list(map(json.loads, (FIXTURE / "uninterrupted.jsonl").read_text().splitlines())))

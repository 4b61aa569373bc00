"""`format-1/run` was written by release 0.1.0 and stopped on a signal. Every later release must take it up.

Never write it again: add a folder for each new format. `uninterrupted.jsonl` has that release's lines for all steps.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import instep
from instep.workflows.export import export
from tests.agreement import assert_same_run
from tests.tiny import read_metrics

FIXTURE = Path(__file__).with_name("format-1")
UNINTERRUPTED = [json.loads(line) for line in (FIXTURE / "uninterrupted.jsonl").read_text().splitlines()]
SETTINGS = {"eval_share": 0.25, "batch_size": 5, "steps": 7, "lr": 0.01, "eval_every": 2, "keep_best": "loss"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "shard")])
def test_it_resumes_as_the_release_that_wrote_it_would_have(folder, ranks, size, strategy):
    settings = {"model": folder / "base", "data": folder / "rows.jsonl", "out": folder / "run", **SETTINGS}
    before = read_metrics(folder / "run")
    ranks(size).run(lambda world: instep.sft(**settings, precision="fp32", strategy=strategy, progress=False))
    lines = read_metrics(folder / "run")
    assert lines[:3] == before[:3], "it began again"
    assert_same_run(lines, UNINTERRUPTED)
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in UNINTERRUPTED], rel=1e-4)


def test_it_exports(folder):
    step, target = export(str(folder / "run"), "best", out=str(folder / "exported"), model=str(folder / "base"))
    saved = load_file(folder / "run/checkpoints/step-000002/model.weights.safetensors")
    exported = {f"weights/{name}": tensor for name, tensor in load_file(target / "model.safetensors").items()}
    assert step == 2
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)

"""Release 0.1.0 kept no ledger. Its folders can still be started over, and lose only what it wrote."""

import os
import shutil
from pathlib import Path

import pytest

from tests.compatibility.stopped_runs import lay_inputs, train
from tests.planting import Planted

FIXTURE = Path(__file__).with_name("stopped-0.1.0")


@pytest.mark.parametrize(("name", "run"), [("sharded", "."), ("pipeline", "sft")])
def test_starting_over_deletes_the_releases_files_and_no_other(name, run, ranks, tmp_path):
    lay_inputs(tmp_path)
    out = shutil.copytree(FIXTURE / name, tmp_path / name)
    for path in out.rglob("*"):  # a checkout gives them any times
        os.utime(path, (0, 0))
    shutil.copytree(out / run / "checkpoints/step-000002", out / run / "checkpoints/.step-000003.partial")
    planted = Planted(out, seed=0)
    planted.over(f"{run}/model/README.md", f"{run}/samples.jsonl", f"{run}/tokenizer/mine.json", "data/mine.jsonl")

    changes = {"start_over": True, "steps": 1, "seed": 1}
    lines = ranks(1).run(lambda world: train(world, tmp_path, name, name, **changes))[0]

    assert len(lines) == 1 and not planted.lost() and not list(out.rglob("*.kept"))
    assert len(os.listdir(out / run / "checkpoints")) == 1

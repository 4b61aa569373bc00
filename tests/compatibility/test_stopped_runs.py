"""Every run in `stopped-0.1.0` was written by that release. Each later one must resume it and agree."""

import json
import shutil
from pathlib import Path

import pytest

from instep.training.run.folder import RunFolder
from tests.compatibility.stopped_runs import CASES, lay_inputs, train
from tests.tiny import read_metrics

FIXTURE = Path(__file__).with_name("stopped-0.1.0")
UNINTERRUPTED = json.loads((FIXTURE / "uninterrupted.json").read_text())


def measured(line):
    """Without what depends on the machine."""
    return {key: value for key, value in line.items() if not key.startswith(("seconds", "peak_memory", "retries"))}


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [*((name, 1, {}) for name in CASES), ("sharded", 3, {}), ("ppo", 2, {"strategy": "shard"})],
    ids=str,
)
def test_it_resumes_as_the_release_that_wrote_it_would_have(name, size, changes, ranks, tmp_path):
    lay_inputs(tmp_path)
    run = shutil.copytree(FIXTURE / name, tmp_path / name) / CASES[name].stage
    before = read_metrics(run)
    assert 0 < len(before) < len(UNINTERRUPTED[name])

    lines = ranks(size).run(lambda world: train(world, tmp_path, name, name, **changes))[0]

    assert lines[: len(before)] == before, "it began again"
    for line, expected in zip(lines, UNINTERRUPTED[name], strict=True):
        expected = measured(expected)
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


def test_the_stored_reference_is_still_the_runs_own_after_a_resume(ranks, tmp_path):
    lay_inputs(tmp_path)
    reference = shutil.copytree(FIXTURE / "dpo", tmp_path / "dpo") / "reference.safetensors"
    written = reference.stat().st_mtime_ns
    for changes in ({"keep_best": "loss"}, {}):  # the second reads the record that the first wrote
        ranks(1).run(lambda world, changes=changes: train(world, tmp_path, "dpo", "dpo", **changes))
    assert reference.stat().st_mtime_ns == written


def test_the_sharded_checkpoint_has_format_2():
    (state,) = (FIXTURE / "sharded/checkpoints").glob("*/state.json")
    assert json.loads(state.read_text())["format"] == 2


def test_a_pipeline_takes_the_answer_that_leaves_labels_unread_as_no_change(ranks, tmp_path):
    lay_inputs(tmp_path)
    shutil.copytree(FIXTURE / "pipeline", tmp_path / "pipeline")
    lines = ranks(1).run(lambda world: train(world, tmp_path, "pipeline", "pipeline", columns={"label": ""}))[0]
    assert lines[-1]["loss"] == pytest.approx(UNINTERRUPTED["pipeline"][-1]["loss"], rel=1e-4, abs=2e-5)


@pytest.mark.parametrize("name", ["lora", "reward"])
def test_rows_that_are_read_as_before_have_the_digest_that_they_had(name, ranks, tmp_path):
    lay_inputs(tmp_path)
    run = RunFolder(shutil.copytree(FIXTURE / name, tmp_path / name))
    before = run.require_record().rows
    ranks(1).run(lambda world: train(world, tmp_path, name, name))
    assert run.require_record().rows == before

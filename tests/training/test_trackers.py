"""With the real libraries, offline."""

import json
import os
from functools import partial
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import instep
from instep.testing.faults import Fault
from tests.api.toys import Points, attempt, column, fit
from tests.hearing import notices

HELD_OUT = Points(5, seed=1)


def test_tensorboard_shows_each_step_once_after_a_crash_and_after_starting_over(tmp_path, ranks):
    def shown(name):
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        return [(event.step, event.value) for event in events.Scalars(name)]

    def crash(world):
        with pytest.raises(RuntimeError, match="injected"):
            attempt(world, tmp_path, [Fault("error", step=6)], **settings)

    settings = {"log_to": "tensorboard", "save_every": 3, "eval_data": HELD_OUT}
    ranks(1).run(crash)
    assert [step for step, _ in shown("train/loss")] == [1, 2, 3, 4, 5]
    ((history, _, said),) = ranks(1).run(partial(attempt, **settings), tmp_path)
    assert shown("train/loss") == [(line["step"], pytest.approx(line["loss"])) for line in history] and not said
    assert [step for step, _ in shown("eval/loss")] == [0, 3, 6, 7]
    ranks(1).run(partial(attempt, **settings, steps=2, start_over=True), tmp_path)
    assert len(shown("train/loss")) == 2


def logged_offline(world, folder):
    private = {f"WANDB_{name}_DIR": str(folder / "private") for name in ("CACHE", "CONFIG", "DATA")}
    with patch.dict(os.environ, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", **private):
        import wandb
        from wandb.proto.wandb_internal_pb2 import Record

        try:
            outcomes = [attempt(world, folder / "run", log_to="wandb", eval_data=HELD_OUT, steps=n) for n in (3, 5)]
        finally:
            wandb.teardown()
    points, identities = [], set()
    for path in sorted(folder.glob("run/wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, log_entries(path.read_bytes())):
            if record.HasField("run"):
                identities.add(record.run.run_id)
            if record.HasField("history"):
                points.append({"".join(i.nested_key) or i.key: json.loads(i.value_json) for i in record.history.item})
    return outcomes[-1][0], [text for _, _, said in outcomes for text in said], points, identities


def log_entries(data):
    """wandb writes LevelDB's log format after 7 bytes of its own: a checksum, a length and a kind, then the entry."""
    at = 7
    while at < len(data):
        length, is_whole = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6] == 1
        assert is_whole, "only a log of under 32 KiB is read"
        yield data[at + 7 : at + 7 + length]
        at += 7 + length


def test_weights_and_biases_gets_one_run_through_a_resume(tmp_path, ranks):
    ((history, said, points, identities),) = ranks(1).run(logged_offline, tmp_path)
    assert not said and len(identities) == 1
    assert column(points, "step") == [0, 1, 2, 3, 4, 5]
    assert column(points, "train/loss") == column(history, "loss")
    assert column(points, "eval/loss") == column(history, "eval_start_loss") + column(history, "eval_loss")


def test_a_dashboard_that_fails_does_not_end_the_run(tmp_path):
    fit(tmp_path, steps=1)
    (tmp_path / "tensorboard").touch()
    with notices() as said:
        assert fit(tmp_path, log_to="tensorboard").step == 7
    assert len(said) == 1 and "Logging to tensorboard failed" in said[0]


def test_a_missing_package_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("instep.training.run.trackers.find_spec", lambda name: None)
    with pytest.raises(instep.InputError, match="pip install wandb"):
        fit(tmp_path / "run", log_to="wandb")
    assert not (tmp_path / "run").exists()

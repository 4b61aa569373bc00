"""Fixtures for comparing a device's run with the CPU's."""

import pytest

from tests.gpu.checks import train
from tests.tiny import conversations, save_tiny_model, write_rows


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """A short run with several micro-batches a step."""
    folder = tmp_path_factory.mktemp("inputs")
    return {
        "model": save_tiny_model(folder / "model"),
        "data": write_rows(folder / "train.jsonl", conversations(40)),
        "eval_data": write_rows(folder / "held-out.jsonl", conversations(5, seed=1)),
        "steps": 5,
        "batch_size": 6,
        "lr": 0.01,
        "micro_tokens": 256,
        "precision": "fp32",
        "save_every": 2,
        "keep_checkpoints": 3,
    }


@pytest.fixture(scope="session")
def on_cpu(ranks, settings, tmp_path_factory):
    """The folder of that run on one CPU process."""
    run = tmp_path_factory.mktemp("cpu") / "run"
    ranks(1).run(train, settings, run)
    return run

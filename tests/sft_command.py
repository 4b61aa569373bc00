"""Fixtures: the settings of a tiny `instep sft`, and its command line."""

import pytest

from tests.commands import flags
from tests.tiny import conversations, write_rows


@pytest.fixture
def settings(tmp_path, tiny):
    return {
        "model": tiny,
        "data": write_rows(tmp_path / "rows.jsonl", conversations(30)),
        "out": tmp_path / "run",
        "eval_share": 0.2,
        "batch_size": 5,
        "steps": 8,
        "precision": "fp32",
        "device": "cpu",
    }


@pytest.fixture
def sft(settings):
    return ["sft", *flags(settings)]

import pytest

from tests.commands import flags
from tests.tiny import conversations, save_tiny_model, write_rows


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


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

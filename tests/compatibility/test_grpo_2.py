"""`grpo-2` is a finished run with its model's files in its record, a watch in its checkpoint and its export's gap.

It is the case "grpo" of `stopped_runs` with the settings below. Never write it again.
"""

import json
import shutil
from pathlib import Path

import pytest

from instep import InputError
from instep.training.checkpoint.format import folder_of
from tests.compatibility.stopped_runs import lay_inputs, train

SETTINGS = {"steps": 2, "lora_rank": 2, "merge": False}


@pytest.fixture
def run(tmp_path):
    lay_inputs(tmp_path)
    return shutil.copytree(Path(__file__).with_name("grpo-2"), tmp_path / "run")


def test_it_is_extended_with_its_watch_and_its_export_is_replaced(run, ranks):
    lines = ranks(1).run(lambda world: train(world, run.parent, "grpo", "run", **SETTINGS | {"steps": 3}))[0]
    state = json.loads((folder_of(run / "checkpoints", 3) / "state.json").read_text())
    assert len(lines) == 3 and '"watch": {"steps": 3,' in json.dumps(state)
    assert json.loads((run / "adapter/export_gap.json").read_text())["step"] == 3 and not list(run.rglob("*.kept"))


def test_its_record_names_a_file_of_its_model_that_has_changed(run, ranks):
    config = run.parent / "base/config.json"
    config.write_text(config.read_text() + "\n")

    def refusal(world):
        with pytest.raises(InputError) as error:
            train(world, run.parent, "grpo", "run", **SETTINGS)
        return str(error.value)

    assert "base/config.json differs" in ranks(1).run(refusal)[0]

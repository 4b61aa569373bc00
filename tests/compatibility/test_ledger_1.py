"""`ledger-1` is a finished fit with the first format of the ledger. Never write it again."""

import shutil
from pathlib import Path

from instep.ledger import Ledger
from tests.api.toys import fit


def test_its_files_are_still_known_as_insteps_own(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("ledger-1"), tmp_path / "run")
    ledger = Ledger(run)
    assert ledger.names() == ["config.yaml", "metrics.jsonl", "model", "status.json"]
    assert not any(map(ledger.changed, ledger.names()))
    assert [line["step"] for line in fit(run, steps=3).history] == [1, 2, 3] and not list(run.rglob("*.kept"))

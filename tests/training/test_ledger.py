"""The ledger and the lock, and a kill before any change that a run makes to its folder."""

import json
import os

import pytest

from instep import InputError
from instep.cli.main import run as command
from instep.ledger import Ledger, write_output
from instep.training.run.lock import locked
from tests.api.toys import fit
from tests.kill_sweep import COMMANDS, kill_sweep


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_loses_no_file_of_the_users_and_leaves_none_of_insteps(tmp_path, name):
    assert kill_sweep(tmp_path, name, stride=9) > 3


def test_an_edit_of_the_same_size_and_lines_added_to_a_log_are_the_users(tmp_path):
    ledger = Ledger(tmp_path)
    for name, addition, is_kept in (("a.jsonl", '{"step": 2}\n{"st', False), ("b.jsonl", "a note\n", True)):
        ledger.write(name, b'{"step": 1}\n', growing=True)
        with (tmp_path / name).open("a") as file:
            file.write(addition)
        ledger.remove(name)
        assert (tmp_path / f"{name}.kept").exists() == is_kept
    for text in ("two", "six"):
        ledger.write("c", b"one")
        (tmp_path / "c").write_text(text)
    ledger.remove("c")
    assert sorted(path.read_text() for path in tmp_path.glob("c*")) == ["six", "two"]


def test_an_entry_that_leads_out_of_the_folder_deletes_nothing(tmp_path):
    (tmp_path / "mine").write_text("one")
    ledger = Ledger(tmp_path / "run")
    ledger.write("model", b"one")
    (entry,) = ledger.folder.iterdir()
    entry.write_text(entry.read_text().replace('"."', json.dumps(str(tmp_path / "mine"))))
    ledger.remove("model")
    assert (tmp_path / "mine").exists()


def test_the_lock_leaves_no_trace_and_never_writes_in_a_file_of_the_users(tmp_path):
    with locked(tmp_path / "new/run"):
        assert str(os.getpid()) in (tmp_path / "new/run/.lock").read_text()
    assert not os.listdir(tmp_path)
    (tmp_path / ".lock").write_text("mine")
    with locked(tmp_path):
        assert (tmp_path / ".lock").read_text() == "mine"


def test_a_report_replaces_only_a_report_that_is_as_it_was_written(tmp_path):
    fit(tmp_path / "run", steps=1)
    page = tmp_path / "index.html"
    argv = ["report", str(tmp_path / "run"), "--out", str(page)]
    page.write_text("<p>mine</p>")
    with pytest.raises(InputError, match="something other than a report"):
        command(argv)
    page.write_text("")
    assert command(argv) == command(argv) == 0 and not list(tmp_path.glob("*.kept"))
    page.write_text(edited := page.read_text() + "<p>mine</p>")
    assert command(argv) == 0 and (tmp_path / "index.html.kept").read_text() == edited


def test_an_output_leaves_nothing_else_in_the_users_folder(tmp_path):
    out = tmp_path / "report.html"
    for text in ("first", "second"):
        write_output(out, text)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "second"
    out.write_text("edited")
    write_output(out, "third")
    assert (tmp_path / "report.html.kept").read_text() == "edited"


def test_an_output_is_written_where_the_cache_cannot_be(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", "/dev/null/cache")
    write_output(tmp_path / "report.html", "first")
    assert (tmp_path / "report.html").read_text() == "first"

"""Closed terminals, closed pipes and full disks, under real processes."""

import errno
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout

import pytest

import instep
from instep.cli.main import run
from instep.console import streams
from instep.jobs import termination
from instep.training.checkpoint.format import saved_steps
from tests.commands import INSTEP, PATIENCE
from tests.tiny import read_metrics, save_tiny_model, save_tiny_reward_model

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
NO_SPACE = "error: Could not write to standard output: No space left on device."


@contextmanager
def dead_end(kind):
    """A descriptor on which every write fails."""
    if kind == "full disk":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe() if kind == "closed pipe" else pty.openpty()
        os.close(reader)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def ending(command, kind, both=False):
    with dead_end(kind) as output:
        errors = output if both else subprocess.PIPE
        done = subprocess.run(list(map(str, command)), stdout=output, stderr=errors, text=True, timeout=PATIENCE)
    return done.returncode, done.stderr


@pytest.fixture
def full_stdout(monkeypatch, tmp_path):
    """Gives a function that runs a command in this process, with its streams guarded and no room under stdout."""

    def refused(*words):
        with dead_end("full disk") as output, monkeypatch.context() as patch:
            patch.setattr("tempfile.tempdir", str(tmp_path))
            patch.setattr("sys.stdout", open(output, "w", closefd=False))  # noqa: SIM115
            patch.setattr("sys.stderr", sys.stderr)
            streams.guard_streams()
            with pytest.raises(streams.OutputLostError) as caught:
                run([*map(str, words), "--device", "cpu"])
            with pytest.raises(OSError, match="No space"):
                sys.stdout.close()
        return str(caught.value)

    return refused


@pytest.mark.parametrize(
    ("words", "kind", "expected"),
    [
        (["--help"], "closed pipe", (141, "")),
        (["--help"], "closed terminal", (129, "")),
        (["--help"], "full disk", (74, NO_SPACE + "\n")),
        (["sft", "--help"], "full disk", (74, NO_SPACE + "\n")),
    ],
)
def test_a_command_ends_quietly_without_a_reader_and_says_when_the_disk_is_full(words, kind, expected):
    assert ending([*INSTEP, *words], kind) == expected


def test_a_refusal_keeps_its_status_when_it_cannot_be_shown():
    assert ending([*INSTEP, "nonsense"], "full disk", both=True)[0] == 2


def test_a_run_outlives_its_reader(sft, settings):
    assert ending([*INSTEP, *sft, "--max-length", 100], "closed pipe", both=True)[0] == 0
    assert len(read_metrics(settings["out"])) == 8 and (settings["out"] / "model" / "config.json").exists()


def test_a_run_outlives_a_full_disk_under_stdout_and_is_not_restarted(sft, settings):
    status, said = ending([*INSTEP, *sft, "--max-restarts", 1], "full disk")
    assert (status, said) == (74, f"{NO_SPACE} The run goes on, and its folder has all metrics.\n")
    assert len(read_metrics(settings["out"])) == 8 and (settings["out"] / "model" / "config.json").exists()


def test_a_python_call_outlives_its_reader(settings):
    with dead_end("closed pipe") as output:
        stream = open(output, "w", closefd=False)  # noqa: SIM115
        with redirect_stdout(stream):
            assert instep.sft(**settings).step == 8 and sys.stdout is stream
        with pytest.raises(BrokenPipeError):
            stream.close()


def test_closing_the_terminal_saves_on_all_ranks(sft, settings):
    terminal, its_end = pty.openpty()
    # The command leads a session on the terminal, as a login shell does, so the kernel hangs up on it.
    login = "import os, sys; os.login_tty(int(sys.argv[1])); os.execv(sys.argv[2], sys.argv[2:])"
    command = [sys.executable, "-c", login, str(its_end), *INSTEP, *sft, "--steps", "100000", "--processes", "2"]
    with subprocess.Popen(command, pass_fds=[its_end]) as job:
        try:
            os.close(its_end)
            shown, deadline = b"", time.monotonic() + PATIENCE
            while b"tokens/s" not in shown and time.monotonic() < deadline:
                shown += os.read(terminal, 1 << 16)
            os.close(terminal)
            assert job.wait(PATIENCE) == 75
        finally:
            job.kill()
    assert saved_steps(settings["out"] / "checkpoints")[-1] == read_metrics(settings["out"])[-1]["step"]


def test_under_nohup_a_hang_up_stays_ignored():
    program = (
        "import os; from instep.jobs.entry import run_as_process; "
        f"run_as_process(lambda argv: os.kill(os.getpid(), {signal.SIGHUP.value}) or 0)"
    )
    commands = ([*prefix, sys.executable, "-c", program] for prefix in (["nohup"], []))
    assert [subprocess.run(command, capture_output=True).returncode for command in commands] == [0, 75]


def test_replies_and_scores_that_stdout_has_no_room_for_are_kept(tiny, tmp_path, full_stdout):
    said = full_stdout("compare", tiny, tiny, "--prompt", "Hi", "--max-new-tokens", 2)
    with open(re.fullmatch(r".*No space left on device. The replies are kept in (.*)\.", said)[1]) as file:
        assert [json.loads(line)["prompt"] for line in file] == ["Hi", "Hi"]
    said = full_stdout("score", save_tiny_reward_model(tmp_path / "scorer"), "--prompt", "Hi", "--reply", "a", "--json")
    with open(re.fullmatch(r".*No space left on device. The scores are kept in (.*)\.", said)[1]) as file:
        assert json.load(file)["reply"] == "a"


def test_replies_that_out_has_no_room_for_are_shown_and_kept(tmp_path, monkeypatch, capsys):
    def fill_the_disk(path, contents):
        with open(path, "wb") as file:
            file.write(contents[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, out = save_tiny_model(tmp_path / "model"), tmp_path / "out" / "replies.jsonl"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("pathlib.Path.write_bytes", fill_the_disk)
    with pytest.raises(instep.InstepError, match=r"Could not write the replies to .*No space left"):
        run(["compare", model, model, "--prompt", "Hi", "--max-new-tokens", "2", "--out", str(out), "--device", "cpu"])
    [kept] = tmp_path.glob("instep-replies-*.jsonl")
    assert kept.read_text().count("\n") == 2 and "1. Hi" in capsys.readouterr().out
    assert not list(out.parent.glob("*replies*"))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.EFBIG])
def test_a_failure_of_the_machine_gets_one_line_also_when_wrapped_and_a_bug_keeps_its_traceback(number):
    failure, wrapped = OSError(number, os.strerror(number), "some/file"), RuntimeError("a library's own words")
    wrapped.__cause__ = failure
    for cause in map(termination._cause, (failure, wrapped)):
        assert cause.status == 1 and "\n" not in cause.text
        assert cause.text.startswith(f"error: Could not read or write some/file: {os.strerror(number)}. ")
    assert termination._cause(FileNotFoundError(errno.ENOENT, "No such file")).text.startswith("FileNotFoundError")

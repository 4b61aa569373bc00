"""Signals, deaths and exit statuses, with the real launchers."""

import signal
import sys
import time

import pytest

from instep.cli.main import run
from instep.training.checkpoint.format import saved_steps
from tests.agreement import assert_same_run
from tests.commands import Command
from tests.kill_loop import kill_loop
from tests.tiny import read_metrics

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TWO_UNDER_TORCHRUN = [*TORCHRUN, "--nproc-per-node", "2", "-m", "instep"]
ENDLESS = ["--steps", "100000"]


@pytest.fixture
def undisturbed(sft, tmp_path, monkeypatch):
    monkeypatch.setattr("instep.devices.cpu.accelerator.Cpu.tune", lambda self: None)
    assert run([*sft, "--out", str(tmp_path / "calm")]) == 0
    return read_metrics(tmp_path / "calm")


def training(job):
    assert job.wait_until(lambda: "tokens/s" in job.stdout), job.stderr


def test_the_supervisor_and_torchrun_give_the_same_run_and_one_summary(sft, tmp_path, undisturbed):
    with Command(*sft, "--processes", 3, "--max-length", 100) as job:
        assert job.wait() == 0 and job.is_gone(0)
        lines = job.stdout.splitlines()
        assert job.stderr.count("note: Cut ") == 1
    for name in ("device", "processes", "backend", "precision", "rows", "tokens", "trained tokens", "steps"):
        assert sum(line.startswith(f"{name:15} ") for line in lines) == 1
    assert "processes       3" in lines and "\x1b" not in "".join(lines)
    assert sum(line.startswith("step ") and "tokens/s" in line and "left" in line for line in lines) == 8

    with Command(*sft, "--out", tmp_path / "torchrun", launcher=TWO_UNDER_TORCHRUN) as job:
        assert job.wait() == 0, job.stderr
        assert "processes       2" in job.stdout
    assert_same_run(read_metrics(tmp_path / "torchrun"), undisturbed)


def test_each_way_of_stopping_saves_on_all_ranks_and_leaves_no_process(sft, settings):
    ways = {
        "SIGTERM to the launcher": lambda job: job.process.terminate(),
        "SIGUSR1 to one rank": lambda job: job.rank(1).send_signal(signal.SIGUSR1),
        "Ctrl-C": lambda job: job.signal_group(signal.SIGINT),
    }
    steps = [0]
    for way, stop in ways.items():
        faults = {"INSTEP_FAULTS": "slow phase=save" if way == "Ctrl-C" else ""}
        with Command(*sft, *ENDLESS, "--processes", 2, env=faults) as job:
            training(job)
            stop(job)
            assert job.wait() == 75 and job.is_gone(0), way
            steps.append(saved_steps(settings["out"] / "checkpoints")[-1])
            assert (
                job.stderr
                == f"Stopped on a signal, and saved at step {steps[-1]} of 100000. The same command continues.\n"
            )
        assert steps[-1] > steps[-2]
        assert [line["step"] for line in read_metrics(settings["out"])] == list(range(1, steps[-1] + 1))


def test_a_signal_to_one_rank_under_torchrun_saves(sft, settings):
    with Command(*sft, launcher=TWO_UNDER_TORCHRUN, env={"INSTEP_FAULTS": "sigterm rank=1 step=3 phase=reduce"}) as job:
        assert job.wait() != 0
        assert job.stderr.count("saved at step 3 of 8") == 1 and "exitcode: 75" in job.stderr
    assert saved_steps(settings["out"] / "checkpoints") == [3]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_exits_at_once(sft, settings, processes):
    with Command(*sft, *ENDLESS, "--processes", processes, env={"INSTEP_FAULTS": "hang phase=save"}) as job:
        training(job)
        job.signal_group(signal.SIGINT)
        assert job.wait_until(lambda: any((settings["out"] / "checkpoints").glob(".*.partial")))
        time.sleep(0.2)
        job.signal_group(signal.SIGINT)
        assert job.wait() == 130 and job.is_gone(0)


def test_a_signal_while_the_ranks_start_stops_them(sft, settings):
    with Command(*sft, "--processes", 2) as job:
        assert job.wait_until(lambda: len(job.members()) == 3)
        job.process.terminate()
        assert job.wait() == 75 and job.is_gone(0) and job.stderr == "Stopped.\n"
    assert not settings["out"].exists()


def test_an_error_on_one_rank_ends_the_job_without_waiting_for_the_others_micro_batch(sft):
    with Command(*sft, "--processes", 2, env={"INSTEP_FAULTS": "error rank=1 step=3; hang rank=0 step=3"}) as job:
        assert job.wait() == 1 and job.is_gone(0)
        assert job.stderr.startswith("Rank 1 failed:\nTraceback") and job.stderr.endswith("an injected error\n")


def test_a_dead_rank_is_named_and_its_peer_does_not_save(sft, settings):
    with Command(*sft, "--processes", 2, env={"INSTEP_FAULTS": "kill rank=1 step=3"}) as job:
        assert job.wait() == 128 + 9 and job.is_gone(0)
        assert job.stderr.startswith("error: Rank 1 was killed by SIGKILL") and len(job.stderr.splitlines()) == 1
    assert saved_steps(settings["out"] / "checkpoints") == []


def test_a_restart_continues_from_the_checkpoint_even_after_start_over(sft, settings, undisturbed):
    more = ["--processes", 2, "--max-restarts", 1, "--save-every", 2, "--start-over"]
    with Command(*sft, *more, env={"INSTEP_FAULTS": "kill rank=0 step=6"}) as job:
        assert job.wait() == 0
        assert "Restarting from the last checkpoint (1 of 1)" in job.stderr and "resuming" in job.stdout
    assert_same_run(read_metrics(settings["out"]), undisturbed)


def test_a_stuck_rank_is_named_with_its_stack(sft):
    with Command(*sft, "--processes", 2, "--timeout", 10, env={"INSTEP_FAULTS": "hang rank=1 step=2"}) as job:
        assert job.wait() == 1 and job.is_gone(0)
        message, _, stack = job.stderr.partition("Rank 1 is at:\n")
        assert "rank 1" in message.lower() and "in _hang" in stack


@pytest.mark.parametrize("launcher", ["supervisor", "torchrun"])
def test_bad_input_is_one_message_however_many_ranks(sft, settings, launcher):
    with open(settings["data"], "a") as file:
        file.write('{"messages": 3}\n')
    options = {"launcher": TWO_UNDER_TORCHRUN} if launcher == "torchrun" else {}
    with Command(*sft, "--processes", 2, **options) as job:
        status = job.wait()
        assert job.stderr.count("rows.jsonl, line 31") == 1
        if launcher == "supervisor":
            assert (status, len(job.stderr.splitlines()), job.stdout) == (2, 1, "")
        else:
            assert "exitcode: 2" in job.stderr
    assert not settings["out"].exists()


def test_a_few_rounds_of_kill_nine(tmp_path):
    happened = kill_loop(tmp_path, kills=4, seed=1)
    assert happened["while saving"] > 0

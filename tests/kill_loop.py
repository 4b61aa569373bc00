"""Kill a run again and again with SIGKILL, changing its processes each time, and compare it with an undisturbed one.

python -m tests.kill_loop --kills 100
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.agreement import assert_same_run
from tests.commands import Command, flags
from tests.tiny import conversations, read_metrics, save_tiny_model, write_rows

STEPS_PER_KILL = 8


def kill_loop(folder, kills, seed, say=lambda text: None):
    """Kill and resume a run `kills` times, and give a count of what happened."""
    generator = random.Random(seed)
    happened = Counter()
    out = folder / "killed"
    settings = {
        "model": save_tiny_model(folder / "tiny"),
        "data": write_rows(folder / "rows.jsonl", conversations(120)),
        "steps": STEPS_PER_KILL * kills + 40,
        "batch_size": 8,
        "lr": 3e-4,
        "eval_every": 5,
        "precision": "fp32",
        "device": "cpu",
    }

    def is_saving():
        return any((out / "checkpoints").glob(".*.partial"))

    processes = 1
    for number in range(kills):
        processes = generator.choice([count for count in (1, 2, 3) if count != processes])
        moment = generator.choices(["saving", "training", "starting"], [5, 4, 1])[0]
        victim = generator.choice(["all", "launcher", "one rank"])
        with Command("sft", *flags(settings), "--out", out, "--save-every", 1, "--processes", processes) as job:
            if moment == "starting":
                deadline = time.monotonic() + generator.uniform(0, 8)
                job.wait_until(lambda at=deadline: "model " in job.stdout or time.monotonic() > at, pause=0.002)
            else:
                job.wait_until(lambda: "loss" in job.stdout, pause=0.002)
                time.sleep(generator.uniform(0, 0.08))
            if moment == "saving":
                job.wait_until(is_saving, pause=0)
                time.sleep(generator.uniform(0, 0.003))
            assert job.process.poll() is None, f"The run ended before kill {number + 1}:\n{job.stderr}"
            _kill(job, victim, generator)
            assert job.wait() != 0 and job.is_gone()
            assert "damaged" not in job.stderr, job.stderr
        happened.update([f"while {moment}", f"of {victim}"])
        if is_saving():
            happened["left a save half done"] += 1
        say(f"kill {number + 1}: {victim} of {processes}, while {moment}")

    for name in ("killed", "undisturbed"):
        with Command("sft", *flags(settings), "--out", folder / name, "--processes", 1) as job:
            assert job.wait() == 0, job.stderr
    killed, undisturbed = read_metrics(out), read_metrics(folder / "undisturbed")
    assert [line["step"] for line in killed] == list(range(1, settings["steps"] + 1))
    assert_same_run(killed, undisturbed)
    say(f"Each of {len(killed)} steps is logged once.")
    say(f"Held-out loss {killed[-1]['eval_loss']}, and undisturbed {undisturbed[-1]['eval_loss']}.")
    return happened


def _kill(job, victim, generator):
    if victim == "all":
        job.signal_group(signal.SIGKILL)
        return
    launcher = psutil.Process(job.process.pid)
    choice = generator.random()
    ranks = launcher.children() if victim == "one rank" else []
    with suppress(psutil.NoSuchProcess):
        (ranks[int(choice * len(ranks))] if ranks else launcher).kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = kill_loop(Path(scratch), arguments.kills, arguments.seed, lambda text: print(text, flush=True))
    print("Kills:", ", ".join(f"{count} {what}" for what, count in sorted(counts.items())))

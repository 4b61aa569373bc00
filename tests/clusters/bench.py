"""What the cluster tests share: a tiny run, an undisturbed copy of it, and a way to name and run scenarios."""

import argparse
import io
import os
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from instep.cli.main import run
from tests.agreement import assert_same_run
from tests.commands import flags
from tests.tiny import conversations, read_metrics, save_tiny_model, write_rows

STEPS = 300
PATIENCE = 600


class Bench:
    def __init__(self, folder):
        self.folder, self.brake = folder, folder / "brake"
        self._undisturbed = {}
        self.settings = {
            "model": save_tiny_model(folder / "tiny"),
            "data": write_rows(folder / "rows.jsonl", conversations(120)),
            "steps": STEPS,
            "batch_size": 6,
            "lr": 3e-4,
            "eval_every": 50,
            "save_every": 5,
            "precision": "fp32",
            "device": "cpu",
        }
        paths = [str(Path(__file__).parent / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(
            PYTHONPATH=os.pathsep.join(paths),
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            CLUSTER_TEST_BRAKE=str(self.brake),
            INSTEP_CACHE=str(folder / "cache"),
            HF_HUB_OFFLINE="1",
            OMP_NUM_THREADS="1",
        )

    def sft(self, name, **changes):
        return ["sft", *flags(self.settings | {"out": self.folder / name} | changes)]

    def assert_agrees(self, name, steps=STEPS):
        """Compare with the same run in one process that nothing disturbed."""
        if steps not in self._undisturbed:
            with redirect_stdout(io.StringIO()):
                assert run(self.sft(f"undisturbed-{steps}", steps=steps, save_every=0)) == 0
            self._undisturbed[steps] = read_metrics(self.folder / f"undisturbed-{steps}")
        found, expected = read_metrics(self.folder / name), self._undisturbed[steps]
        assert_same_run(found, expected)
        worst = max(abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(found, expected, strict=True))
        say(f"Each of {len(found)} steps is logged once. Losses differ from an undisturbed run's by up to {worst:.1e}.")

    def step(self, name):
        """The last step that the run has logged."""
        metrics = self.folder / name / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0


def say(text):
    print(f"  {text}", flush=True)


def wait_for(what, condition, log):
    """Wait for `condition()`, and give the seconds that it took."""
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < PATIENCE, f"Waited in vain for {what}:\n{log()}"
        time.sleep(0.25)
    return time.monotonic() - began


def steps_since(text, marker, count=1):
    """The steps that a log shows after appearance number `count` of the marker."""
    parts = text.split(marker, count)
    return parts[-1].count("tokens/s") if len(parts) > count else 0


def line_with(words, text):
    assert words in text, f"{words!r} is not in:\n{text}"
    return [line for line in text.splitlines() if words in line][-1].strip()


def saved_step(text):
    return line_with("saved at step", text).partition("saved at step")[2].split()[0]


def main(description, scenarios, cluster):
    """`cluster(bench)` is a context manager. Each scenario gets the bench and what that gives."""
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"Some of {', '.join(by_name)}. By default all.")
    names = parser.parse_args().names or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no scenario {min(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is taken down
    with tempfile.TemporaryDirectory(prefix="instep-") as folder:
        bench = Bench(Path(folder))
        with cluster(bench) as running:
            for name in names:
                print(f"{name}: {by_name[name].__doc__}", flush=True)
                by_name[name](bench, running)
    print("Passed.")

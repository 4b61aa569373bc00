"""Whether the speed of `sft` holds up: with more processes, longer rows and longer runs, at the start, and in its loss.

python -m benchmarks.limits --data dolly.jsonl
python -m benchmarks.limits lengths start --data dolly.jsonl
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import instep
from benchmarks import workloads
from benchmarks.measure import measure, spread
from benchmarks.savings import timed_step, trainable
from instep.data.tokenized.sequence import TokenSequence

LOAD = (
    "import sys, torch, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]); print('loaded')"
)


def command(options: argparse.Namespace, out: str, *flags: object, module: str = "instep") -> list[str]:
    words = ["sft", "--model", options.model, "--data", options.rows, "--device", "cpu", "--out", out, *flags]
    return [sys.executable, "-m", module, *map(str, words)]


def train(options: argparse.Namespace, *flags: object, threads: int | None = None) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        measure(command(options, out, *flags), {"OMP_NUM_THREADS": str(threads)} if threads else None)
        return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def processes(options: argparse.Namespace) -> Iterator[str]:
    """Two ranks against two independent runs, on the same batches. The first step, which warms up, is left out."""

    def speed(count: int) -> float:
        lines = train(options, "--processes", count, "--batch-size", 32, "--steps", 3, "--eval-share", 0, threads=1)[1:]
        return sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines)

    with ThreadPoolExecutor(2) as pool:
        rounds = [(speed(2), sum(pool.map(speed, (1, 1)))) for _ in range(options.repeats)]
    joined, apart = zip(*rounds, strict=True)
    yield f"Tokens a second in two processes: {spread(joined, 0)}. In two independent runs: {spread(apart, 0)}."
    yield f"Two processes reach {spread([100 * own / other for own, other in rounds], 0)}% of the two runs."


def lengths(options: argparse.Namespace) -> Iterator[str]:
    """Long rows against short, in steps of 4,096 random tokens with the last third of each row trained."""
    random = np.random.RandomState(0)
    with instep.start("cpu") as world:
        world.accelerator.tune()
        language_model = trainable(options.model, world)
        config = language_model.model.config
        seconds = {256: [], 2048: []}
        operations = {}
        for _ in range(options.repeats + 1):
            for length, own in seconds.items():
                weights = (np.arange(length) > 2 * length // 3).astype(np.float32)
                batch = [
                    TokenSequence(ids, weights)
                    for ids in random.randint(100, config.vocab_size, (4096 // length, length))
                ]
                own.append(timed_step(language_model, batch))
                rows = [(row.ids, np.flatnonzero(weights) - 1) for row in batch]
                operations[length] = language_model.arithmetic.flops(rows, trains=True)
    ratios = np.divide(seconds[2048], seconds[256])[1:]
    allowed = operations[2048] / operations[256]
    yield f"In rows of 2,048, a token takes {spread(ratios, 2)} times as long as in rows of 256."
    yield f"It needs {allowed:.2f} times the arithmetic, which leaves {spread(ratios / allowed, 2)}."


def start(options: argparse.Namespace) -> Iterator[str]:
    """The time to the first step. The command prints its summary just before it."""

    def seconds_until(word: str, words: list[str]) -> float:
        env = {**os.environ, "PYTHONUNBUFFERED": "1"}
        began = time.perf_counter()
        with subprocess.Popen(words, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                next(line for line in process.stdout if line.startswith(word))
                return time.perf_counter() - began
            finally:
                process.kill()

    def one_round() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as out:
            own = seconds_until("steps ", command(options, out, "--eval-share", 0))
        return own, seconds_until("loaded", [sys.executable, "-c", LOAD, options.model])

    one_round()  # which fills the cache of the data
    own, bare = zip(*(one_round() for _ in range(options.repeats)), strict=True)
    yield f"Seconds to the first step: {spread(own, 1)}. To import and load: {spread(bare, 1)}."
    yield f"The difference: {spread(np.subtract(own, bare), 1)}."


def growth(options: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as out:
        words = command(options, out, "--batch-size", 1, "--steps", 500, module="benchmarks.training_instep")
        resident = json.loads(measure(words).stdout.splitlines()[-1])["resident"]
    yield "Resident GB after " + ", ".join(
        f"step {n}: {resident[n - 1] / 1e9:.3f}" for n in (1, 50, 100, 200, 300, 400, 500)
    )


def precision(options: argparse.Namespace) -> Iterator[str]:
    """bf16 against fp32. Each run's held-out loss is in its own precision."""
    flags = "--batch-size", 2, "--steps", 100, "--eval-share", 0.02
    runs = {name: train(options, "--precision", name, *flags) for name in ("bf16", "fp32")}
    for name, lines in runs.items():
        before, seconds = lines[0]["eval_start_loss"], sum(line["seconds"] for line in lines)
        yield f"{name}: held-out loss from {before:.4f} to {lines[-1]['eval_loss']:.4f}, in {seconds:.0f} s of steps."
    yield f"They differ by {runs['bf16'][-1]['eval_loss'] / runs['fp32'][-1]['eval_loss'] - 1:+.3%}."


CHECKS = {check.__name__: check for check in (start, processes, growth, precision, lengths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3, help="of those that are timed")
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        options.rows = Path(folder) / "rows.jsonl"
        options.rows.write_text("".join(json.dumps(row) + "\n" for row in workloads.conversations(options.data)))
        for name in options.checks or CHECKS:
            for line in CHECKS[name](options):
                print(line, flush=True)


if __name__ == "__main__":
    main()

"""Launches, bytes moved and host waits on the simulated device, on the plain path and with a GPU's kernels.

TRITON_INTERPRET=1 python -m benchmarks.counts

They are counts, so they don't depend on this machine. The kernels need Triton: `make counts` supplies it.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.models import Shape, write_model, write_rows
from benchmarks.gpu.sampling import sampling_from, tokens_per_second
from benchmarks.gpu.workloads import train
from instep.testing.sim import Hardware, simulate

SHAPE = Shape("Llama", "llama", vocabulary=512, hidden=128, mlp=448, layers=2, heads=2, kv_heads=1, is_tied=False)
ROWS, LENGTH, MICRO_BATCHES = 2, 64, 2
REPLIES, PROMPT, TOKENS = 4, 16, 8
# The interpreter can't compute in bf16, and fp16 moves the same bytes.
PRECISION = "fp16"
PATHS = ("plain", "kernels")


@dataclass(frozen=True)
class Counts:
    """What the device has counted, each by operator or by the line that waited."""

    launches: Counter[str]
    bytes_moved: Counter[str]
    waits: Counter[str]

    @classmethod
    def take(cls, device: Hardware) -> "Counts":
        counts = cls(device.launches.copy(), device.bytes_moved.copy(), device.synchronizations.copy())
        device.count_from_zero()
        return counts

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(self.launches - other.launches, self.bytes_moved - other.bytes_moved, self.waits - other.waits)

    def cells(self, repeats: int) -> str:
        launches, moved, waits = (each.total() / repeats for each in (self.launches, self.bytes_moved, self.waits))
        return f"{launches:,.0f} | {moved / 1e6:,.1f} | {waits:.3g}"


def step(device: Hardware, folder: Path, lora_rank: int | None) -> Counts:
    """Of the second step, by when the kernels have had their trials and the loss scale has settled."""
    settings = {"model": str(folder / "model"), "data": str(folder / "rows.jsonl"), "eval_share": 0, "steps": 2}
    settings |= {"batch_size": ROWS, "micro_tokens": ROWS * LENGTH // MICRO_BATCHES, "lora_rank": lora_rank}
    counted: list[Counts] = []
    settings |= {"device": "sim", "precision": PRECISION}
    lines = train("sft", settings, stepped=lambda _: counted.append(Counts.take(device)))
    if lines[-1]["retries"]:
        raise RuntimeError("The step was redone, so its counts are too high.")
    return counted[-1]


def decoded_tokens(device: Hardware) -> Counts:
    """Of `TOKENS` decode steps: what replies take beyond those that are so much shorter."""
    counted = []
    with sampling_from(SHAPE, "sim", precision=PRECISION) as (_, sampler):
        for length in (1, 1, 1 + TOKENS):
            tokens_per_second(sampler, [length] * REPLIES, PROMPT)
            counted.append(Counts.take(device))
    return counted[2] - counted[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--by-operator", action="store_true", help="also show what the counts are made of")
    options = parser.parse_args()
    print("| | path | launches | MB moved | host waits |\n|---|---|--:|--:|--:|")

    def show(what: str, path: str, counts: Counts, repeats: int = 1) -> None:
        print(f"| {what} | {path} | {counts.cells(repeats)} |", flush=True)
        if options.by_operator:
            for operator, moved in counts.bytes_moved.most_common():
                print(f"| | {operator} | {counts.launches[operator] / repeats:g} | {moved / repeats / 1e6:.2f} | |")
            for place, waits in counts.waits.most_common():
                print(f"| | {place} | | | {waits / repeats:g} |")

    with tempfile.TemporaryDirectory(prefix="instep-counts-") as name:
        folder = Path(name)
        list(write_model(folder / "model", SHAPE, "cpu"))
        write_rows(folder / "rows.jsonl", 2 * ROWS, LENGTH, pairs=False)
        for path in options.paths:
            with simulate(triton=path == "kernels") as device:
                show("a step", path, step(device, folder, None))
                show("a LoRA step", path, step(device, folder, 16))
                show("a decoded token", path, decoded_tokens(device), TOKENS)


if __name__ == "__main__":
    main()

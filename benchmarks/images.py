"""Time SFT with images beside TRL, on the same rows, pixels and cores, and print the ratios.

    python -m benchmarks.images --steps 6 --epochs 1 3 --micro 4 8

A row is one of scikit-learn's digits, a question and a short answer. Both sides train the language model's weights and
freeze the vision tower. In one epoch no image comes twice. In later ones, instep uses the features that it has kept.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.measure import measure
from benchmarks.training import HERE, PEER_ALLOCATOR
from instep.devices.cpu.accelerator import Cpu


def write_digits(folder: Path, count: int) -> Path:
    digits, rows = load_digits(), []
    for number in range(count):
        Image.fromarray((255 - digits.images[number] * 255 / 16).astype("uint8")).save(folder / f"{number}.png")
        prompt = [{"role": "user", "content": "Which digit is this?"}]
        completion = [{"role": "assistant", "content": f"It is a handwritten {digits.target[number]}."}]
        rows.append({"images": [str(folder / f"{number}.png")], "prompt": prompt, "completion": completion})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def run(name: str, command: list[object], env: dict[str, str] | None = None) -> tuple[float, float]:
    """The seconds and peak gigabytes of one side."""
    with tempfile.TemporaryDirectory() as out:
        measured = measure([sys.executable, *command, "--out", out], env)
    found, gigabytes = json.loads(measured.stdout.splitlines()[-1]), measured.peak_bytes / 1e9
    work = f"{found['tokens']:,} tokens, mean loss {statistics.mean(found['losses']):.3f}"
    print(f"{name:22} {found['seconds']:6.1f} s {gigabytes:5.2f} GB  {work}", flush=True)
    return found["seconds"], gigabytes


def compare(options: argparse.Namespace, epochs: int) -> None:
    print(f"\n{options.steps} steps of {options.batch_size} rows, in {epochs} epoch{'s' * (epochs > 1)}")
    with tempfile.TemporaryDirectory() as folder:
        data = write_digits(Path(folder), options.steps // epochs * options.batch_size)
        common = ["--model", options.model, "--data", data, "--image-size", options.image_size]
        common += ["--steps", options.steps, "--batch-size", options.batch_size]
        seconds, gigabytes = run("instep", ["-m", "benchmarks.training_instep", "sft", *common])
        peer = [HERE / "images_trl.py", *common, "--precision", Cpu().fastest_precision(), "--micro"]
        theirs = min(run(f"TRL, micro-batch {micro}", [*peer, micro], PEER_ALLOCATOR) for micro in options.micro)
    print(f"instep's speed: {theirs[0] / seconds:.2f}; its memory: {gigabytes / theirs[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="one of SmolVLM's family")
    parser.add_argument("--image-size", type=int, default=256, help="at most one tile")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 3], help="over which the steps are spread")
    parser.add_argument("--micro", type=int, nargs="+", default=[8], help="TRL's micro-batch sizes; the fastest counts")
    options = parser.parse_args()
    if any(options.steps % epochs for epochs in options.epochs):
        parser.error("--steps must be a multiple of each of --epochs")
    print(f"{Cpu().chip()}, {Cpu().fastest_precision()}; images of {options.image_size} pixels a side")
    for epochs in options.epochs:
        compare(options, epochs)


if __name__ == "__main__":
    main()

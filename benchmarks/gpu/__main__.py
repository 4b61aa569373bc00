"""Tests and benchmarks on one GPU, beside their targets: python -m benchmarks.gpu [PART ...]

Results are appended to gpu.jsonl as they come, and all other output to gpu.log. A measurement that fails or runs out
of time is reported, the others go on, and the exit status is 1. A missed target does not change the status.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

# Measurements are forked from a process that has imported torch, which must not have woken the driver by then.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
# With several in sight, transformers' Trainer would spread over them and multiply the batch.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

from benchmarks.gpu import ceilings, learning, memory, profiles, sampling, suites, training
from benchmarks.gpu.runner import Bench, Row

LONGEST_PART = 470
PARTS: dict[str, tuple[Callable[[Bench], Iterator[Row]], int]] = {
    "ceilings": (ceilings.part, 15),
    "tests": (suites.part, 200),
    "sft": (training.sft, 280),
    "lora": (training.lora, 230),
    "dpo": (training.dpo, 140),
    "sampling": (sampling.part, 130),
    "profile": (profiles.part, 190),
    "learning": (learning.part, 60),
    "memory": (memory.part, 230),
}
"""Each part, with the seconds that are kept for it. It may also use what the parts before it have left over."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, help="conversations for `learning`, such as Dolly's")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or "runs/gpu", help="by default $OUT")
    parser.add_argument("--scratch", type=Path, help="keeps the random models, 35 GB in all, for the next call")
    parser.add_argument("--rehearse", action="store_true", help="at toy size on the CPU, to try the benchmark itself")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    if options.data and not options.data.is_file():
        parser.error(f"--data {options.data} is not a file")
    for module in ("transformers.trainer", "peft"):  # once, and not in each measurement
        import_module(module)

    chosen = list(dict.fromkeys(options.parts or PARTS))
    end, rows = time.monotonic() + sum(seconds for _, seconds in PARTS.values()), []
    with tempfile.TemporaryDirectory(prefix="instep-gpu-") as temporary:
        os.environ["INSTEP_CACHE"] = temporary
        bench = Bench(options.out, options.scratch or Path(temporary), options.data, is_toy=options.rehearse)
        if not (machine := bench.measure("machine", ceilings.machine, bench.device, limit=120)):
            sys.exit("No GPU could be used. To try the benchmark itself, pass --rehearse.")
        for place, name in enumerate(chosen):
            kept_for_later = sum(PARTS[later][1] for later in chosen[place + 1 :])
            bench.begin(name, min(LONGEST_PART, end - kept_for_later - time.monotonic()))
            rows += map(bench.note, PARTS[name][0](bench))

    if options.rehearse:
        print(f"\nRehearsed {len(rows)} figures at toy size, where their values mean nothing.")
    else:
        print(f"\n{machine[0]['machine']}\n\n| | measured | target | |\n|---|--:|--:|---|", *rows, sep="\n")
    print("", *bench.remarks, sep="\n")
    return int(bench.has_failed)


if __name__ == "__main__":
    sys.exit(main())

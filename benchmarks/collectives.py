"""All-reduce and all-gather on two ranks, with checks on, beside gloo and MPICH: python -m benchmarks.collectives"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version

from benchmarks import collectives_rank
from benchmarks.collectives_rank import KIB, MIB, SIZES
from benchmarks.peers import peer_python
from instep.devices.cpu.accelerator import Cpu

CONTENDERS = ("instep", "backend", "gloo", "mpich")


def meets_target(size, seconds):
    if size <= 256 * KIB:
        return seconds["gloo"] >= 5 * seconds["instep"] and seconds["instep"] <= 2 * seconds["mpich"]
    return seconds["instep"] <= seconds["mpich"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="times that the contenders take turns")
    rounds = parser.parse_args().rounds
    python = peer_python("mpich", "mpi4py", "mpich", "numpy")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    commands = [
        [*torchrun, "--nproc-per-node=2", collectives_rank.__file__, "torch"],
        [python.with_name("mpiexec"), "-n", "2", python, collectives_rank.__file__, "mpich"],
    ]
    by_round = defaultdict(lambda: [float("inf")] * rounds)
    for index in range(rounds):
        for command in commands:
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout
            for *key, seconds in json.loads(output):
                by_round[tuple(key)][index] = min(by_round[tuple(key)][index], seconds)

    mpich = subprocess.check_output([python.with_name("mpichversion"), "--version"], text=True).split()[-1]
    print(f"{Cpu().chip()}; torch {version('torch')}; MPICH {mpich}. Microseconds, the median of {rounds} rounds.\n")
    print("| | size | instep | as torch's backend | gloo | MPICH | gloo / instep | instep / MPICH (range) | target |")
    print("|---|" + "--:|" * 7 + "---|")
    missed = False
    for operation in ("all_reduce", "all_gather"):
        for size in SIZES:
            each = {name: by_round[name, operation, size] for name in CONTENDERS}
            seconds = {name: statistics.median(values) for name, values in each.items()}
            ratios = [ours / theirs for ours, theirs in zip(each["instep"], each["mpich"], strict=True)]
            met = meets_target(size, seconds)
            missed |= not met
            cells = [
                operation,
                f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B",
                *(f"{value * 1e6:,.{int(value < 1e-4)}f}" for value in seconds.values()),
                f"{seconds['gloo'] / seconds['instep']:.1f}",
                f"{seconds['instep'] / seconds['mpich']:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                "met" if met else "missed",
            ]
            print(f"| {' | '.join(cells)} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

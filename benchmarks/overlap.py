"""How much of the gradients' reduction hides behind backward, on two simulated devices with a slow link.

Backward and the link both sleep, so the figures show the schedule and not this machine's speed.

python -m benchmarks.overlap
"""

import argparse
import os
import statistics
import sys
import time
from unittest.mock import patch

import torch
from torch import Tensor, nn

import instep
from instep.distributed.launch.supervisor import Supervisor
from instep.engine.parallel import messages
from instep.engine.parallel.strategy import Strategy
from instep.testing.sim import simulate_interconnect

DEPTH, WIDTH = 32, 128
GRADIENT_BYTES = 4 * DEPTH * WIDTH**2
STRATEGIES: tuple[Strategy, ...] = ("replicate", "shard-optimizer")


class SlowLayer(nn.Linear):
    def __init__(self, seconds: float) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        self._seconds = seconds

    def forward(self, values: Tensor) -> Tensor:
        result = super().forward(values)
        result.register_hook(lambda _: time.sleep(self._seconds))
        return result


def time_steps(engine: instep.Engine, seconds_per_byte: float, repeats: int) -> tuple[float, float]:
    """The median seconds of a step, and those that its all-gathers take on the link."""
    rows = [torch.ones(WIDTH, dtype=torch.bfloat16, device=engine.world.device)] * engine.world.size
    seconds = []
    with simulate_interconnect(seconds_per_byte=seconds_per_byte) as link:
        for _ in range(repeats):
            engine.world.barrier()
            began = time.perf_counter()
            engine.step(rows, lambda model, batch: model(batch).float().sum(), load=torch.stack)
            seconds.append(time.perf_counter() - began)
    gathered = sum(size for operator, size in link.message_bytes.items() if "gather" in operator)
    return statistics.median(seconds), gathered * seconds_per_byte / repeats


def measure(world: instep.World, strategy: Strategy, backward: float, repeats: int, *, overlaps: bool) -> str:
    """A line of the table. What is exposed is the time that the slow link adds to a step."""
    model = nn.Sequential(*(SlowLayer(backward / DEPTH) for _ in range(DEPTH)))
    with patch.object(messages, "_LEAST_BYTES", 1):  # as many buckets as a large model has
        engine = instep.Engine(
            model,
            lambda parameters: torch.optim.SGD(parameters, lr=0),
            world=world,
            strategy=strategy,
            precision="bf16",
            working_copies=True,
            lockstep=not overlaps,
        )
    reduction = backward / 2
    time_steps(engine, 0, 1)
    free, _ = time_steps(engine, 0, repeats)
    slow, gathering = time_steps(engine, reduction / GRADIENT_BYTES, repeats)
    hidden = reduction + gathering - (slow - free)
    shares = f"{hidden / reduction:.0%} | {hidden / (reduction + gathering):.0%}"
    return f"| `{strategy}` | {'during' if overlaps else 'after'} backward | {free:.2f} | {slow:.2f} | {shares} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backward", type=float, default=2.0, help="its seconds; the reduction takes half as many")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        command = [sys.executable, "-m", "benchmarks.overlap", *sys.argv[1:]]
        return Supervisor(command, 2, max_restarts=0, say=print).run()
    with instep.start("sim") as world:
        lines = [
            measure(world, strategy, arguments.backward, arguments.repeats, overlaps=overlaps)
            for strategy in STRATEGIES
            for overlaps in (False, True)
        ]
        if world.rank == 0:
            print("| strategy | reduced | step, free link (s) | slow link (s) | reduction hidden | of all messages |")
            print("|---|---|--:|--:|--:|--:|", *lines, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""What dependability costs: how long a save stalls training, and how much of a step the ranks spend agreeing.

python -m benchmarks.overheads --processes 2
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import instep
from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.launch.supervisor import Supervisor
from instep.engine.events import EngineEvent
from instep.lm.hf.loading import load_model
from instep.lm.model import make_language_model
from instep.model_source import find_model

ROW_TOKENS = 128
LOOP_EXCHANGES = 1
"""Besides the engine's own, the loop makes one exchange a step."""


def timed(world: instep.World, action: Callable[[], Any]) -> float:
    """The seconds until the last rank is done."""
    world.barrier()
    began = time.perf_counter()
    action()
    world.barrier()
    return time.perf_counter() - began


def measure(world: instep.World, model: str, rows: int, repeats: int) -> list[str]:
    world.accelerator.tune()
    policy = make_language_model(
        load_model(find_model(model)), lambda p: torch.optim.AdamW(p, lr=1e-6, fused=True), world, precision="auto"
    )
    engine, forward = policy.engine, policy.forward
    weights = (np.arange(ROW_TOKENS) > ROW_TOKENS * 2 // 3).astype(np.float32)
    batch = [TokenSequence(ids, weights) for ids in np.random.RandomState(0).randint(100, 200, (rows, ROW_TOKENS))]

    def step() -> None:
        engine.step(batch, forward.loss, cost=lambda row: ROW_TOKENS, load=forward.load)

    # Each exchange of a step is recorded, then replayed back to back. Timed in place, it would mostly measure how
    # long the faster rank waits for the slower, which the gradients' all-reduce would wait for anyway.
    exchanged: list[Any] = []
    gather, broadcast = world.all_gather_object, world.broadcast_object

    def recorded(collective: Callable[[Any], Any], value: Any) -> Any:
        exchanged.append(value)
        return collective(value)

    with patch.multiple(
        world, all_gather_object=partial(recorded, gather), broadcast_object=partial(recorded, broadcast)
    ):
        step()
    exchanged += exchanged[:LOOP_EXCHANGES]
    agreement = timed(world, lambda: [gather(value) for _ in range(200) for value in exchanged]) / 200

    update_times: list[float] = []

    def note_update(event: EngineEvent) -> None:
        if event.phase == "update":
            update_times.append(time.perf_counter())

    seconds: dict[str, list[float]] = {"step": [], "blocking": [], "background": [], "step beside a save": []}
    with tempfile.TemporaryDirectory(dir=".") as own:
        checkpoints = instep.Checkpoints(broadcast(own), engine, keep=1)
        # The update's wait for the writer lies between these two listeners, and counts as a stall.
        with (
            world.hooks.listening(EngineEvent, note_update),
            checkpoints.lending_weights(),
            world.hooks.listening(EngineEvent, note_update),
        ):
            for repeat in range(repeats):
                seconds["step"].append(timed(world, step))
                seconds["blocking"].append(timed(world, lambda n=2 * repeat: checkpoints.save(n)))
                started = timed(world, lambda n=2 * repeat + 1: checkpoints.save(n, background=True))
                seconds["step beside a save"].append(started + timed(world, step))
                seconds["background"].append(started + update_times[-1] - update_times[-2])
                checkpoints.wait()
    median = {name: statistics.median(values) for name, values in seconds.items()}
    slowed = median["step beside a save"] - median["step"]
    return [
        f"{world.accelerator.chip()}, {world.size} processes, {engine.precision}, {rows} rows of {ROW_TOKENS} tokens",
        *(f"{name:20} {median[name]:6.2f} s ({min(v):.2f} to {max(v):.2f})" for name, v in seconds.items()),
        f"A background save stalls training for {median['background'] / median['blocking']:.1%} of a blocking one.",
        f"With the cores that its writer takes from the next step, it costs {slowed / median['blocking']:.0%}.",
        f"A step's {len(exchanged)} exchanges take {agreement * 1e3:.2f} ms, {agreement / median['step']:.4%} of it.",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        command = [sys.executable, "-m", "benchmarks.overheads", *sys.argv[1:]]
        return Supervisor(command, arguments.processes, max_restarts=0, say=print).run()
    with instep.start("cpu") as world:
        lines = measure(world, arguments.model, arguments.rows, arguments.repeats)
        if world.rank == 0:
            print("\n".join(lines))
    return 0


if __name__ == "__main__":
    sys.exit(main())

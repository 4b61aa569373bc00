"""instep's side of the training benchmarks: a command on its defaults, with a clock and a counter attached."""

import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch

from benchmarks.parts import watch_steps
from instep.cli.main import run
from instep.engine.engine import Engine
from instep.lm.arithmetic import Arithmetic
from instep.lm.forward.logprobs import Forward
from instep.recipes.harness import algorithm
from instep.rl.rewards import model as reward_model
from instep.training.run import metrics


@dataclass
class Batch:
    """The sequences that one call of the engine put through the model."""

    model: Any
    trains: bool
    sequences: list[Any] = field(default_factory=list)

    def operations(self) -> int:
        rows = [(sequence.ids, sequence.positions) for sequence in self.sequences]
        return Arithmetic(self.model).flops(rows, trains=self.trains)


def main() -> None:
    loads: list[tuple[float, float]] = []
    lines: list[dict[str, Any]] = []
    batches: list[Batch] = []
    build_model, append = algorithm.build_model, metrics.append
    run_micro_batches, calls = Engine._run, Forward._calls

    def timed_load(*args: Any, **options: Any) -> Any:
        began = time.perf_counter()
        model = build_model(*args, **options)
        loads.append((began, time.perf_counter()))
        return model

    def append_and_read_the_clock(path: Any, line: Any) -> None:
        append(path, line)
        if path.name == "metrics.jsonl":
            lines.append(line | {"clock": time.perf_counter(), "resident": psutil.Process().memory_info().rss})

    def run_as_a_batch(engine: Engine, *args: Any) -> Any:
        batches.append(Batch(engine.model, torch.is_grad_enabled()))
        return run_micro_batches(engine, *args)

    def noted_calls(forward: Forward, sequences: Any) -> Any:
        if batches:  # the probe runs before any
            batches[-1].sequences += sequences
        return calls(forward, sequences)

    algorithm.build_model = reward_model.build_model = timed_load
    metrics.append = append_and_read_the_clock
    Engine._run, Forward._calls = run_as_a_batch, noted_calls
    parts = watch_steps()
    run([sys.argv[1], "--device", "cpu", "--lr", "1e-5", "--eval-share", "0", *sys.argv[2:]])
    seconds = lines[-1]["clock"] - loads[0][0] - sum(end - began for began, end in loads)
    in_steps = sum(line["seconds"] for line in lines)
    found = {
        "seconds": seconds,
        "parts": {**parts, "rest of the steps": in_steps - parts.total(), "before the steps": seconds - in_steps},
        "phases": {key: sum(line[key] for line in lines) for key in lines[0] if key.startswith("seconds_")},
        "tokens": sum(line["sampled_tokens" if "reward" in line else "tokens"] for line in lines),
        "losses": [line["loss"] for line in lines],
        "resident": [line["resident"] for line in lines],
    }
    countable = sys.argv[1] in ("sft", "reward", "dpo") and "--lora-rank" not in sys.argv
    if countable and batches[0].model.config.model_type == "llama":
        found["operations"] = sum(batch.operations() for batch in batches)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""`instep eval`: a recipe's metrics for a saved model."""

import json
import math
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import show
from instep.jobs.command import run_on_ranks
from instep.workflows.evaluate_config import EvalConfig

if TYPE_CHECKING:
    from instep.distributed.world import World


def main(argv: list[str]) -> int:
    config = parser.parse(EvalConfig, argv, command="eval", positional=("model",))

    def job(world: "World") -> None:
        from instep.workflows.evaluate import evaluate

        metrics = evaluate(config.model, world, **config.changes())
        if world.rank != 0:
            return
        if config.json:
            metrics = {name: None if _not_finite(value) else value for name, value in metrics.items()}
            print(json.dumps(metrics), flush=True)
            return
        for name, value in metrics.items():
            show(f"{name:24} {value:.6g}" if isinstance(value, float) else f"{name:24} {value}")

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def _not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

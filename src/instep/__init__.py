"""Train PyTorch models on whatever hardware is at hand: the config and the seed define a run."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from instep.recipes.registry import RECIPES

if TYPE_CHECKING:
    from instep.api.fit import fit
    from instep.api.recipes import dpo, grpo, pipeline, ppo, reward, sft
    from instep.distributed.batchnorm import SyncBatchNorm
    from instep.distributed.startup import start
    from instep.distributed.world import World
    from instep.engine.engine import Engine
    from instep.engine.report import StepReport
    from instep.errors import InputError, InstepError, StoppedError
    from instep.training.checkpoint.manager import Checkpoints
    from instep.training.fit.run import Fitted
    from instep.training.order import batches

# Each name is imported on first use, so that `import instep` and the supervisor load no torch.
_HOMES = {
    "Checkpoints": "training.checkpoint.manager",
    "Engine": "engine.engine",
    "Fitted": "training.fit.run",
    "InputError": "errors",
    "InstepError": "errors",
    "StepReport": "engine.report",
    "StoppedError": "errors",
    "SyncBatchNorm": "distributed.batchnorm",
    "World": "distributed.world",
    "batches": "training.order",
    "dpo": "api.recipes",
    "fit": "api.fit",
    "grpo": "api.recipes",
    "pipeline": "api.recipes",
    "ppo": "api.recipes",
    "reward": "api.recipes",
    "sft": "api.recipes",
    "start": "distributed.startup",
}

__all__ = [
    "Checkpoints",
    "Engine",
    "Fitted",
    "InputError",
    "InstepError",
    "StepReport",
    "StoppedError",
    "SyncBatchNorm",
    "World",
    "batches",
    "dpo",
    "fit",
    "grpo",
    "pipeline",
    "ppo",
    "reward",
    "sft",
    "start",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"instep.{_HOMES[name]}"), name)
    if name in RECIPES:
        return partial(import_module("instep.api.recipes").train, name)
    raise AttributeError(f"module 'instep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

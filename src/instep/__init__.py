"""Train PyTorch models on whatever hardware is at hand: the config and the seed define a run."""

from importlib import import_module
from typing import Any

from instep.recipes.registry import RECIPES

# Each name is imported on first use, so that `import instep` and the supervisor load no torch. Editors and type
# checkers read __init__.pyi instead, which `python -m tests.api.stub` writes.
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
    "evaluate": "api.results",
    "export": "api.results",
    "fit": "api.fit",
    "generate": "api.results",
    "pipeline": "api.recipes",
    "start": "distributed.startup",
}

__all__ = sorted([*_HOMES, *RECIPES])


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"instep.{_HOMES[name]}"), name)
    if name in RECIPES:
        return import_module("instep.api.recipes").recipe_call(name)
    raise AttributeError(f"module 'instep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The recipe registry. An entry here gives a recipe its command, its Python call, `plan` and `eval`. Needs no torch."""

from dataclasses import dataclass
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from instep.errors import InputError
from instep.text import suggestion

if TYPE_CHECKING:
    from instep.recipes.config import RecipeConfig
    from instep.recipes.harness.algorithm import Algorithm


@dataclass(frozen=True)
class RecipeEntry:
    """A recipe's entry in the registry: where its parts live. Each is imported only when it is needed."""

    summary: str
    """Its line in `instep --help`."""
    module: str
    """The module that defines its `ALGORITHM`."""
    config: str
    """Its config class, as `module:name`. The recipe's `--help` is quick if that module loads no torch."""

    def config_class(self) -> "type[RecipeConfig]":
        return resolve_name(self.config)

    def algorithm(self) -> "Algorithm[Any]":
        return import_module(self.module).ALGORITHM


RECIPES = {
    "sft": RecipeEntry(
        "fine-tune a model on conversations or text", "instep.recipes.sft", "instep.recipes.config:SftConfig"
    ),
    "reward": RecipeEntry(
        "train a reward model on pairs of replies",
        "instep.recipes.preference.reward_model",
        "instep.recipes.config:RewardConfig",
    ),
    "dpo": RecipeEntry(
        "tune a model on pairs of replies, with no reward model",
        "instep.recipes.preference.dpo",
        "instep.recipes.config:DpoConfig",
    ),
    "kto": RecipeEntry(
        "tune a model on single replies, labelled good or bad",
        "instep.recipes.preference.kto",
        "instep.recipes.config:KtoConfig",
    ),
    "distill": RecipeEntry(
        "teach a model the predictions of a larger one",
        "instep.recipes.distillation.distill",
        "instep.recipes.config:DistillConfig",
    ),
    "ppo": RecipeEntry(
        "raise a reward, with a critic", "instep.recipes.online.ppo", "instep.recipes.online.config:PpoConfig"
    ),
    "grpo": RecipeEntry(
        "raise a reward, by comparing replies to one prompt",
        "instep.recipes.online.grpo",
        "instep.recipes.online.config:GrpoConfig",
    ),
}


def find_recipe(name: str) -> RecipeEntry:
    """The entry for a name that came from the user or from a run's record, and so may be unknown."""
    if name not in RECIPES:
        hint = suggestion(name, RECIPES) or f" The recipes are {', '.join(RECIPES)}."
        raise InputError(f"There is no recipe {name!r}.{hint}")
    return RECIPES[name]

"""`instep dpo`."""

from typing import TYPE_CHECKING

from instep.cli.training import train
from instep.recipes.config import DpoConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished
    from instep.training.loop import Observer


def main(argv: list[str]) -> int:
    return train("dpo", DpoConfig, _run, argv)


def _run(config: DpoConfig, world: "World", observer: "Observer") -> "Finished":
    from instep.recipes.preference.dpo import dpo

    return dpo(config, world, observer)

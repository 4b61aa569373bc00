"""`instep ppo`."""

from typing import TYPE_CHECKING

from instep.cli.training import train
from instep.recipes.online.config import PpoConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished
    from instep.training.loop import Observer


def main(argv: list[str]) -> int:
    return train("ppo", PpoConfig, _run, argv)


def _run(config: PpoConfig, world: "World", observer: "Observer") -> "Finished":
    from instep.recipes.online.ppo import ppo

    return ppo(config, world, observer)

"""`instep grpo`."""

from typing import TYPE_CHECKING

from instep.cli.training import train
from instep.recipes.online.config import GrpoConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished
    from instep.training.loop import Observer


def main(argv: list[str]) -> int:
    return train("grpo", GrpoConfig, _run, argv)


def _run(config: GrpoConfig, world: "World", observer: "Observer") -> "Finished":
    from instep.recipes.online.grpo import grpo

    return grpo(config, world, observer)

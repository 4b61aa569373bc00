"""`instep reward`."""

from typing import TYPE_CHECKING

from instep.cli.training import train
from instep.recipes.config import RewardConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished
    from instep.training.loop import Observer


def main(argv: list[str]) -> int:
    return train("reward", RewardConfig, _run, argv)


def _run(config: RewardConfig, world: "World", observer: "Observer") -> "Finished":
    from instep.recipes.preference.reward_model import reward

    return reward(config, world, observer)

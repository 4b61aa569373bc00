"""`instep sft`."""

from typing import TYPE_CHECKING

from instep.cli.training import train
from instep.recipes.config import SftConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished
    from instep.training.loop import Observer


def main(argv: list[str]) -> int:
    return train("sft", SftConfig, _run, argv)


def _run(config: SftConfig, world: "World", observer: "Observer") -> "Finished":
    from instep.recipes.sft import sft

    return sft(config, world, observer)

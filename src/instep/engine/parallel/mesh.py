"""The mesh: how a job's ranks divide the weights and the rows among them. Importable without torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.errors import InputError
from instep.text import counted

if TYPE_CHECKING:
    from instep.distributed.world import World


@dataclass(frozen=True)
class Mesh:
    """The degrees of parallelism. A strategy alone is a preset: all ranks in one sharding group, each with whole rows.

    The ranks are laid out twice, and neither layout affects the other. For weights and gradients they are `replicas`
    sharding groups of `shards` consecutive ranks. For rows they are `data_parallel` groups of `context_parallel`
    consecutive ranks. Consecutive ranks share a host, so the groups that talk most have the fastest links.

    All ranks ask for a group at the same point the first time. After that the world keeps it.
    """

    ranks: int
    strategy: Strategy = "replicate"
    shard_size: int | None = None
    """The ranks in one sharding group under `shard`. By default all of them."""
    context_parallel: int = 1
    """The ranks among which one row is divided."""

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(f"There is no strategy {self.strategy!r}. The strategies are {', '.join(STRATEGIES)}.")
        for flag, degree in (("--shard-size", self.shard_size), ("--context-parallel", self.context_parallel)):
            if degree is not None and degree not in divisors(self.ranks):
                raise InputError(
                    f"{flag} is {degree}, but {counted(self.ranks, 'rank')} can't form groups of that size. "
                    f"It can be {', '.join(map(str, divisors(self.ranks)))}."
                )
        if self.shard_size is not None and self.strategy != "shard":
            raise InputError(
                f"--shard-size goes with the strategy shard only, and this is {self.strategy}. Leave one of them out."
            )

    @property
    def shards(self) -> int:
        """Into how many parts a sharded tensor is cut."""
        return 1 if self.strategy == "replicate" else self.shard_size or self.ranks

    @property
    def replicas(self) -> int:
        """How many ranks hold each shard."""
        return self.ranks // self.shards

    @property
    def data_parallel(self) -> int:
        """Into how many local batches a global batch is divided."""
        return self.ranks // self.context_parallel

    def shard_group(self, world: "World") -> "World":
        """The ranks that hold one whole copy of the weights together with this one."""
        return world.partition(_consecutive(self.ranks, self.shards))

    def replica_group(self, world: "World") -> "World":
        """The ranks that hold the same shards as this one."""
        return world.partition(range(first, self.ranks, self.shards) for first in range(self.shards))

    def context_group(self, world: "World") -> "World":
        """The ranks that work on the same rows as this one."""
        return world.partition(_consecutive(self.ranks, self.context_parallel))


def divisors(ranks: int) -> list[int]:
    """The sizes of the equal groups that so many ranks can form, from the smallest."""
    return [size for size in range(1, ranks + 1) if ranks % size == 0]


def _consecutive(ranks: int, size: int) -> list[range]:
    return [range(first, first + size) for first in range(0, ranks, size)]

"""`Layout`: how a run's models are placed in memory."""

from dataclasses import dataclass, field, replace

from instep.engine.microbatch.budget import Savings
from instep.engine.parallel.strategy import Strategy


@dataclass(frozen=True)
class Layout:
    """How a model is placed in memory: its parallel strategy, offloading, and what is done about long rows."""

    strategy: Strategy = "replicate"
    offload: bool = False
    activation_checkpointing: bool | None = None
    """In every layer and micro-batch, or never. None leaves it to each micro-batch."""
    offload_activations: bool | None = None
    """Likewise."""
    expected: Savings = field(default_factory=Savings)
    """What the longest row is expected to need. Only estimates read it: a run chooses for each micro-batch."""
    host_embedding: bool = False
    """Whether a frozen embedding stays on the host, unless it is also the LM head."""
    shard_size: int | None = None
    """The ranks of one sharding group under `shard`. By default all."""
    context_parallel: int = 1
    """The ranks among which each row is divided."""

    def for_frozen_model(self) -> "Layout":
        """The layout for a model with no optimizer. Only its weights can be offloaded, and that takes FSDP."""
        return replace(self, strategy="shard") if self.offload else self

    def with_strategy(self, strategy: Strategy | None) -> "Layout":
        """The layout for a frozen model that has a strategy of its own, if it has."""
        if strategy == "replicate":
            return replace(self, strategy=strategy, offload=False, shard_size=None)
        return replace(self, strategy=strategy or self.strategy)

    def savings(self, layers: int) -> Savings:
        """The longest row's savings in a model of so many layers: those asked for, and those expected."""
        return self._asked_for(layers).combined(self.expected)

    def ladder(self, layers: int, *, on_host: bool) -> list[Savings]:
        """The savings that the settings allow a micro-batch, each slower and smaller than the one before."""
        least = self._asked_for(layers)
        if self.activation_checkpointing is False:
            return [least]
        rungs = [least._replace(checkpointed=count) for count in range(least.checkpointed, layers + 1)]
        if layers and self.offload_activations is None and not on_host:
            rungs.append(rungs[-1]._replace(offloaded=True))
        return [*rungs, rungs[-1]._replace(tiled=True)]

    def describe(self) -> str:
        extras = ["offload"] * self.offload + self.savings(1).names(1) + ["a host embedding"] * self.host_embedding
        extras += [f"groups of {self.shard_size} ranks"] * bool(self.shard_size)
        extras += [f"rows divided among {self.context_parallel} ranks"] * (self.context_parallel > 1)
        return f"{self.strategy} with {' and '.join(extras)}" if extras else self.strategy

    def _asked_for(self, layers: int) -> Savings:
        checkpointed = layers if self.activation_checkpointing or self.offload_activations else 0
        return Savings(checkpointed, bool(self.offload_activations))


REPLICATED = Layout()
"""The default: DDP, with nothing offloaded."""

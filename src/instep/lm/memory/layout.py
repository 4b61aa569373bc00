"""`Layout`: how a run's models are placed in memory."""

from dataclasses import dataclass, replace

from instep.engine.parallel.strategy import Strategy


@dataclass(frozen=True)
class Layout:
    """How a model is placed in memory: its parallel strategy, offloading and activation checkpointing."""

    strategy: Strategy = "replicate"
    offload: bool = False
    activation_checkpointing: bool | None = None
    """None turns it on when a single row does not fit."""

    def for_frozen_model(self) -> "Layout":
        """The layout for a model with no optimizer. Only its weights can be offloaded, and that takes FSDP."""
        return replace(self, strategy="shard") if self.offload else self

    def describe(self) -> str:
        options = {"offload": self.offload, "activation checkpointing": self.activation_checkpointing}
        extras = " and ".join(name for name, is_on in options.items() if is_on)
        return f"{self.strategy} with {extras}" if extras else self.strategy


REPLICATED = Layout()
"""The default: DDP, with nothing offloaded."""

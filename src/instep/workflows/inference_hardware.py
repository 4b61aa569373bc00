"""The hardware flags of the commands that run a model without training it."""

from dataclasses import dataclass
from typing import Literal

from instep.config.checks import at_least
from instep.units import parse_bytes


@dataclass(frozen=True, kw_only=True)
class InferenceHardware:
    """Hardware (these decide only how long it takes)."""

    device: str = "auto"
    """The kind of device. `instep doctor` lists them."""
    processes: int | None = None
    """Processes on this machine. By default one for each accelerator, or one on CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto takes this chip's fastest."""
    micro_tokens: int | None = None
    """The most tokens in a micro-batch. By default from the free memory. It shrinks if memory runs out."""
    max_memory: str | None = None
    """The device memory that one process may use, as in 3GB."""

    def __post_init__(self) -> None:
        at_least(self, 1, "micro_tokens")
        if self.max_memory is not None:
            parse_bytes(self.max_memory)

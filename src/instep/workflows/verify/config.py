"""The settings of `instep verify`."""

from dataclasses import dataclass, field
from typing import Literal

from instep.config.checks import above_zero, at_least


@dataclass(frozen=True, kw_only=True)
class VerifyConfig:
    """Check that an OpenAI-compatible server answers as a run's model does: status 0 if so, and 1 if not."""

    model: str
    """A run folder. Any other model needs --data."""
    url: str
    """The server's address, as in http://127.0.0.1:8080/v1. Any API key goes in INSTEP_API_KEY."""
    name: str | None = None
    """The model's name on the server, if that has several."""
    data: tuple[str, ...] = ()
    """Rows to take the prompts from, in place of those that the run held out."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields are in --data, if their names are the file's own, as in: prompt=dialogue"""
    prompts: int = 8
    """How many to try. One is added if all of them have tools, or none has."""
    max_new_tokens: int = 128
    """The longest reply."""
    tolerance: float = 0.2
    """The mean difference in log-probabilities that counts as rounding. The default allows for 8-bit weights."""
    device: str = "auto"
    """The kind of device. `instep doctor` lists them."""
    processes: int | None = None
    """Processes on this machine. By default one for each accelerator, or one on CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """That of the model which the server is held against."""
    max_memory: str | None = None
    """The device memory that one process may use, as in 3GB."""

    def __post_init__(self) -> None:
        at_least(self, 1, "prompts", "max_new_tokens")
        above_zero(self, "tolerance")

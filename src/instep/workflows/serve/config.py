"""The settings of `instep serve`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from instep.config.checks import at_least, require
from instep.data.config import check_image_size, check_template_args
from instep.units import parse_bytes


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Serve a model through OpenAI's API, to try and to evaluate it. Clients must send any INSTEP_API_KEY."""

    model: str
    """A run folder, a transformers folder, an adapter or a model on the Hugging Face Hub."""
    port: int = 8000
    """0 takes any free one."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs INSTEP_API_KEY."""
    name: str | None = None
    """The model's name in requests. By default MODEL, as it was typed."""
    system_prompt: str | None = None
    """A system turn for the conversations that have none. By default the one that the run was trained with, if any."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, on top of those that the run trained with, as in: enable_thinking=false"""
    image_size: int | None = None
    """The size in pixels that the model's processor scales images to. By default the one that it was trained with."""
    max_length: int | None = None
    """The most tokens in a prompt and its reply. By default the model's own limit, or 8192 if it has none."""
    max_replies: int = 256
    """The most replies that run or wait at a time. Further requests get status 429."""
    max_body: str = "4MB"
    """The largest request. Larger ones get status 413."""
    accept_weights: str | None = None
    """Let clients replace the weights by those in any folder under this one, as --rollout-url does. Sampled tokens'
    log-probabilities are then at the request's temperature."""
    device: str = "auto"
    """The kind of device. `instep doctor` lists them."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto takes this chip's fastest."""
    max_memory: str | None = None
    """The device memory that it may use, as in 3GB."""

    def __post_init__(self) -> None:
        require(self, "port", 0 <= self.port < 1 << 16, "from 0 to 65535")
        at_least(self, 1, "max_replies")
        at_least(self, 2, "max_length")
        check_template_args(self.template_args)
        check_image_size(self.image_size)
        for size in filter(None, (self.max_memory, self.max_body)):
            parse_bytes(size)

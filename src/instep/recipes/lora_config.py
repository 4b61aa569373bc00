"""The settings of LoRA and of 4-bit weights, which every training command has. Needs no torch."""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from instep.errors import InputError
from instep.model_source import ModelSource
from instep.text import flag
from instep.training.config import require

_ALPHA_PER_RANK = 2


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """LoRA."""

    lora_rank: int | None = None
    """Train adapters of this rank and freeze the rest; 0 trains all weights. By default all weights train, unless
    --model is a LoRA run or an adapter, which then trains on."""
    lora_alpha: float | None = None
    """The adapters count alpha / rank times. By default twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The layers that get adapters, by the ends of their names, as in q_proj v_proj. By default all linear layers
    but the output layer."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen linear layers in 4 bits. It needs LoRA and bitsandbytes, and changes the run's numbers."""
    merge: bool = True
    """Beside the adapter, export a whole model with the adapter merged in. This may change when a run resumes."""

    def __post_init__(self) -> None:
        require(self, "lora_rank", (self.lora_rank or 0) >= 0, "0 or more")
        require(self, "lora_alpha", self.lora_alpha is None or self.lora_alpha > 0, "above 0")


Config = TypeVar("Config", bound=LoraConfig)


def resolve_lora(config: Config, source: ModelSource) -> Config:
    """With the rank and alpha that the run will have. The rank is then true exactly if the run trains adapters."""
    if not config.lora_rank:
        for name in ("lora_alpha", "lora_targets", "quantize"):
            if getattr(config, name):
                raise InputError(f"{flag(name)} works only with LoRA. Add --lora-rank, as in --lora-rank 16.")
        return config
    return replace(config, lora_alpha=float(config.lora_alpha or _ALPHA_PER_RANK * config.lora_rank))

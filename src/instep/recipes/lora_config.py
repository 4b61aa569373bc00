"""The settings of LoRA and QLoRA, which every training command has. Needs no torch."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from instep.config.checks import require
from instep.errors import InputError
from instep.model_source import ModelSource
from instep.notices import notice
from instep.text import flag
from instep.training.config import ENDING, SHAPING

_ALPHA_PER_RANK = 2
_ALL_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """LoRA and QLoRA."""

    lora_rank: int | None = field(default=None, metadata=SHAPING)
    """Train adapters of this rank and freeze the rest; 0 trains all weights. By default all weights train, unless
    --model is a LoRA run or an adapter, which then trains on."""
    lora_alpha: float | None = field(default=None, metadata=SHAPING)
    """The adapters' output is scaled by alpha / rank. By default twice the rank."""
    lora_targets: tuple[str, ...] = field(default=(), metadata=SHAPING)
    """The layers that get adapters, by the ends of their names, as in q_proj v_proj. By default all linear layers
    but the LM head."""
    quantize: Literal["nf4"] | None = field(default=None, metadata=SHAPING)
    """QLoRA: keep the frozen linear layers in 4 bits. It needs --lora-rank and bitsandbytes, and changes the run's
    numbers."""
    merge: bool = field(default=True, metadata=ENDING)
    """Beside the adapter, export a whole model with the adapter merged in. This may change when a run resumes."""

    def __post_init__(self) -> None:
        require(self, "lora_rank", (self.lora_rank or 0) >= 0, "0 or more")
        require(self, "lora_alpha", self.lora_alpha is None or self.lora_alpha > 0, "above 0")
        given = [self.lora_targets] if isinstance(self.lora_targets, str) else self.lora_targets
        # Other tools take a list with commas, and have a name for the default.
        targets = tuple(dict.fromkeys(" ".join(given).replace(",", " ").split()))
        object.__setattr__(self, "lora_targets", () if targets == (_ALL_LINEAR,) else targets)


Config = TypeVar("Config", bound=LoraConfig)


def resolve_lora(config: Config, source: ModelSource) -> Config:
    """The config with the rank and alpha that the run will have. The rank is above 0 exactly if adapters train."""
    if source.base is not None and config.lora_rank != 0:
        config = _continuing_adapter(config, source)
    if not config.lora_rank:
        given = [flag(name) for name in ("lora_alpha", "lora_targets", "quantize") if getattr(config, name)]
        if not config.merge:
            given.append("--no-merge")
        if given:
            raise InputError(f"{given[0]} works only with LoRA. Add --lora-rank, as in --lora-rank 16.")
        return config if source.base else replace(config, lora_rank=None)
    if config.quantize and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--quantize needs bitsandbytes. Install it with: pip install bitsandbytes")
    return replace(config, lora_alpha=float(config.lora_alpha or _ALPHA_PER_RANK * config.lora_rank))


def _continuing_adapter(config: Config, source: ModelSource) -> Config:
    """The config for continuing an adapter. It keeps its shape, so that the base and one adapter stay the model."""
    adapter = source.adapter
    rank = adapter.get("r") or 1  # some of peft's methods have neither rank nor alpha
    alpha = adapter.get("lora_alpha") or adapter.get("alpha") or rank
    modules = adapter.get("target_modules") or []
    modules = [modules] if isinstance(modules, str) else modules
    targets = _last_parts([*modules, *(adapter.get("target_parameters") or [])])
    for name, fits, own in (
        ("lora_rank", config.lora_rank in (None, rank), rank),
        ("lora_alpha", config.lora_alpha in (None, alpha), alpha),
        ("lora_targets", _last_parts(config.lora_targets) in ([], targets), " ".join(targets)),
    ):
        if not fits:
            raise InputError(
                f"{source.name} is an adapter with {flag(name)} {own}, which can't change as it trains on. Leave "
                f"{flag(name)} out, or start a new adapter on a merged model, such as a LoRA run's model/ folder."
            )
    if source.trained_in_4_bits and not config.quantize:
        notice(f"{source.name} was trained on 4-bit weights, but this run is not QLoRA. --quantize nf4 keeps 4 bits.")
    return replace(config, lora_rank=rank, lora_alpha=alpha)


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})

"""The settings of LoRA and QLoRA, which every training command has. Needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from instep.config.checks import require
from instep.errors import InputError
from instep.model_source import ModelSource, is_stored_in_4_bits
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
    numbers. A base that is stored in bitsandbytes' 4 bits has it without asking."""
    double_quant: bool = field(default=False, metadata=SHAPING)
    """With --quantize, also keep the weights' scales in 8 bits: 4.13 bits a weight in place of 4.5."""
    quantize_experts: bool | None = field(default=None, metadata=SHAPING)
    """With --quantize, also keep a mixture's experts in 4 bits. By default they are, unless the run, or the adapter
    or 4-bit release that it starts from, has them unquantized."""
    merge: bool = field(default=True, metadata=ENDING)
    """Beside the adapter, export a whole model with the adapter merged in. This may change when a run resumes."""
    merge_into: Literal["original", "quantized"] = field(default="original", metadata=ENDING)
    """After QLoRA, the weights that the adapter is merged into: the base's own, or the dequantized 4-bit ones, which
    gives exactly the model that trained. This may change when a run resumes."""
    train_vision: bool = field(default=False, metadata=SHAPING)
    """Also train the vision tower and its projector: under LoRA through adapters, and otherwise all their weights."""

    def __post_init__(self) -> None:
        require(self, "lora_rank", (self.lora_rank or 0) >= 0, "0 or more")
        require(self, "lora_alpha", self.lora_alpha is None or self.lora_alpha > 0, "above 0")
        given = [self.lora_targets] if isinstance(self.lora_targets, str) else self.lora_targets
        # Other tools take a list with commas, and have a name for the default.
        targets = tuple(dict.fromkeys(" ".join(given).replace(",", " ").split()))
        object.__setattr__(self, "lora_targets", () if targets == (_ALL_LINEAR,) else targets)


Config = TypeVar("Config", bound=LoraConfig)


def resolve_lora(config: Config, source: ModelSource, earlier: Mapping[str, Any] | None = None) -> Config:
    """The config with the rank, alpha and quantization that the run will have. `earlier` is what it has recorded.

    The rank is above 0 exactly if adapters train.
    """
    is_4_bit = is_stored_in_4_bits(source)
    if source.base is not None and config.lora_rank != 0:
        config = _continuing_adapter(config, source)
    if is_4_bit and config.lora_rank:
        config = replace(config, quantize="nf4")
    of_qlora = [name for name in ("double_quant", "quantize_experts") if getattr(config, name)]
    if not config.quantize and (of_qlora or config.merge_into != "original"):
        raise InputError(f"{flag([*of_qlora, 'merge_into'][0])} works only with QLoRA. Add --quantize nf4.")
    if not config.lora_rank:
        given = [flag(name) for name in ("lora_alpha", "lora_targets", "quantize") if getattr(config, name)]
        if not config.merge:
            given.append("--no-merge")
        if given:
            raise InputError(f"{given[0]} works only with LoRA. Add --lora-rank, as in --lora-rank 16.")
        return config if source.base else replace(config, lora_rank=None)
    alpha = float(config.lora_alpha or _ALPHA_PER_RANK * config.lora_rank)
    if config.quantize and config.quantize_experts is None:
        # A run or an adapter from before the setting has none, and so keeps its experts as they were.
        before = earlier or (source.origin if source.trained_in_4_bits else {"quantize_experts": not is_4_bit})
        config = replace(config, quantize_experts=before.get("quantize_experts"))
    if source.trained_in_4_bits and not config.quantize:
        notice(f"{source.name} was trained on 4-bit weights, but this run is not QLoRA. --quantize nf4 keeps 4 bits.")
    elif source.origin.get("double_quant") and not config.double_quant:
        notice(f"{source.name} was trained with --double-quant, but this run is not, so its base differs a little.")
    return replace(config, lora_alpha=alpha)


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
    return replace(config, lora_rank=rank, lora_alpha=alpha)


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})

"""The model that a run's record describes, so that its start, a resume and an export all build the same one."""

from collections.abc import Mapping
from typing import Any

from instep.data.tokenizer import ChatTokenizer
from instep.lm.building import Lora, ModelSpec
from instep.model_source import ModelSource


def spec_of(record: Mapping[str, Any], source: ModelSource) -> ModelSpec:
    """A record from before LoRA and reward models lacks their keys."""
    resolved, rank = record["resolved"], record.get("lora_rank")
    return ModelSpec(
        source,
        head=resolved.get("head", "lm"),
        vocabulary=resolved["vocabulary"],
        seed=record["seed"],
        lora=Lora(rank, record["lora_alpha"], tuple(record["lora_targets"])) if rank else None,
        quantize=record.get("quantize"),
        trained_tokens=tuple(resolved.get("trained_tokens", ())),
    )


def tokens_to_train(config: Any, source: ModelSource, tokenizer: ChatTokenizer) -> list[int]:
    return []

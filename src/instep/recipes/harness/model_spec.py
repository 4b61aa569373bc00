"""The model that a run's record describes, so that its start, a resume and an export all build the same one."""

from collections.abc import Mapping
from typing import Any

from instep.data.chat.tokenizer import ChatTokenizer
from instep.lm.building import Lora, ModelSpec
from instep.lm.lora.untrained_tokens import unlearnt_tokens
from instep.model_source import ModelSource
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.text import counted, printable

_TOKENS_SHOWN = 6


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


def tokens_to_train(config: RecipeConfig, source: ModelSource, tokenizer: ChatTokenizer) -> list[int]:
    """Those whose embedding and output rows train beside the adapters: the user's, and the template's new ones."""
    if not config.lora_rank:
        return []
    own = tokenizer.tokenizer.convert_tokens_to_ids([*config.add_tokens, *filter(None, [config.eos_token])])
    tokens = sorted({*own, *unlearnt_tokens(source, tokenizer)})
    if tokens:
        shown = [*tokenizer.tokenizer.convert_ids_to_tokens(tokens[:_TOKENS_SHOWN]), "..."][: len(tokens)]
        names = printable(" ".join(shown))
        notice(f"Embedding rows train too, for {counted(len(tokens), 'token')} that the base has not learnt: {names}")
    return tokens

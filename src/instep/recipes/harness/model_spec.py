"""The model that a run's record describes, so that its start, a resume and an export all build the same one."""

from dataclasses import replace

from instep.data.chat.tokenizer import ChatTokenizer
from instep.errors import InputError
from instep.lm.building import Lora, ModelSpec
from instep.lm.fingerprint import Fingerprints, fingerprint
from instep.lm.lora.untrained_tokens import unlearnt_tokens
from instep.lm.record import ModelFindings
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.recipes.lora_config import LoraConfig
from instep.text import counted, printable
from instep.training.config import TrainingConfig
from instep.training.run.record import RunRecord

_TOKENS_SHOWN = 6


def spec_of(record: RunRecord, source: ModelSource) -> ModelSpec:
    found, lora = record.findings_as(ModelFindings), record.settings_as(LoraConfig)
    seed = record.settings_as(TrainingConfig).seed
    spec = ModelSpec(source, found.head, found.vocabulary, seed, trained_tokens=found.trained_tokens)
    return with_lora(spec, lora)


def with_lora(spec: ModelSpec, config: LoraConfig) -> ModelSpec:
    """The spec with the adapters and the quantization of a config that `resolve_lora` has completed."""
    return replace(
        spec,
        lora=Lora(config.lora_rank, config.lora_alpha or 0.0, config.lora_targets) if config.lora_rank else None,
        quantize=config.quantize,
        double_quant=config.double_quant,
        quantize_experts=bool(config.quantize_experts),
        train_vision=config.train_vision,
    )


def unchanged_source(record: RunRecord, moved_to: str | None = None, *, flag: str) -> ModelSource:
    """The model that the run began with. `flag` is how the user can name a copy of it."""
    found = record.findings_as(ModelFindings)
    source = find_model(moved_to or found.model, found.revision)
    fingerprints = Fingerprints(record)
    if fingerprints.contents(lambda: {"model": fingerprint(source)})["model"] != record.contents["model"]:
        raise InputError(
            f"{fingerprints.changes()}{source.name} is no longer the model that this run began with. "
            f"Name a copy with {flag}."
        )
    return source


def added_token_ids(config: RecipeConfig, tokenizer: ChatTokenizer) -> list[int]:
    """The ids of the tokens that the user named, with --add-tokens and --eos-token, and that a template added."""
    tokens = [token for token in (*config.add_tokens, config.eos_token) if token]
    return [*tokenizer.tokenizer.convert_tokens_to_ids(tokens), *tokenizer.template_token_ids]


def tokens_to_train(config: RecipeConfig, source: ModelSource, tokenizer: ChatTokenizer) -> list[int]:
    """The tokens whose embedding and LM head rows train beside the adapters: the user's and the template's new ones."""
    if not config.lora_rank:
        return []
    tokens = sorted({*added_token_ids(config, tokenizer), *unlearnt_tokens(source, tokenizer)})
    if tokens:
        names = printable(" ".join(tokenizer.tokenizer.convert_ids_to_tokens(tokens[:_TOKENS_SHOWN])))
        if len(tokens) > _TOKENS_SHOWN:
            names += " ..."
        notice(f"Embedding rows train too, for {counted(len(tokens), 'token')} that the base has not learnt: {names}")
    return tokens

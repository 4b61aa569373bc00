"""The return of a run's result into the model and the tokenizer that the caller holds."""

from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

from instep.data.chat.model_files import read_tokenizer
from instep.lm.objects.identity import load_saved, text_tokenizer
from instep.model_source import ADAPTER_WEIGHTS, ModelSource, find_model
from instep.notices import notice


def load_trained(model: Any, tokenizer: Any, result: Path) -> Path | None:
    """Make the model and the tokenizer those that a run exported to `result`, and give the folder that was loaded.

    If the export is of another kind, a notice says so.
    """
    source, is_peft = find_model(str(result)), isinstance(model, PeftModel)
    folder = result.with_name("adapter") if is_peft else result
    if reason := _load_adapter(model, folder) if is_peft else _load_weights(model, source):
        notice(f"The model in memory is unchanged, since {reason}. Load the trained one from {result}.")
        return None
    if tokenizer is not None:
        saved, own = read_tokenizer(source), text_tokenizer(tokenizer)
        own.add_tokens([token for _, token in sorted(saved.added_tokens_decoder.items())])
        own.eos_token, own.chat_template = saved.eos_token, saved.chat_template
        tokenizer.chat_template = saved.chat_template
    return folder


def _load_weights(model: Any, source: ModelSource) -> str | None:
    """Load the source's weights, or give the reason why they don't fit."""
    if source.base:
        return "the run exported only an adapter"
    if getattr(model, "is_quantized", False):
        return "it is quantized"
    saved = load_saved(source)
    if type(saved) is not type(model):
        return f"the run made a {type(saved).__name__}"
    if len(list(saved.parameters())) != len(list(model.parameters())):
        return "the run's model ties its weights otherwise"
    if (rows := saved.get_input_embeddings().num_embeddings) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model.load_state_dict(saved.state_dict())
    for name in ("eos_token_id", "pad_token_id"):
        setattr(model.config.get_text_config(), name, getattr(saved.config.get_text_config(), name, None))
    if saved.can_generate():
        model.generation_config = saved.generation_config
    return None


def _load_adapter(model: Any, folder: Path) -> str | None:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        return "the run trained all weights, and not its adapter"
    saved = load_file(folder / ADAPTER_WEIGHTS)
    own = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    if {name: each.shape for name, each in saved.items()} != {name: each.shape for name, each in own.items()}:
        return "the run's adapter also holds embeddings or a head that this one lacks"
    set_peft_model_state_dict(model, saved, model.active_adapter)
    return None

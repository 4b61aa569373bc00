"""What tells one model or tokenizer in memory from another, and whether a model is still what its files hold."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from instep.errors import InputError
from instep.lm.hf.loading import load_config, load_model
from instep.lm.hf.score_head import has_trained_head
from instep.model_source import ModelSource, stored_quantization

# Scripts set these as a matter of course, and no run reads them.
_INCIDENTAL = {
    "_name_or_path", "_from_model_config", "architectures", "dtype", "pad_token", "pad_token_id",
    "transformers_version", "use_cache",
}  # fmt: skip


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer itself, or a processor's."""
    found = tokenizer if hasattr(tokenizer, "backend_tokenizer") else getattr(tokenizer, "tokenizer", None)
    if not hasattr(found, "backend_tokenizer"):
        raise InputError(
            f"tokenizer takes what AutoTokenizer or AutoProcessor loads, but is a {type(tokenizer).__name__}."
        )
    return found


def tokenizer_facts(tokenizer: Any) -> dict[str, Any]:
    """All that decides a tokenizer's ids. Padding and truncation are left out: each call of it changes them."""
    text = text_tokenizer(tokenizer)
    facts = json.loads(text.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    images = getattr(tokenizer, "image_processor", None)
    facts |= {"special": _essential(text.special_tokens_map), "images": images and images.to_dict()}
    return facts | {"template": tokenizer.chat_template}


def model_facts(model: Any) -> list[Any]:
    generation = getattr(model, "generation_config", None)
    return [_essential(model.config.to_dict()), generation and _essential(generation.to_diff_dict())]


def _essential(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {str(name): _essential(value) for name, value in settings.items() if name not in _INCIDENTAL}


def digest(facts: Any, tensors: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:24]


def model_digest(model: Any) -> str:
    adapter = [model.active_adapter, model.active_peft_config] if isinstance(model, PeftModel) else None
    return digest([model_facts(model), adapter], model.state_dict())


def tokenizer_digest(tokenizer: Any) -> str:
    return digest(tokenizer_facts(tokenizer), {})


def unwrapped(model: Any) -> Any:
    """The transformers model inside a peft one, or else the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def load_saved(source: ModelSource) -> Any:
    """A whole model as it was saved, mapped to its files."""
    return load_model(source, "auto", scorer=has_trained_head(load_config(source)))


def is_as_saved(model: Any, weights: Mapping[str, Tensor], source: ModelSource) -> bool:
    """Whether a model with these weights is the one in `source`. A dtype that changes no value may differ."""
    if getattr(model, "is_quantized", False) or stored_quantization(source):
        return False
    saved = load_saved(source)
    if type(saved) is not type(model) or model_facts(saved) != model_facts(model):
        return False
    stored = saved.state_dict()
    return stored.keys() == weights.keys() and all(_are_equal(weights[name].cpu(), stored[name]) for name in stored)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    dtype = torch.promote_types(one.dtype, other.dtype)
    return torch.equal(one.to(dtype), other.to(dtype))

"""Load a transformers model without running its code or unpickling it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from instep.errors import InputError
from instep.model_source import ModelSource
from instep.notices import notice
from instep.seeds import derive_seed
from instep.text import counted

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DEFINING_FILES = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")
_RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter_noise", "aux_loss_coef")


def load_config(source: ModelSource) -> Any:
    with _loading(source):
        config = AutoConfig.from_pretrained(source.location, revision=source.revision, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{source.name} is quantized, which instep can't load. Use its unquantized release.")
    _model_class(source, config)
    return config


def load_model(source: ModelSource, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
    """The model on the host, in evaluation mode, as the class that its publisher saved."""
    transformers.logging.disable_progress_bar()
    config = load_config(source)
    # Eager attention is the only kernel on every device that applies a soft cap.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with _loading(source):
        model, found = _model_class(source, config).from_pretrained(
            source.location,
            revision=source.revision,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{source.name} lacks {counted(len(missing), 'weight')} that {type(model).__name__} needs, such as "
            f"{missing[0]}. Is it a complete causal language model?"
        )
    if unused := sorted(found["unexpected_keys"]):
        notice(f"{source.name} holds {counted(len(unused), 'tensor')} that the model has no use for ({unused[0]}).")
    return model.eval()


@contextmanager
def _loading(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0]
        if "safetensors" in reason and isinstance(error, OSError):
            reason += " Weights in other formats are pickles, which instep never opens."
        raise InputError(f"Can't load the model {source.name}: {reason}") from error


def _model_class(source: ModelSource, config: Any) -> Any:
    """A multimodal model is loaded whole, so that its export has the same architecture."""
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if config.sub_configs else None
    if config.is_encoder_decoder or (wrapper is None and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise InputError(f"{source.name} is a {config.model_type} model, which is not a causal language model.")
    if wrapper is not None and wrapper.__name__ in (config.architectures or [wrapper.__name__]):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def model_folder(source: ModelSource) -> Path:
    """Where the files are. A hub model's weights are there once it has been loaded."""
    if source.revision is None:
        return Path(source.location)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source.location, "config.json", revision=source.revision)).parent


def fingerprint(source: ModelSource) -> str:
    """Changes when the model does, but not when it is moved."""
    if source.revision is not None:
        return source.revision
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _DEFINING_FILES for path in model_folder(source).glob(pattern)):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def stored_dtypes(source: ModelSource, model: nn.Module) -> Mapping[str, torch.dtype]:
    """Each parameter's dtype in the source's files. One that was renamed on loading gets the most common."""
    folder = model_folder(source)
    stored: dict[str, torch.dtype | None] = {}
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    for name in files:
        with safe_open(folder / name, "pt") as file:
            stored |= {key: _STORED_DTYPES.get(file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118
    usual = Counter(filter(None, stored.values())).most_common(1)[0][0]
    return {name: stored.get(name) or usual for name, _ in model.named_parameters()}


def freeze_other_towers(model: PreTrainedModel) -> None:
    """Text gives a vision or audio tower no gradient, and weight decay must not wear it down."""
    if model.config.get_text_config() is not model.config:
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_(True)
        notice("Only the language model is trained. The model's other towers stay as they are.")


def report_randomness(model: PreTrainedModel) -> None:
    settings = model.config.get_text_config().to_dict()
    active = [
        name
        for name, value in settings.items()
        if name.endswith(_RANDOMNESS) and not name.startswith(("summary", "classifier")) and value
    ]
    if active:
        notice(f"The model's {', '.join(active)} stay off: they would make a step depend on how it is divided.")


def repeated_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The language model's layers: the list of modules that holds most of its parameters."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, size: int, seed: int) -> None:
    """New rows start near the mean of the old ones, so that they disturb no prediction."""
    old_size = model.get_input_embeddings().num_embeddings
    if size <= old_size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    grown = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for name, parameter in model.named_parameters():
        if id(parameter) in grown:
            old, new = parameter[:old_size], parameter[old_size:]
            noise = torch.randn(new.shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
            new.copy_(old.mean(0) + 0.1 * old.std(0) * noise)

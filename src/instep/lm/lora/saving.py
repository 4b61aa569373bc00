"""Write a model's adapter in peft's format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from instep.lm.hf.loading import load_config
from instep.lm.hf.score_head import HEAD
from instep.lm.lora.inject import ADAPTER_NAME, peft_errors
from instep.lm.lora.loading import KEY_PREFIX, ROWS_SUFFIX, SavedAdapter
from instep.lm.lora.trainable_tokens import has_rows, layers_with_rows, read_rows, token_layers
from instep.model_source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource


@torch.no_grad()
def write_adapter(folder: Path, model: PreTrainedModel, source: ModelSource) -> None:
    """Write the model's adapter in peft's format.

    `source` is what the model was built from: the base, or an adapter that has now been trained further.
    """
    base = source.whole
    tensors = adapter_tensors(model, source)
    settings = model.peft_config[ADAPTER_NAME].to_dict() | {
        "base_model_name_or_path": base.location if base.revision else str(Path(base.location).resolve()),
        "revision": base.revision,
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
    }
    if model.get_output_embeddings() is None:
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": [*(settings.get("modules_to_save") or ()), "score"]}
    if layers := _layers_with_own_rows(model):
        settings["trainable_token_indices"] = {name: layer.row_ids.tolist() for name, layer in layers.items()}
    if model.config.get_text_config() is not model.config:
        settings |= _targets_in_full(model)

    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n")
    copies = {KEY_PREFIX + key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(copies, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


@torch.no_grad()
def adapter_tensors(model: PreTrainedModel, source: ModelSource) -> dict[str, Tensor]:
    """All that the adapter's file holds. The model may be on the meta device."""
    with peft_errors("Can't save the adapter"):
        tensors = get_peft_model_state_dict(model, adapter_name=ADAPTER_NAME, save_embedding_layers=False)
    tensors = _changed_frozen_layers(model, source) | tensors
    if model.get_output_embeddings() is None:
        tensors[HEAD] = model.get_parameter(HEAD)
    return tensors | {name + ROWS_SUFFIX: read_rows(layer) for name, layer in _layers_with_own_rows(model).items()}


def _targets_in_full(model: PreTrainedModel) -> dict[str, list[str]]:
    """The adapted layers of a multimodal model by their whole names, so that peft refuses a base of another class.

    AutoModelForCausalLM may load only the language model, whose layers have shorter names. Given `q_proj`, peft would
    adapt those, find no weights under their names, and return the untrained base.
    """
    modules, parameters = set(), set()
    for name, layer in model.named_modules():
        if isinstance(layer, ParamWrapper):
            parameters.add(f"{name.replace('.base_layer', '')}.{layer.parameter_name}")
        elif isinstance(layer, BaseTunerLayer):
            modules.add(name)
    return {"target_modules": sorted(modules)} | ({"target_parameters": sorted(parameters)} if parameters else {})


def _changed_frozen_layers(model: PreTrainedModel, source: ModelSource) -> dict[str, Tensor]:
    """The embedding and LM head weights that the base does not give, and trained rows do not make up for."""
    layers: Mapping[str, Any] = token_layers(model)
    has_grown = model.config.get_text_config().vocab_size != load_config(source).get_text_config().vocab_size
    saved_in_full = source.base and SavedAdapter.open(source).full_weights(model)
    if not saved_in_full and not (has_grown and not all(map(has_rows, layers.values()))):
        return {}
    weights = {}
    for name, layer in layers.items():
        if hasattr(layer, "base_layer"):
            name += ".base_layer"
        elif has_rows(layer):
            name += ".token_adapter.base_layer"
        weights[f"{name}.weight"] = layer.weight
    return weights


def _layers_with_own_rows(model: PreTrainedModel) -> Mapping[str, Any]:
    """The layers whose trained rows are saved. Where the LM head is tied to the embedding, peft ties their rows."""
    owners = {name.removesuffix(".row_changes") for name, _ in model.named_parameters()}
    return {name: layer for name, layer in layers_with_rows(model).items() if name in owners}

"""Write a model's adapter in peft's format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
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
    with peft_errors("Can't save the adapter"):
        tensors = get_peft_model_state_dict(model, adapter_name=ADAPTER_NAME, save_embedding_layers=False)
    tensors = _changed_frozen_layers(model, source) | tensors
    settings = model.peft_config[ADAPTER_NAME].to_dict() | {
        "base_model_name_or_path": base.location if base.revision else str(Path(base.location).resolve()),
        "revision": base.revision,
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
    }
    if model.get_output_embeddings() is None:
        tensors[HEAD] = model.get_parameter(HEAD)
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": [*(settings.get("modules_to_save") or ()), "score"]}
    if layers := _layers_with_own_rows(model):
        tensors |= {name + ROWS_SUFFIX: read_rows(layer) for name, layer in layers.items()}
        settings["trainable_token_indices"] = {name: layer.row_ids.tolist() for name, layer in layers.items()}

    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n")
    copies = {KEY_PREFIX + key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(copies, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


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

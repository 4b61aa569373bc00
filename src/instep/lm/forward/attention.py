"""The attention function that lets transformers' layers call the device's kernel for packed rows."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from instep.devices.ops.attention import Attention

PACKED = "instep_packed"
_SLIDING = "sliding_attention"
_PACKABLE_LAYERS = {"full_attention", "attention", _SLIDING}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed_attention(query, key, value, scale=scale, window=_window(module), soft_cap=softcap), None


AttentionInterface.register(PACKED, _attend)


def _window(module: Any) -> int | None:
    """The layer's sliding window, from the config: some models put it only in the mask, which `_attend` never gets."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != _SLIDING:
        return None
    return getattr(module.config, "sliding_window", None) or None


def unpackable_layers(model: PreTrainedModel) -> set[str]:
    """Kinds of layer that carry a state along the row, or that attend by a rule which the kernels don't have."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PACKABLE_LAYERS


def current_attention(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation

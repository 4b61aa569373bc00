"""The attention function that lets transformers' layers call the device's kernel for packed rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from instep.devices.ops.attention import Attention, Packing

PACKED = "instep_packed"
_SLIDING, _CHUNKED = "sliding_attention", "chunked_attention"
_PACKABLE_LAYERS = {"full_attention", "attention", _SLIDING, _CHUNKED}
_CHUNK_SIZE = "attention_chunk_size"
_SHORT_SPAN = 4


class ModelAttention(Protocol):
    """What a model is called with as `packed_attention`, beside its `position_ids` as `packed_positions`."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, chunk: int | None, **options: Any) -> Tensor:
        """`Attention`, under which a token sees only its own `chunk` of positions, if the layer has chunks."""


class RowAttention:
    """The `ModelAttention` for a packed row. To the device's kernel, each chunk is a sequence of its own."""

    def __init__(self, packing: Packing, kernel_for: Callable[[Packing], Attention]) -> None:
        self._packing, self._kernel_for = packing, kernel_for
        self._kernels: dict[int | None, Attention] = {None: kernel_for(packing)}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, chunk: int | None, **options: Any) -> Tensor:
        if chunk is not None and chunk not in self._kernels:
            self._kernels[chunk] = self._kernel_for(self._packing.chunked(chunk))
        return self._kernels[chunk](query, key, value, **options)


def packed_arguments(positions: Tensor, attention: ModelAttention) -> dict[str, Any]:
    """A model's keyword arguments for a packed row whose tokens are at these (1, tokens) positions."""
    return {"position_ids": positions, "packed_positions": positions, "packed_attention": attention}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: ModelAttention,
    packed_positions: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _at_own_temperature(module, query, packed_positions[0])
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed_attention(query, key, value, scale=scale, soft_cap=softcap, sinks=s_aux, **_reach(module)), None


AttentionInterface.register(PACKED, _attend)


def _reach(module: Any) -> dict[str, int | None]:
    """The layer's window and chunk, from the config: some models put them only in the mask, which is never made."""
    config = module.config
    kind = config.layer_types[module.layer_idx] if getattr(config, "layer_types", None) else _SLIDING
    return {
        "window": (getattr(config, "sliding_window", None) or None) if kind == _SLIDING else None,
        "chunk": config.attention_chunk_size if kind == _CHUNKED else None,
    }


def _at_own_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4's layers without RoPE scale a query by its place in the row. Scale it by its position instead."""
    places = torch.arange(len(positions), device=positions.device)
    wanted, given = ((each.float() + 1) / module.floor_scale for each in (positions, places))
    ratio = (1 + module.attn_scale * wanted.floor().log1p()) / (1 + module.attn_scale * given.floor().log1p())
    return (query * ratio[:, None]).to(query.dtype)


def spans(model: PreTrainedModel) -> list[tuple[Any, str, int]]:
    """The model's window, its chunk and the steps of Llama 4's temperature, each with its owner and its name there."""
    config = model.config.get_text_config()
    places = [(config, "sliding_window"), (config, _CHUNK_SIZE), *((each, "floor_scale") for each in model.modules())]
    return [(owner, name, length) for owner, name in places if (length := getattr(owner, name, None))]


@contextmanager
def short_spans(model: PreTrainedModel, *, chunk: int = _SHORT_SPAN) -> Iterator[None]:
    """Inside, the model's `spans` are short. Real ones are longer than a probe, and would go untested."""
    found = spans(model)
    try:
        for owner, name, length in found:
            setattr(owner, name, min(length, chunk if name == _CHUNK_SIZE else _SHORT_SPAN))
        yield
    finally:
        for owner, name, length in found:
            setattr(owner, name, length)


def unpackable_layers(model: PreTrainedModel) -> set[str]:
    """Kinds of layer that carry a state along the row, or that attend by a rule which the kernels don't have."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PACKABLE_LAYERS


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Give the model this attention function. A vision tower, whose patches are no packed row, keeps its own."""
    parts = model.config.sub_configs
    model.set_attn_implementation(
        dict.fromkeys({"", *parts} - {"vision_config"}, name) if "vision_config" in parts else name
    )


def current_attention(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation

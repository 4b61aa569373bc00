"""Runs an attention layer's own forward with the kernels' RoPE, and its queries, keys and values projected together.

They are computed before the forward, and the input carries each to its layer's call.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.devices.ops.layers import LayerKernels, plain_rope
from instep.devices.ops.projections import can_project, project
from instep.lm.hf.model_file import replacing
from instep.lm.lora.fused import projection_of

_ROPE = "apply_rotary_pos_emb"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_CARRIED = "_instep_projected"


class AttentionTransform:
    """The transform of one attention layer."""

    def __init__(self, kernels: LayerKernels, layer: nn.Module, *, fuses_rope: bool) -> None:
        self._kernels, self._fuses_rope = kernels, fuses_rope
        self._model_file = type(layer).forward.__module__
        self._together = [child for name, child in layer.named_children() if name in _PROJECTIONS]
        """Emptied for good if the forward leaves a result unused, which shows while the model loads."""

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if not (self._kernels.fuses_projections() and (projected := self._project(x))):
            return self._with_rope(forward, args, kwargs)
        vars(x)[_CARRIED] = projected
        try:
            result = self._with_rope(forward, args, kwargs)
        finally:
            del vars(x)[_CARRIED]
        if projected:
            self._together = []
        return result

    def _project(self, x: Any) -> dict[nn.Module, Tensor]:
        if not (len(self._together) > 1 and isinstance(x, Tensor)):
            return {}
        if any(getattr(layer, "in_features", None) != x.shape[-1] for layer in self._together):
            return {}
        projections = [found for layer in self._together if (found := projection_of(layer)) is not None]
        if len(projections) < len(self._together) or not can_project(x, *projections):
            return {}
        return dict(zip(self._together, project(self._kernels, x, *projections), strict=True))

    def _with_rope(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._fuses_rope:
            return forward(*args, **kwargs)
        own_rope = getattr(sys.modules[self._model_file], _ROPE)
        with replacing(self._model_file, {_ROPE: partial(_rope, self._kernels, own_rope)}):
            return forward(*args, **kwargs)


def carried_output(x: Tensor, layer: nn.Module) -> Tensor | None:
    """The layer's output for x, if it has been computed together with others."""
    return carried.pop(layer, None) if (carried := getattr(x, _CARRIED, None)) else None


def _rope(kernels: LayerKernels, own_rope: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """RoPE of (query, key, cosines, sines)."""
    return (kernels.rotate_both(*args) if len(args) == 4 and not kwargs else None) or own_rope(*args, **kwargs)


def has_usual_rope(model_file: str) -> bool:
    """Whether the file's RoPE is the one that the kernels compute. Some pair neighbouring elements instead."""
    numbers = torch.arange(6 * 3 * 64, dtype=torch.float32).sin().view(1, 6, 3, 64)
    query, key, cosines, sines = numbers[:, :2], numbers[:, 2:4], numbers[:, 4], numbers[:, 5]
    with suppress(Exception):  # the file may have none, or one that takes other arguments
        own = getattr(sys.modules[model_file], _ROPE)(query, key, cosines, sines)
        pairs = zip((query, key), own, strict=True)
        return all(torch.allclose(plain_rope(x, cosines, sines), rotated, atol=1e-6) for x, rotated in pairs)
    return False

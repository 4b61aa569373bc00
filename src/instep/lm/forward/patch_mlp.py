"""Runs a gated MLP (SwiGLU, GeGLU) as one autograd function, with any LoRA adapters on its layers."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from instep.devices.ops.layers import ACTIVATIONS, Activation, LayerKernels
from instep.devices.ops.projections import can_project, gated_mlp
from instep.engine.blocks import Transform
from instep.lm.lora.fused import projection_of

_LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"))
# Unlike functions, so that a trial shows which layer is used where.
_STAND_INS: dict[str, Callable[[Tensor], Tensor]] = {
    "gate_proj": torch.neg,
    "up_proj": partial(torch.roll, shifts=7),
    "gate_up_proj": lambda x: torch.cat([-x, x.roll(7)], -1),
    "down_proj": torch.fliplr,
}


def mlp_transform(kernels: LayerKernels, layer: nn.Module) -> Transform | None:
    """The fused forward of a layer that is found to be a gated MLP."""
    children = dict(layer.named_children())
    for names in _LAYOUTS:
        if children.keys() >= set(names) and (activation := _activation(layer, names)):
            # As wide at the end as at the start, which not every MLP is.
            sizes = getattr(children[names[0]], "in_features", 0), getattr(children[names[-1]], "out_features", None)
            return partial(_mlp, kernels, layer, names, activation) if sizes[0] == sizes[1] else None
    return None


def _activation(layer: Any, names: tuple[str, ...]) -> Activation | None:
    """The activation with which the layer's forward is down(activation(gate(x)) * up(x)), found by trial."""
    sizes = torch.logspace(-2, 3, 50)  # large too, so that a clamp shows
    x = torch.cat([sizes, -sizes])[None]
    parts = vars(layer) | dict(layer.named_children()) | {name: _STAND_INS[name] for name in names}
    with suppress(Exception):  # it may need more of itself, or more arguments
        output = type(layer).forward(SimpleNamespace(**parts), x)
        for name, activation in ACTIVATIONS.items():
            if torch.allclose(output, (activation(-x) * x.roll(7)).fliplr(), rtol=1e-5, atol=1e-6):
                return name
    return None


def _mlp(
    kernels: LayerKernels,
    layer: nn.Module,
    names: tuple[str, ...],
    activation: Activation,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    # In training mode it may have dropout.
    if kernels.fuses_projections() and len(args) == 1 and not kwargs and not layer.training:
        projections = [found for name in names if (found := projection_of(getattr(layer, name))) is not None]
        if len(projections) == len(names) and can_project(args[0], *projections):
            return gated_mlp(kernels, args[0], projections, activation)
    return forward(*args, **kwargs)

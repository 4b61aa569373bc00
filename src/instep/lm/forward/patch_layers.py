"""Let the layers that most models share run on the device's kernels. Classes, parameters and hooks stay as they are.

A layer gets a `forward` of its own, which reads the weights on each call, so they may be cast, sharded or swapped.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.ops.layers import LayerKernels

_ROTARY = "apply_rotary_pos_emb"


class _Fused(partial[Any]):
    """Marks a `forward` that was set here."""


def fuse(model: PreTrainedModel, kernels: LayerKernels) -> None:
    """Each layer that is recognised is tried or read here. The probe then checks the whole model."""
    if not kernels.fuses:
        return
    head, rotating = model.get_output_embeddings(), cache(partial(_with_fused_rotary, kernels))

    def faster(module: nn.Module) -> _Fused | None:
        if type(module) is nn.Linear:
            return _Fused(_linear, kernels, module, module is head)
        if settings := _norm_settings(module):
            return _Fused(_norm, kernels, module, *settings)
        return _Fused(own, module) if (own := rotating(type(module).forward)) else None

    for module in model.modules():
        if "forward" not in vars(module) and (forward := faster(module)):
            module.forward = forward


def unfuse(model: nn.Module) -> None:
    for module in filter(is_fused, model.modules()):
        del module.forward


def is_fused(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _Fused)


def _linear(kernels: LayerKernels, layer: nn.Linear, is_head: bool, input: Tensor) -> Tensor:
    """The kernel's logits stay in fp32, as in training, so that a sampled token has the probability that it sees."""
    return kernels.linear(input, layer.weight, layer.bias, wide=is_head)


def _norm(kernels: LayerKernels, layer: Any, epsilon: float, offset: int, *args: Tensor, **kwargs: Tensor) -> Tensor:
    found = None if kwargs else kernels.rms_norm(args[0], layer.weight, epsilon, offset)
    return type(layer).forward(layer, *args, **kwargs) if found is None else found


def _norm_settings(module: nn.Module) -> tuple[float, int] | None:
    """Its epsilon and offset: some models scale by the weight, and some by 1 + weight."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.dim() == 1 and epsilon):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    trial = torch.arange(len(weight), dtype=torch.float32)[None, None].sin() / 300  # small, so that epsilon shows
    with suppress(Exception):  # it may need its input in the weight's dtype
        found, normal = module.forward(trial), F.rms_norm(trial, weight.shape, eps=epsilon)
        for offset in (0, 1):
            if torch.allclose(found, normal * (weight.float() + offset), rtol=1e-5, atol=1e-7):
                return epsilon, offset
    return None


def _with_fused_rotary(kernels: LayerKernels, forward: Any) -> Callable[..., Any] | None:
    """The rotary embedding is no layer, but a function that each model's file defines and calls by one name.

    So this is a copy of `forward` that finds another function under that name. Other models are not affected.
    """
    inner = inspect.unwrap(forward)
    if not (isinstance(inner, FunctionType) and _ROTARY in inner.__code__.co_names):
        return None
    own = inner.__globals__.get(_ROTARY)
    numbers = torch.arange(6 * 3 * 64, dtype=torch.float32).sin().view(1, 6, 3, 64)
    trial, fused = (numbers[:, :2], numbers[:, 2:4], numbers[:, 4], numbers[:, 5]), partial(_rotary, kernels, own)
    with suppress(Exception):  # it may take other arguments; and some pair neighbouring elements instead
        if own and all(torch.allclose(a, b, atol=1e-6) for a, b in zip(fused(*trial), own(*trial), strict=True)):
            return _seeing(forward, {_ROTARY: fused})
    return None


def _seeing(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy that has other values for some global names. Its decorators are copied too, and call the copy."""
    own, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_seeing(wrapped, names)) if c.cell_contents is wrapped else c for c in cells)
    copy = FunctionType(function.__code__, own if wrapped else own | names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotary(kernels: LayerKernels, own: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        query, key = kernels.rotate(args[0], *args[2:]), kernels.rotate(args[1], *args[2:])
        if query is not None and key is not None:
            return query, key
    return own(*args, **kwargs)

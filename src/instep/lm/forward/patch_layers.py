"""Runs a model's linear layers, RMS norms and RoPE on the device's kernels.

Each such layer gets a transform of its `forward`, so classes, parameters and hooks stay as they are. The weights are
read on every call, so they may be cast, sharded or swapped.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.ops.layers import LayerKernels
from instep.engine.blocks import Stage, add_transform, remove_transform

_ROPE = "apply_rotary_pos_emb"
_ROPE_LOCK = threading.RLock()


def fuse(model: PreTrainedModel, kernels: LayerKernels) -> None:
    """Give the kernels each layer that they are found to reproduce. The probe then checks the whole model."""
    if not kernels.fuses:
        return
    lm_head = model.get_output_embeddings()
    has_usual_rope = cache(partial(_has_usual_rope, kernels))
    for layer in model.modules():
        if "forward" in vars(layer):  # it has been replaced, and may do anything
            continue
        model_file = type(layer).forward.__module__
        if type(layer) is nn.Linear:
            add_transform(layer, Stage.KERNELS, partial(_linear, kernels, layer, layer is lm_head))
        elif settings := _norm_settings(layer):
            add_transform(layer, Stage.KERNELS, partial(_rms_norm, kernels, layer, *settings))
        elif "Attention" in type(layer).__name__ and has_usual_rope(model_file):
            add_transform(layer, Stage.KERNELS, partial(_attention, kernels, model_file))


def unfuse(model: nn.Module) -> None:
    for layer in model.modules():
        remove_transform(layer, Stage.KERNELS)


def _linear(kernels: LayerKernels, layer: nn.Linear, is_lm_head: bool, _: Callable[..., Any], input: Tensor) -> Tensor:
    """A linear layer. Logits stay in fp32, as in training, so that sampling and training see the same probabilities."""
    return kernels.linear(input, layer.weight, layer.bias, in_fp32=is_lm_head)


def _rms_norm(
    kernels: LayerKernels,
    layer: Any,
    epsilon: float,
    offset: int,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    output = None if kwargs else kernels.rms_norm(args[0], layer.weight, epsilon, offset)
    return forward(*args, **kwargs) if output is None else output


def _norm_settings(layer: nn.Module) -> tuple[float, int] | None:
    """The epsilon and offset of an RMS norm, found by trial: some models scale by weight, and some by 1 + weight."""
    weight = getattr(layer, "weight", None)
    epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not (type(layer).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.dim() == 1 and epsilon):
        return None
    if len(inspect.signature(layer.forward).parameters) != 1:
        return None
    trial = torch.arange(len(weight), dtype=torch.float32)[None, None].sin() / 300  # small, so that epsilon shows
    with suppress(Exception):  # it may need its input in the weight's dtype
        output, normalized = layer.forward(trial), F.rms_norm(trial, weight.shape, eps=epsilon)
        for offset in (0, 1):
            if torch.allclose(output, normalized * (weight.float() + offset), rtol=1e-5, atol=1e-7):
                return epsilon, offset
    return None


def _attention(
    kernels: LayerKernels, model_file: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """An attention layer's own forward, with the kernel's RoPE.

    RoPE is no layer, but a function that each of transformers' model files defines under one name. So that function is
    replaced for the length of this call. The lock keeps two threads from restoring each other's replacement.
    """
    module = sys.modules[model_file]
    with _ROPE_LOCK:
        own_rope = getattr(module, _ROPE)
        try:
            setattr(module, _ROPE, partial(_rope, kernels, own_rope, threading.get_ident()))
            return forward(*args, **kwargs)
        finally:
            setattr(module, _ROPE, own_rope)


def _rope(kernels: LayerKernels, own_rope: Callable[..., Any], thread: int, *args: Any, **kwargs: Any) -> Any:
    """RoPE of (query, key, cosines, sines). A call from another thread is another model's, and gets `own_rope`."""
    if threading.get_ident() == thread and len(args) == 4 and not kwargs:
        query, key = kernels.rotate(args[0], *args[2:]), kernels.rotate(args[1], *args[2:])
        if query is not None and key is not None:
            return query, key
    return own_rope(*args, **kwargs)


def _has_usual_rope(kernels: LayerKernels, model_file: str) -> bool:
    """Whether the file's RoPE gives the kernel's numbers. Some pair neighbouring elements instead."""
    numbers = torch.arange(6 * 3 * 64, dtype=torch.float32).sin().view(1, 6, 3, 64)
    trial = numbers[:, :2], numbers[:, 2:4], numbers[:, 4], numbers[:, 5]
    with suppress(Exception):  # the file may have none, or one that takes other arguments
        own_rope = getattr(sys.modules[model_file], _ROPE)
        fused = _rope(kernels, own_rope, threading.get_ident(), *trial)
        return all(torch.allclose(a, b, atol=1e-6) for a, b in zip(fused, own_rope(*trial), strict=True))
    return False

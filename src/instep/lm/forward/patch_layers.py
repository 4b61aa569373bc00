"""Runs a model's linear layers, LoRA adapters, MLPs, experts, RMS norms and RoPE on the device's kernels.

Each such layer gets a transform of its `forward`, so classes, parameters and hooks stay as they are. The weights are
read on every call, so they may be cast, sharded or swapped.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.projections import can_project, project
from instep.engine.blocks import Stage, Transform, add_transform, remove_transform
from instep.lm.experts.grouped import group_experts
from instep.lm.forward.patch_attention import AttentionTransform, carried_output, has_usual_rope
from instep.lm.forward.patch_mlp import mlp_transform
from instep.lm.forward.patch_norms import block_transform, norm_transform
from instep.lm.lora.fused import adapted_projection, is_lora_linear


def fuse(model: PreTrainedModel, kernels: LayerKernels) -> bool:
    """Give the kernels each layer that they are found to reproduce. If any, the probe must check the whole model."""
    if kernels.fuses:
        _fuse_layers(model, kernels)
    return group_experts(model, kernels) or kernels.fuses


def _fuse_layers(model: PreTrainedModel, kernels: LayerKernels) -> None:
    lm_head = model.get_output_embeddings()
    fuses_rope = cache(has_usual_rope)
    replaced = {layer for layer in model.modules() if "forward" in vars(layer)}  # these may do anything

    def transform_of(layer: nn.Module) -> Transform | None:
        if "Attention" in type(layer).__name__:
            return AttentionTransform(kernels, layer, fuses_rope=fuses_rope(type(layer).forward.__module__))
        if not replaced.isdisjoint(layer.modules()):  # the others don't call the layers inside them
            return None
        if type(layer) is nn.Linear:
            return partial(_linear, kernels, layer, layer is lm_head)
        if type(layer) is nn.Embedding and not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
            return partial(_embedding, kernels, layer)
        if is_lora_linear(layer):
            return partial(_lora, kernels, layer)
        return norm_transform(kernels, layer) or mlp_transform(kernels, layer) or block_transform(kernels, layer)

    for layer in model.modules():
        if layer not in replaced and (transform := transform_of(layer)):
            add_transform(layer, Stage.KERNELS, transform)


def unfuse(model: nn.Module) -> None:
    for layer in model.modules():
        remove_transform(layer, Stage.KERNELS)


def _linear(kernels: LayerKernels, layer: nn.Linear, is_lm_head: bool, _: Callable[..., Any], input: Tensor) -> Tensor:
    """A linear layer. Logits stay in fp32, as in training, so that sampling and training see the same probabilities."""
    if (output := carried_output(input, layer)) is not None:
        return output
    return kernels.linear(input, layer.weight, layer.bias, in_fp32=is_lm_head)


def _embedding(kernels: LayerKernels, layer: nn.Embedding, forward: Callable[..., Any], input: Tensor) -> Tensor:
    output = kernels.embed(input, layer.weight, layer.padding_idx)
    return forward(input) if output is None else output


def _lora(
    kernels: LayerKernels, layer: nn.Module, forward: Callable[..., Any], /, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if not (args or kwargs) and (output := carried_output(x, layer)) is not None:
        return output
    projection = adapted_projection(layer) if kernels.fuses_projections() and not (args or kwargs) else None
    if projection is None or not can_project(x, projection):
        return forward(x, *args, **kwargs)
    return project(kernels, x, projection)[0]

"""A linear layer with its LoRA adapter, read as the tensors that the device's fused matmuls take.

peft's forward makes the base's product and the adapter's, scales one and adds them: three passes over the output more.
"""

from typing import Any

from torch import nn

from instep.devices.ops.projections import Projection
from instep.lm.hf.nf4 import Nf4Linear


def is_lora_linear(layer: nn.Module) -> bool:
    """Whether it is peft's wrapper of a linear layer. It goes by name, so that a run without adapters needs no peft."""
    return (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")


def projection_of(layer: Any) -> Projection | None:
    """What calling the layer computes now, or None if that may be more than a projection."""
    if _has_hooks(layer):
        return None
    if type(layer) is nn.Linear:
        return Projection(layer.weight, layer.bias)
    if type(layer) is Nf4Linear:
        return Projection(None, layer.bias, dequantize=layer.dequantize)
    return adapted_projection(layer) if is_lora_linear(layer) else None


def adapted_projection(layer: Any) -> Projection | None:
    """What the forward of peft's wrapper computes now. Dropout, DoRA and the like are left to that forward."""
    names, base = layer.active_adapters, projection_of(layer.base_layer)
    if base is None or len(names) != 1 or layer.disable_adapters or layer.merged or layer.lora_variant:
        return None
    name = names[0]
    if name not in layer.scaling:
        return None
    lora_a, lora_b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    drops = dropout.training and not isinstance(dropout, nn.Identity)
    if drops or lora_b.bias is not None or _has_hooks(lora_a) or _has_hooks(lora_b):
        return None
    return Projection(base.weight, base.bias, lora_a.weight, lora_b.weight, layer.scaling[name], base.dequantize)


def _has_hooks(layer: nn.Module) -> bool:
    """Whether it has hooks, which run only if the layer itself is called. torch has no public way to ask."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)

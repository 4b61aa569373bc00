"""Runs RMS norms on the device's kernels, and a block's norms together with the residual adds beside them.

A block's own forward still runs, and says `residual + branch` and `norm(residual)` as it likes. The kernel computes the
norm early, along with the residual, which carries it to the norm's call. A block that does otherwise only wastes it.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from instep.devices.ops.layers import LayerKernels
from instep.engine.blocks import Stage, Transform, has_transform

_CARRIED = "_instep_normalized"
_FIRST_NORM = "input_layernorm"
_SECOND_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm")
"""The first of these that a block has is the norm after its attention's residual add."""


class _Norm(NamedTuple):
    layer: Any
    epsilon: float
    offset: int


def norm_transform(kernels: LayerKernels, layer: nn.Module) -> Transform | None:
    """The fused forward of a layer that is found to be an RMS norm."""
    norm = _as_norm(layer)
    return None if norm is None else partial(_normalize, kernels, norm)


def block_transform(kernels: LayerKernels, layer: nn.Module) -> Transform | None:
    """The forward of a pre-norm block, with its residual stream passing through its norms' kernels."""
    if not (kernels.adds_residuals and hasattr(layer, _FIRST_NORM)):
        return None
    first = _as_norm(getattr(layer, _FIRST_NORM))
    second = next((_as_norm(getattr(layer, name)) for name in _SECOND_NORMS if hasattr(layer, name)), None)
    return None if first is None or second is None else partial(_block, kernels, first, second)


def _as_norm(layer: nn.Module) -> _Norm | None:
    """An RMS norm's epsilon and offset, found by trial: some models scale by weight, and some by 1 + weight."""
    weight = getattr(layer, "weight", None) if type(layer).__name__.endswith("RMSNorm") else None
    epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not (isinstance(weight, Tensor) and weight.dim() == 1 and epsilon):
        return None
    if len(inspect.signature(layer.forward).parameters) != 1:
        return None
    trial = torch.arange(len(weight), dtype=torch.float32)[None, None].sin() / 300  # small, so that epsilon shows
    with suppress(Exception):  # it may need its input in the weight's dtype
        output, normalized = layer.forward(trial.to(weight.device)).cpu(), F.rms_norm(trial, weight.shape, eps=epsilon)
        for offset in (0, 1):
            if torch.allclose(output, normalized * (weight.cpu().float() + offset), rtol=1e-5, atol=1e-7):
                return _Norm(layer, epsilon, offset)
    return None


def _normalize(kernels: LayerKernels, norm: _Norm, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs:
        return forward(*args, **kwargs)
    owner, output = vars(args[0]).pop(_CARRIED, (None, None))
    if owner is not norm.layer:
        output = kernels.rms_norm(args[0], norm.layer.weight, norm.epsilon, norm.offset)
    return forward(*args) if output is None else output


class _Residual(Tensor):
    """A block's input. The first tensor that is added to it goes through the kernel of the block's second norm."""

    __torch_function__ = nn.Parameter.__torch_function__  # as for a parameter, all results are plain tensors
    pending: tuple[LayerKernels, _Norm] | None = None

    def __add__(self, branch: Any) -> Tensor:
        pending, self.pending = self.pending, None
        if pending is not None and isinstance(branch, Tensor):
            kernels, norm = pending
            if both := kernels.add_rms_norm(self, branch, norm.layer.weight, norm.epsilon, norm.offset):
                normalized, total = both
                vars(total)[_CARRIED] = norm.layer, normalized
                return total
        return super().__add__(branch)


def _block(
    kernels: LayerKernels, first: _Norm, second: _Norm, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The add at a block's end stays its own: the next block's weights may not be gathered yet."""
    is_usual = args and isinstance(args[0], Tensor) and args[0].dim() == 3
    # A norm that runs in tiles would never be given the residual itself.
    if not is_usual or has_transform(first.layer, Stage.TILES):
        return forward(*args, **kwargs)
    both = kernels.add_rms_norm(args[0], None, first.layer.weight, first.epsilon, first.offset)
    if both is None:
        return forward(*args, **kwargs)
    residual = both[1].as_subclass(_Residual)
    residual.pending = kernels, second
    vars(residual)[_CARRIED] = first.layer, both[0]
    del both  # or the norm's output would last to the block's end
    return forward(residual, *args[1:], **kwargs)

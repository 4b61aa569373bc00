"""Hands the convolutions and scans of a model's recurrent layers to the `Recurrence` that it is called with.

transformers' hybrids do all their mixing along the row in a few functions, which each model file defines under the
same names. Those are replaced while a block runs, so the projections, gates and norms stay the model's own.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from instep.engine.blocks import Stage, add_transform, has_transform, remove_transform
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.model_file import replacing
from instep.lm.recurrent.row import RECURRENCE, Recurrence
from instep.lm.recurrent.scan import Scan

_CONVOLUTION = "causal_conv1d_fn"


def mixers(module: nn.Module) -> list[nn.Module]:
    """The recurrent layers within a module. Every kind holds a short convolution."""
    return [
        layer
        for layer in module.modules()
        if any(isinstance(child, nn.Conv1d) for child in layer.children())
        and hasattr(sys.modules[type(layer).__module__], _CONVOLUTION)
    ]


def take_recurrence(model: PreTrainedModel, *, on: bool) -> None:
    """Let the blocks with recurrent layers take a `Recurrence`. Called without one, they are as they were.

    The transform is on the block, since some blocks pass no keyword arguments on to such a layer.
    """
    for block in repeated_blocks(model):
        if not on:
            remove_transform(block, Stage.RECURRENCE)
        elif found := mixers(block):
            add_transform(block, Stage.RECURRENCE, partial(_block, type(found[0]).__module__))


def takes_recurrence(model: PreTrainedModel) -> bool:
    return any(has_transform(block, Stage.RECURRENCE) for block in repeated_blocks(model))


def _block(model_file: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (recurrence := kwargs.pop(RECURRENCE, None)) is None:
        return forward(*args, **kwargs)
    with replacing(model_file, {name: partial(function, recurrence) for name, function in _FUNCTIONS.items()}):
        return forward(*args, **kwargs)


# These have the parameters of the functions that they replace. A batch is one row, and there is no cache.


def _convolve(
    recurrence: Recurrence,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    taps = weight.T.contiguous()
    if dilation > 1:
        taps = F.pad(taps[:, None], (0, 0, dilation - 1, 0)).flatten(0, 1)[dilation - 1 :]
    output = recurrence.convolve(hidden_states.squeeze(0).T.to(weight.dtype), taps)
    if bias is not None:
        output = output + bias
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.to(hidden_states.dtype).T[None]


def _delta_rule(
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    log_decay = g if g.dim() == key.dim() else g[..., None]
    query, key, value, log_decay, beta = (each.squeeze(0) for each in (query, key, value, log_decay, beta))
    scan = Scan(query, key, value, log_decay, beta, True, key.shape[-1] ** -0.5, use_qk_l2norm_in_kernel)
    return recurrence.scan(scan)[None], None


def _mamba2(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **_: Any,
) -> Tensor:
    x, dt, key, query = (each.squeeze(0) for each in (hidden_states, dt.float(), B, C))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    # Falcon-H1's multipliers widen these to fp32, though they leave its convolution in the weights' precision.
    dtype = D.dtype if D is not None and D.itemsize < x.itemsize else x.dtype
    output = recurrence.scan(Scan(query.to(dtype), key.to(dtype), x.to(dtype), (dt * A)[..., None], dt, delta=False))
    return (output if D is None else output + D[:, None] * x).to(x.dtype)[None]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    _CONVOLUTION: _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}

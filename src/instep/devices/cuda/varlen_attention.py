"""Attention over a whole packed row in one call of torch's variable-length flash kernel."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from instep.devices.ops.attention import Attention, Packing, SegmentAttention, Send
from instep.devices.trial import passes_trial, relative_error
from instep.notices import notice

_MAX_HEAD_DIM = 256


class VarlenAttention:
    """The variable-length flash kernel as an `Attention`.

    It aligns a segment's queries with the end of its keys, so a shared prompt only needs gathering.
    """

    def __init__(self, packing: Packing, send: Send, fallback: Attention) -> None:
        lengths = (packing.lengths, [len(context) for context in packing.contexts])
        self._bounds = [send(torch.tensor([0, *each]).cumsum(0, dtype=torch.int32)) for each in lengths]
        self._longest = [int(max(each)) for each in lengths]
        self._gather = send(torch.from_numpy(np.concatenate(packing.contexts))) if packing.shares_tokens else None
        self._fallback = fallback

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, soft_cap: float | None
    ) -> Tensor:
        head_dim = query.shape[-1]
        dtype = value.dtype  # Under autocast, RoPE leaves queries and keys in fp32.
        if dtype not in (torch.bfloat16, torch.float16):
            return self._fallback(query, key, value, scale=scale, window=window, soft_cap=soft_cap)
        if soft_cap is not None or head_dim % 8 or head_dim > _MAX_HEAD_DIM or value.shape[-1] != head_dim:
            _note_unfit()
            return self._fallback(query, key, value, scale=scale, window=window, soft_cap=soft_cap)

        query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
        if self._gather is not None:
            key, value = key.index_select(0, self._gather), value.index_select(0, self._gather)
        options = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
        if _takes_grouped_heads():
            options["enable_gqa"] = key.shape[1] != query.shape[1]
        else:
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        kernel: Callable[..., Any] = varlen.varlen_attn
        return kernel(query, key, value, *self._bounds, *self._longest, **options)[None]


@cache
def _takes_grouped_heads() -> bool:
    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


@cache
def _note_unfit() -> None:
    notice("This model's soft cap or head dim is beyond the flash kernel, so attention runs a segment at a time.")


@cache
def varlen_works(device: torch.device) -> bool:
    """Try the kernel once, forward and backward. Whether it runs depends on the chip, the build and the version."""
    return passes_trial(
        "variable-length attention",
        device,
        lambda: max(_error(device, window) for window in (None, 5)),
        limit=0.02,
        instead="it runs a segment at a time",
    )


def _error(device: torch.device, window: int | None) -> float:
    """The kernel's relative error on a prompt, two answers that share it and a row of its own, with grouped heads."""
    contexts = (np.r_[0:9], np.r_[0:16], np.r_[0:9, 16:20], np.r_[20:32])
    packing = Packing((9, 7, 4, 12), contexts)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, heads, 32, 32, generator=generator) for heads in (4, 2, 2)]
    reference = SegmentAttention(packing, torch.device("cpu"))

    def run(kernel: Attention, where: torch.device, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(where, dtype, copy=True).requires_grad_() for tensor in inputs]
        output = kernel(*leaves, scale=0.25, window=window, soft_cap=None)
        return [output, *torch.autograd.grad(output.square().sum(), leaves)]

    expected = run(reference, torch.device("cpu"), torch.float32)
    actual = run(VarlenAttention(packing, lambda tensor: tensor.to(device), reference), device, torch.float16)
    return relative_error(actual, expected)

"""The variable-length kernels of FlashAttention 2, 3 and 4 and of torch, each as a `FlashKernel`.

Every use of their private names is here. Their public functions would keep gathered keys for backward, and could take
no sinks. Each backward is asked for its deterministic form.
"""

from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import Packing, Send
from instep.devices.ops.flash_attention import Heads, Scoring


class _Varlen:
    """A kernel that wants each segment's keys side by side, and aligns the segment's queries with their end.

    Shared prefixes are gathered for the length of a pass. Merging two calls by their log-sum-exp would instead move
    the queries, the outputs and their gradients, which have several times as many heads.
    """

    def __init__(self, packing: Packing, send: Send) -> None:
        lengths = packing.lengths, [len(context) for context in packing.contexts]
        self._bounds = [send(torch.tensor([0, *each]).cumsum(0, dtype=torch.int32)) for each in lengths]
        self._longest = [int(max(each)) for each in lengths]
        self._gather: Tensor | None = None
        if packing.shares_tokens:
            gather = np.concatenate(packing.contexts)
            counts = np.bincount(gather)
            indices = gather, np.argsort(gather, kind="stable"), np.cumsum(counts) - counts
            self._gather, self._copies, self._first_copies = (send(torch.from_numpy(each)) for each in indices)

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, log_sums, *_ = self._forward(self._gathered(heads), scoring)
        return out, log_sums

    def backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Heads:
        by_query, by_key, by_value = self._backward(upstream, self._gathered(heads), out, log_sums, scoring)[:3]
        return Heads(by_query, self._summed(by_key), self._summed(by_value))

    def _gathered(self, heads: Heads) -> Heads:
        if self._gather is None:
            return heads
        return Heads(heads.query, heads.key.index_select(0, self._gather), heads.value.index_select(0, self._gather))

    def _summed(self, gradient: Tensor) -> Tensor:
        """Add up each token's copies, in fp32 and in a fixed order. `index_add_` would do neither."""
        if self._gather is None:
            return gradient
        sums = F.embedding_bag(self._copies, gradient.flatten(1), self._first_copies, mode="sum")
        return sums.unflatten(1, gradient.shape[1:])

    def _forward(self, heads: Heads, scoring: Scoring) -> Any:
        raise NotImplementedError

    def _backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Any:
        raise NotImplementedError

    def _layout(self) -> dict[str, Any]:
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        return dict(zip(names, [*self._bounds, *self._longest], strict=True))


class FlashAttention2(_Varlen):
    """The package flash-attn, from version 2.7."""

    module = "flash_attn.flash_attn_interface"

    def _forward(self, heads: Heads, scoring: Scoring) -> Any:
        options = self._layout() | _options(scoring) | {"window_size": _window(scoring, -1)}
        return import_module(self.module).flash_attn_varlen_func(*heads, **options, return_attn_probs=True)

    def _backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Any:
        gradients = [tensor.new_empty(tensor.shape) for tensor in heads]
        options = self._layout() | _options(scoring) | _window_sides(scoring, -1)
        import_module(self.module)._flash_attn_varlen_backward(
            upstream, *heads, out, log_sums, *gradients, **options, dropout_p=0.0, alibi_slopes=None, deterministic=True
        )
        return gradients


class FlashAttention3(FlashAttention2):
    """The kernels for Hopper."""

    module = "flash_attn_interface"

    def _backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Any:
        gradients = [tensor.new_empty(tensor.shape) for tensor in heads]
        layout = *self._bounds, None, None, *self._longest
        options = scoring.scale, True, *_window(scoring, -1), scoring.soft_cap or 0.0
        import_module(self.module)._flash_attn_backward(
            upstream, *heads, out, log_sums, *layout, *gradients, *options, deterministic=True
        )
        return gradients


class FlashAttention4(_Varlen):
    """The kernels for Hopper and Blackwell, which are compiled when first used."""

    module = "flash_attn.cute.interface"

    def _forward(self, heads: Heads, scoring: Scoring) -> Any:
        options = self._layout() | _options(scoring) | {"window_size": _window(scoring, None)}
        return import_module(self.module).flash_attn_varlen_func(*heads, **options, return_lse=True)

    def _backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Any:
        options = self._layout() | _options(scoring) | _window_sides(scoring, None)
        return import_module(self.module)._flash_attn_bwd(
            *heads, out, upstream, log_sums, **options, deterministic=True
        )


class TorchVarlen(_Varlen):
    """torch's own copy of FlashAttention 2, called as `varlen_attn` calls it. It has no soft cap."""

    def _forward(self, heads: Heads, scoring: Scoring) -> Any:
        layout = *self._bounds, *self._longest, 0.0, scoring.window is None
        return torch.ops.aten._flash_attention_forward(*heads, *layout, False, **self._keywords(scoring))

    def _backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Any:
        layout = *self._bounds, *self._longest, 0.0, scoring.window is None
        no_dropout = out.new_zeros(2, dtype=torch.uint64), out.new_empty(0, dtype=torch.float32)
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")  # the only way to ask this kernel for a fixed order of sums
        try:
            return torch.ops.aten._flash_attention_backward(
                upstream, *heads, out, log_sums, *layout, *no_dropout, **self._keywords(scoring)
            )
        finally:
            torch.set_deterministic_debug_mode(before)

    def _keywords(self, scoring: Scoring) -> dict[str, Any]:
        return {"scale": scoring.scale, "window_size_left": _window(scoring, -1)[0], "window_size_right": 0}


def _options(scoring: Scoring) -> dict[str, Any]:
    return {"softmax_scale": scoring.scale, "causal": True, "softcap": scoring.soft_cap or 0.0}


def _window(scoring: Scoring, unlimited: int | None) -> tuple[int | None, int | None]:
    return (unlimited, unlimited) if scoring.window is None else (scoring.window - 1, 0)


def _window_sides(scoring: Scoring, unlimited: int | None) -> dict[str, int | None]:
    return dict(zip(("window_size_left", "window_size_right"), _window(scoring, unlimited), strict=True))

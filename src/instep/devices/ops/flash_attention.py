"""Flash attention as a pair of passes, between which only the output and the log-sum-exp of the scores are kept.

A kernel supplies the passes. Autograd and attention sinks are added here, for all kernels alike.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query and a key into a score. See `Attention`."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None


class Heads(NamedTuple):
    """A row's queries, keys and values, or their gradients. Each is (tokens, heads, head_dim), dense in the last."""

    query: Tensor
    key: Tensor
    value: Tensor


class FlashKernel(Protocol):
    """The two passes for one packed row. Neither keeps anything, and neither is recorded by autograd."""

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output (tokens, heads, value_dim), and the scores' log-sum-exp (heads, tokens) in fp32."""

    def backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Heads:
        """The gradients. `out` and `log_sums` may include scores that the kernel never saw, such as sinks."""


def flash_attention(
    kernel: FlashKernel, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    """`Attention` through this kernel, in the values' dtype: under autocast, RoPE leaves queries and keys in fp32."""
    heads = [tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    heads = [tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in heads]
    return _Flash.apply(kernel, scoring, sinks, *heads)[None]


def add_sinks(out: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Change a forward pass's results in place, to those of a softmax that also has each head's sink."""
    scores = sinks.float()[:, None]
    out.mul_(torch.sigmoid(log_sums - scores).T[:, :, None])
    log_sums.copy_(torch.logaddexp(log_sums, scores))


def sinks_gradient(upstream: Tensor, out: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """The gradient of the sinks, from the results that `add_sinks` left."""
    weights = (sinks.float()[:, None] - log_sums).exp()
    return -(weights * (upstream * out).sum(2, dtype=torch.float32).T).sum(1).to(sinks.dtype)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: FlashKernel, scoring: Scoring, sinks: Tensor | None, *heads: Tensor) -> Tensor:
        with torch.autocast(heads[0].device.type, enabled=False):
            out, log_sums = kernel.forward(Heads(*heads), scoring)
        if sinks is not None:
            add_sinks(out, log_sums, sinks)
        ctx.kernel, ctx.scoring = kernel, scoring
        ctx.save_for_backward(out, log_sums, sinks, *heads)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sums, sinks, *heads = ctx.saved_tensors
        by_sinks = sinks_gradient(upstream, out, log_sums, sinks) if ctx.needs_input_grad[2] else None
        with torch.autocast(out.device.type, enabled=False):
            by_heads = ctx.kernel.backward(upstream.contiguous(), Heads(*heads), out, log_sums, ctx.scoring)
        return None, None, by_sinks, *by_heads


class Tile(NamedTuple):
    """Some of a row's queries and keys. `visible` (queries, keys) is None where each sees all."""

    queries: slice
    keys: slice
    visible: Tensor | None


class BlockwiseKernel:
    """The portable `FlashKernel`: torch's matmuls in fp32, with the scores of one tile at a time."""

    def __init__(self, tiles: Callable[[int | None], Iterable[Tile]]) -> None:
        """`tiles(window)` covers each pair of a query and a key that it sees, once."""
        self._tiles = tiles

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        query, key, value = _by_key_head(heads, heads.key)
        mixed = query.new_zeros(*query.shape[:3], value.shape[3])
        sums = query.new_zeros(*query.shape[:3], 1)
        peaks = torch.full_like(sums, -1e30)  # finite, since a query may see nothing of a tile
        for tile in self._tiles(scoring.window):
            own_mixed, own_sums, own_peaks = (_rows(each, tile.queries) for each in (mixed, sums, peaks))
            scores = _hide(_scores(_rows(query, tile.queries), _rows(key, tile.keys), scoring), tile)
            peak = torch.maximum(own_peaks, scores.amax(2, keepdim=True))
            weights, decay = scores.sub_(peak).exp_(), (own_peaks - peak).exp_()
            own_sums.mul_(decay).add_(weights.sum(2, keepdim=True))
            own_mixed.mul_(decay).add_(weights @ _rows(value, tile.keys))
            own_peaks.copy_(peak)
        log_sums = (peaks + sums.log())[..., 0].transpose(1, 2).flatten(0, 1)
        return _by_token(mixed.div_(sums), heads.value.dtype), log_sums

    def backward(self, upstream: Tensor, heads: Heads, out: Tensor, log_sums: Tensor, scoring: Scoring) -> Heads:
        means = (upstream.float() * out).sum(2, keepdim=True)
        query, key, value = _by_key_head(heads, heads.key)
        along_queries = _by_key_head((upstream, means, log_sums.T[:, :, None]), heads.key)
        by_query, by_key, by_value = map(torch.zeros_like, (query, key, value))
        for tile in self._tiles(scoring.window):
            queries, by_out, mean, log_sum = (_rows(each, tile.queries) for each in (query, *along_queries))
            keys, values = _rows(key, tile.keys), _rows(value, tile.keys)
            scores = _scores(queries, keys, scoring)
            by_scores = (by_out @ values.mT).sub_(mean)
            if scoring.soft_cap is not None:
                by_scores.addcmul_(by_scores, scores.square(), value=-(scoring.soft_cap**-2))
            weights = _hide(scores, tile).sub_(log_sum).exp_()
            by_scores.mul_(weights)
            _rows(by_query, tile.queries).add_(by_scores @ keys, alpha=scoring.scale)
            _rows(by_key, tile.keys).add_(by_scores.mT @ queries, alpha=scoring.scale)
            _rows(by_value, tile.keys).add_(weights.mT @ by_out)
        return Heads(*(_by_token(each, heads.value.dtype) for each in (by_query, by_key, by_value)))


def _by_key_head(tensors: Iterable[Tensor], key: Tensor) -> list[Tensor]:
    """As (key heads, tokens, group, size) in fp32. The heads that share a key are then further rows of one matmul."""
    return [tensor.unflatten(1, (key.shape[1], -1)).transpose(0, 1).contiguous().float() for tensor in tensors]


def _by_token(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).transpose(0, 1).flatten(1, 2).contiguous()


def _rows(tensor: Tensor, tokens: slice) -> Tensor:
    return tensor[:, tokens].view(len(tensor), -1, tensor.shape[3])


def _scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
    if scoring.soft_cap is None:
        return (queries * scoring.scale) @ keys.mT
    return ((queries * (scoring.scale / scoring.soft_cap)) @ keys.mT).tanh_().mul_(scoring.soft_cap)


def _hide(scores: Tensor, tile: Tile) -> Tensor:
    if tile.visible is not None:
        scores.unflatten(1, (len(tile.visible), -1)).masked_fill_(~tile.visible[:, None], -torch.inf)
    return scores

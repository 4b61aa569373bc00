"""The linear recurrence that Gated DeltaNet, Kimi's delta attention and Mamba-2 have in common, and one step of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class Scan:
    """A layer's inputs to the recurrence. Each head has a state S of (key size, value size), and for each token

        S = exp(log_decay) * S
        S = S + outer(key, strength * (value - key @ S if delta else value))
        output = scale * query @ S

    Neighbouring heads share their queries and keys where there are fewer groups than heads.
    """

    query: Tensor
    """(tokens, groups, key size), as is `key`."""
    key: Tensor
    value: Tensor
    """(tokens, heads, value size)."""
    log_decay: Tensor
    """(tokens, heads, 1), or (tokens, heads, key size) if each row of the state has its own."""
    strength: Tensor
    """(tokens, heads)."""
    delta: bool
    scale: float = 1.0
    normalize: bool = False
    """Whether queries and keys are first brought to length 1."""

    def grouped(self) -> list[Tensor]:
        """The five tensors in fp32, normalized and scaled, each as (tokens, groups, heads in a group or 1, size)."""
        query, key = self.query.float(), self.key.float()
        if self.normalize:
            query, key = query * (self.scale * _inverse_length(query)), key * _inverse_length(key)
        elif self.scale != 1:
            query = query * self.scale
        tensors = query, key, self.value, self.log_decay, self.strength[..., None]
        return [tensor.float().unflatten(1, (key.shape[1], -1)) for tensor in tensors]


def step(scan: Scan, states: Tensor, advance: Tensor | None = None) -> Tensor:
    """The outputs of one token for each of the (tokens, heads, key size, value size) states, which change in place.

    advance: a boolean. If it is false, the states stay as they are.
    """
    query, key, value, log_decay, strength = scan.grouped()
    states = states.unflatten(1, (key.shape[1], -1))
    decay = log_decay.exp()
    # One pass over the states reads them for both the query and the key.
    read = torch.stack([query * decay, key * decay] if scan.delta else [query * decay], -2) @ states
    written = strength * (value - read[..., 1, :] if scan.delta else value)
    output = read[..., 0, :] + (query * key).sum(-1, keepdim=True) * written
    if advance is not None:
        decay, written = decay.where(advance, 1), written * advance
    states.mul_(decay[..., None]).addcmul_(key[..., None], written[..., None, :])
    return output.flatten(1, 2).to(scan.value.dtype)


def _inverse_length(vectors: Tensor) -> Tensor:
    return (torch.linalg.vecdot(vectors, vectors)[..., None] + _NORM_EPSILON).rsqrt()

"""Train a few tokens' rows of an embedding or output layer that is otherwise frozen."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class HeadParts:
    """logits = linear(hidden, weight, bias), and then logits[:, row_ids] += linear(hidden, row_changes)."""

    weight: Tensor
    bias: Tensor | None
    row_ids: Tensor | None = None
    row_changes: Tensor | None = None


def head_parts(layer: nn.Module) -> HeadParts | None:
    """None for an output layer that can't be written in this way."""
    return HeadParts(layer.weight, layer.bias) if type(layer) is nn.Linear else None

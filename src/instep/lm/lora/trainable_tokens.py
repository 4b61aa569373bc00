"""Trainable tokens: a few rows of an embedding or LM head that train while the rest is frozen.

peft's own layer for this copies the whole matrix in each forward pass and takes its whole gradient. Here the layer
stays as it is, and a hook adds the rows' changes. Adapters store them in peft's format all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class HeadParts:
    """The tensors of an LM head, for code that computes logits without calling it.

    logits = linear(hidden, weight, bias), and then logits[:, row_ids] += linear(hidden, row_changes).
    """

    weight: Tensor
    bias: Tensor | None
    row_ids: Tensor | None = None
    row_changes: Tensor | None = None


def head_parts(layer: nn.Module) -> HeadParts | None:
    """The LM head's tensors, or None if it is not a plain linear layer."""
    if type(layer) is not nn.Linear:
        return None
    return HeadParts(layer.weight, layer.bias, getattr(layer, "row_ids", None), getattr(layer, "row_changes", None))


def token_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embedding and, if there is one, the LM head, by name."""
    names = {module: name for name, module in model.named_modules()}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {names[layer]: layer for layer in layers if layer is not None}


def other_embeddings(model: PreTrainedModel) -> dict[str, nn.Embedding]:
    """The model's further embeddings, by name. Some have a row for each token, as Gemma's per-layer ones do."""
    main = {module for layer in token_layers(model).values() for module in layer.modules()}
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Embedding) and each not in main}


def layers_with_rows(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that have trainable rows, by name."""
    return {name: layer for name, layer in model.named_modules() if has_rows(layer)}


def has_rows(layer: nn.Module) -> bool:
    """Whether the layer has trainable rows."""
    return "row_changes" in dict(layer.named_parameters(recurse=False))


def add_rows(layers: Sequence[nn.Module], tokens: Sequence[int]) -> None:
    """Make the tokens' rows trainable. Their changes start at zero, and tied layers share them."""
    changes: dict[int, nn.Parameter] = {}
    for layer in layers:
        weight = layer.get_parameter("weight")
        zeros = nn.Parameter(torch.zeros(len(tokens), weight.shape[1], device=weight.device))
        layer.register_parameter("row_changes", changes.setdefault(id(weight), zeros))
        layer.register_buffer("row_ids", torch.tensor(tokens, device=weight.device), persistent=False)
        hook = _change_embeddings if isinstance(layer, nn.Embedding) else _change_logits
        layer.row_hook = layer.register_forward_hook(hook)  # type: ignore[assignment]


def _change_embeddings(layer: nn.Embedding, arguments: tuple[Tensor], embeddings: Tensor) -> Tensor:
    # A matmul with a one-hot matrix needs no shape that depends on the tokens, which a device would wait for.
    is_row = (arguments[0][..., None] == layer.get_buffer("row_ids")).to(embeddings.dtype)
    changes = is_row @ layer.row_changes.to(embeddings.dtype)  # type: ignore[operator]
    return embeddings + (changes * getattr(layer, "embed_scale", 1)).to(embeddings.dtype)


def _change_logits(layer: nn.Linear, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
    changes = F.linear(arguments[0], layer.row_changes.to(arguments[0].dtype))  # type: ignore[arg-type]
    return logits.index_add(-1, layer.get_buffer("row_ids"), changes.to(logits.dtype))


def read_rows(layer: nn.Module) -> Tensor:
    """The trainable rows with their changes added, in fp32."""
    rows = layer.get_parameter("weight").detach()[layer.get_buffer("row_ids")]
    return rows.float() + layer.get_parameter("row_changes").detach()


@torch.no_grad()
def write_rows(layer: nn.Module, tokens: Sequence[int], rows: Tensor) -> None:
    """Set the changes so that the tokens' rows have these values."""
    places = {token: place for place, token in enumerate(layer.get_buffer("row_ids").tolist())}
    changes = rows.float() - layer.get_parameter("weight")[list(tokens)].float()
    layer.get_parameter("row_changes")[[places[token] for token in tokens]] = changes


@torch.no_grad()
def fold_rows(model: nn.Module) -> None:
    """Put the changes into the weights, which become fp32 so that nothing is rounded, and leave plain layers."""
    for layer, rows in [(layer, read_rows(layer)) for layer in layers_with_rows(model).values()]:
        weight = layer.get_parameter("weight")
        weight.data = weight.data.to(torch.float32, copy=True)
        weight[layer.get_buffer("row_ids")] = rows
        layer.row_hook.remove()  # type: ignore[operator, union-attr]
        del layer.row_changes, layer.row_ids, layer.row_hook

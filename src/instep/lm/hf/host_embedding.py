"""A frozen embedding that stays on the host. A micro-batch reads only its own tokens' rows, so only those travel."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.distributed.world import World
from instep.engine.blocks import Stage, add_transform


def separable_embedding(model: PreTrainedModel, *, trains: bool) -> nn.Embedding | None:
    """The model's embedding, if it is a plain look-up, frozen, and not the LM head too."""
    layer = model.get_input_embeddings()
    if type(layer) is not nn.Embedding or layer.max_norm or (trains and layer.weight.requires_grad):
        return None
    holders = sum(parameter is layer.weight for _, parameter in model.named_parameters(remove_duplicate=False))
    return layer if holders == 1 else None


def keep_on_host(layer: nn.Embedding, world: World, dtype: torch.dtype) -> None:
    """Make the weight no parameter, so that nothing moves or casts it. It may then stay mapped to its file."""
    weight = layer.weight.detach()
    del layer.weight
    vars(layer)["weight"] = weight
    add_transform(layer, Stage.WEIGHTS, partial(_look_up, weight, world, dtype))


def _look_up(weight: Tensor, world: World, dtype: torch.dtype, _: Callable[..., Tensor], input: Tensor) -> Tensor:
    return world.accelerator.send(F.embedding(input.cpu(), weight).to(dtype), world.device)

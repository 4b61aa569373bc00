"""How many tokens a training pass should hold, from the memory that is free and what the device likes."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.rows import Sequence as TokenSequence
from instep.distributed.world import World
from instep.lm.forward import Forward

_TRIAL_TOKENS = 16
_FEWEST_TOKENS = 32
# Backward's temporaries and the allocator's gaps come on top of what forward keeps.
_MARGIN = 1.3
# The output layer's gradient, the embedding's and their sum, each as large as the largest weight, and the logits.
_COPIES_OF_LARGEST_WEIGHT = 4


def starting_micro_tokens(model: PreTrainedModel, forward: Forward, world: World) -> int:
    """Call it once the optimizer's memory is reserved. It is an estimate: the engine shrinks it if it must."""
    fixed = _COPIES_OF_LARGEST_WEIGHT * 4 * max(parameter.numel() for parameter in model.parameters())
    per_token = _MARGIN * _bytes_kept_per_token(model, forward, world)
    fitting = int((world.accelerator.memory().available - fixed) / per_token)
    # A coarse size keeps small differences in free memory from changing how a step is divided and rounded.
    fitting = max(_FEWEST_TOKENS, fitting - fitting % _FEWEST_TOKENS)
    return min(world.accelerator.fastest_micro_tokens, fitting)


def _bytes_kept_per_token(model: PreTrainedModel, forward: Forward, world: World) -> float:
    """Measured on a short row, by adding up what autograd keeps other than weights."""
    weight_shapes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}
    kept: dict[tuple[int, int], Tensor] = {}

    def note(tensor: Tensor) -> None:
        if tuple(sorted(tensor.shape)) not in weight_shapes:
            kept[tensor.data_ptr(), tensor.numel()] = tensor.detach()

    weights = (np.arange(_TRIAL_TOKENS + 1) == _TRIAL_TOKENS).astype(np.float32)
    micro = forward.load([TokenSequence(np.ones(_TRIAL_TOKENS + 1, np.int64), weights)])
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        forward.loss(model, micro)
    total = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    kept.clear()  # the graph holds the hook, and the hook these
    return max(1.0, total / world.accelerator.round_size(_TRIAL_TOKENS))

"""How many tokens a training pass should hold, from the memory that is free and what the device likes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.world import World
from instep.lm.forward.layerwise import streamed
from instep.lm.forward.logprobs import Forward
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer

_TRIAL_TOKENS = 16
_FEWEST_TOKENS = 32
# Backward's temporaries and the allocator's gaps come on top of what forward keeps.
_MARGIN = 1.3


@dataclass(frozen=True)
class MicroBatchSize:
    """What a pass takes, in bytes."""

    fixed: int
    per_token: float

    def fitting_tokens(self, world: World) -> int:
        """Ask once the optimizer's memory is reserved. It is an estimate: the engine shrinks it if it must."""
        fitting = int((world.accelerator.memory().available - self.fixed) / (_MARGIN * self.per_token))
        # A coarse size keeps small differences in free memory from changing how a step is divided and rounded.
        fitting = max(_FEWEST_TOKENS, fitting - fitting % _FEWEST_TOKENS)
        return min(world.accelerator.fastest_micro_tokens, fitting)


def bytes_per_token(
    model: PreTrainedModel,
    forward: Forward,
    world: World,
    dtype: torch.dtype,
    *,
    trains: bool,
    activation_checkpointing: bool,
) -> float:
    """A model that only runs holds one layer's values at a time. One that recomputes also has each layer's input."""
    layers, width = max(1, len(repeated_blocks(model))), model.config.get_text_config().hidden_size
    if not trains:
        return 32 * width * dtype.itemsize
    with streamed(model, world, dtype):
        kept = _bytes_kept_per_token(model, forward, world)
    return 2 * kept / layers + layers * width * dtype.itemsize if activation_checkpointing else kept


def _bytes_kept_per_token(model: PreTrainedModel, forward: Forward, world: World) -> float:
    """Measured on a short row, by adding up what autograd keeps other than weights."""
    weight_shapes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}
    kept: dict[tuple[int, int], Tensor] = {}

    def note(tensor: Tensor) -> None:
        if tuple(sorted(tensor.shape)) not in weight_shapes:
            kept[tensor.data_ptr(), tensor.numel()] = tensor.detach()

    ids = np.ones(_TRIAL_TOKENS + 1, np.int64)
    micro = forward.load([TokenSequence(ids, (np.arange(len(ids)) == _TRIAL_TOKENS).astype(np.float32))])
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        (forward.values if is_scorer(model) else forward.loss)(model, micro)
    total = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    kept.clear()  # the graph holds the hook, and the hook these
    return max(1.0, total / world.accelerator.round_size(_TRIAL_TOKENS))

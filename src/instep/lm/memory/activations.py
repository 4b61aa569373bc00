"""The micro-batch size in tokens, from the measured activations of a token and the memory that is free."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.world import World
from instep.lm.forward.layerwise import layerwise
from instep.lm.forward.logprobs import Forward
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer

_TRIAL_TOKENS = 16
_FEWEST_TOKENS = 32
_MARGIN = 1.3
"""Backward's temporaries and the allocator's gaps come on top of what forward keeps."""


@dataclass(frozen=True)
class MicroBatchSize:
    """The bytes that a micro-batch takes: a fixed part, and a part for each token."""

    fixed: int
    per_token: float

    def fitting_tokens(self, world: World) -> int:
        """The tokens that a micro-batch should hold. Ask once the optimizer's memory is reserved.

        It is an estimate: the engine shrinks it if it must.
        """
        fitting = int((world.accelerator.memory().available - self.fixed) / (_MARGIN * self.per_token))
        # A coarse size keeps small differences in free memory from changing how a step is split and rounded.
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
    """The activation memory of one token.

    A frozen model holds one layer's activations at a time. Under activation checkpointing, a trained one holds about
    two layers' and each layer's input.
    """
    layers = max(1, len(repeated_blocks(model)))
    hidden_size = model.config.get_text_config().hidden_size
    if not trains:
        return 32 * hidden_size * dtype.itemsize
    with layerwise(model, world, dtype):
        kept = _bytes_kept_per_token(model, forward, world)
    return 2 * kept / layers + layers * hidden_size * dtype.itemsize if activation_checkpointing else kept


def _bytes_kept_per_token(model: PreTrainedModel, forward: Forward, world: World) -> float:
    """What autograd saves for backward, other than weights, measured on a short row."""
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

"""A run's micro-batches: how many tokens fill the memory that is free, and what a longer row has to save."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.microbatch.budget import Savings
from instep.lm.forward.logprobs import Forward
from instep.lm.hf.score_head import is_scorer
from instep.lm.memory.activations import Activations
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import FILLED

_TRIAL_TOKENS = 13
"""Hardly any weight has a side of this length, so that activations can be told from weights by their shapes."""
_GRANULE = 32
"""A coarse size keeps small differences in free memory from changing how a step is split and rounded."""
_IDLE_BELOW = 16
"""At this many times fewer tokens than its fastest micro-batch, a device loses more than checkpointing costs."""


@dataclass(frozen=True)
class MicroBatchSize:
    """The bytes that a model's micro-batch takes: a fixed part, and its activations."""

    fixed: float
    activations: Activations
    layout: Layout

    def configure(self, engine: Engine, micro_tokens: int | None) -> None:
        """Set the engine's limits from the memory that is free now, once the optimizer's is reserved.

        They are estimates: the engine corrects them if it must.
        """
        room = FILLED * (engine.world.accelerator.memory().available - self.fixed - engine.bytes_to_hold())
        activations, fastest = self.activations, engine.world.accelerator.fastest_micro_tokens
        trains = engine.optimizer is not None
        ladder = self.layout.ladder(activations.need.layers if trains else 0, on_host=activations.machine.on_host)
        peak = self._in_step if trains else activations.in_map

        def fitting(size: Callable[[int, Savings], float], savings: Savings, room: float) -> int:
            sizes = range(_GRANULE, fastest + 1, _GRANULE)
            count = bisect_right(sizes, room, key=lambda tokens: size(tokens, savings))
            return fastest if count == len(sizes) else _GRANULE * max(1, count)

        checkpointing = [savings for savings in ladder if savings[1:] == ladder[0][1:]][-1]
        busy = min(fastest // _IDLE_BELOW, fitting(peak, checkpointing, room))
        step_tokens = max(busy, fitting(peak, ladder[0], room))
        map_tokens = max(step_tokens, fitting(activations.in_map, Savings(), room / 2))  # a KV cache may be beside it
        ranks = self.layout.context_parallel  # so far the tokens were one rank's share
        limits = (micro_tokens or ranks * tokens for tokens in (step_tokens, map_tokens))
        engine.memory_plan = engine.memory_plan.resized(*limits)
        engine.saver.expected = lambda tokens, rows: _cheapest(ladder, peak, room, busy, tokens / ranks, rows)

    def _in_step(self, tokens: int, savings: Savings) -> float:
        # The loss is not known here, so there is room for one that keeps its logit gradients.
        return self.activations.in_step(tokens, savings) + self.activations.logit_gradients(tokens)


def _cheapest(
    ladder: list[Savings], peak: Callable[[int, Savings], float], room: float, busy: int, tokens: float, rows: int
) -> Savings:
    """The cheapest savings with which a micro-batch fits, or else all. One that had better be split gets none."""
    if not tokens or (rows > 1 and tokens > busy):
        return ladder[0]
    return next((savings for savings in ladder if peak(math.ceil(tokens), savings) <= room), ladder[-1])


def bytes_kept_per_token(model: PreTrainedModel, forward: Forward, world: World) -> float:
    """What autograd saves for backward, other than weights, measured on a short row."""
    shapes = [parameter.shape for parameter in model.parameters()]
    experts = [shape[1:] for shape in shapes if len(shape) == 3]
    weight_shapes = {tuple(sorted(shape)) for shape in (*shapes, *experts)}
    kept: dict[tuple[int, int], Tensor] = {}

    def note(tensor: Tensor) -> None:
        if tuple(sorted(tensor.shape)) not in weight_shapes:
            kept[tensor.data_ptr(), tensor.numel()] = tensor.detach()

    vocabulary = model.get_input_embeddings().num_embeddings
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, _TRIAL_TOKENS + 1)
    micro = forward.load([TokenSequence(ids, (np.arange(len(ids)) == _TRIAL_TOKENS).astype(np.float32))])
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        (forward.values if is_scorer(model) else forward.loss)(model, micro)
    total = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    kept.clear()  # the graph holds the hook, and the hook these
    return total / world.accelerator.round_size(_TRIAL_TOKENS)

"""The time of a training step under a layout, at assumed rates. It serves to compare layouts, not to predict."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep.engine.microbatch.budget import Savings
from instep.engine.parallel.placement import MEMORY_FRACTION_FOR_HOLDING
from instep.lm.memory.communication import Communication, Messages
from instep.lm.memory.estimate import estimate, layout_of
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import FILLED, Machine
from instep.lm.memory.sizes import ModelSizes

_FP32 = 4
# Assumed: what a device sustains in bf16, and PCIe 4 to its host.
_FLOPS, _BYTES_A_SECOND_TO_HOST = 400e12, 25e9
_GRANULE = 256


@dataclass(frozen=True)
class StepEstimate:
    """One pass of every model over the busiest rank's local batch. Sampling is no part of it."""

    micro_batches: int
    messages: Messages
    exposed_seconds: float
    """The part of the messages' time that no computation hides."""
    compute_seconds: float
    held_gradients: float
    """The bytes of whole gradients that FSDP keeps between micro-batches, in memory that is to spare."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.exposed_seconds


def estimate_step(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> StepEstimate:
    size, ranks = estimate(needs, layout, machine), layout.context_parallel
    free = machine.memory - size.held - size.runtime
    held = [_FP32 * need.whole.trained for need in needs]
    is_sharded = layout.strategy == "shard" and (layout.shard_size or machine.processes) > 1
    held = [each if is_sharded and each <= MEMORY_FRACTION_FOR_HOLDING * free else 0 for each in held]

    longest = machine.longest_row or machine.tokens
    local_batch = max(longest, (machine.step_tokens or 0) * ranks / machine.processes)
    limit = machine.micro_tokens or _filling(needs, layout, machine, free - size.gathered - max(held))
    micro_batches = math.ceil(local_batch / max(limit, longest))
    tokens = math.ceil(local_batch / micro_batches / ranks)

    messages, exposed, computing = Messages(), 0.0, 0.0
    for need, whole in zip(needs, held, strict=True):
        own = layout_of(need, layout, machine)
        communication = Communication.of(need, own, machine, tokens, holds_gradients=whole > 0)
        forward, backward = (tokens * flops / _FLOPS for flops in _flops_a_token(need, own, longest))
        messages += communication.in_step(micro_batches)
        exposed += communication.exposed_seconds(micro_batches, forward, backward)
        computing += micro_batches * (forward + backward)
    return StepEstimate(micro_batches, messages, exposed, computing, max(held) if micro_batches > 1 else 0)


def transfer_seconds(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> float:
    """How long an estimate's `moved` and `copied` take, if no computation hides them."""
    tokens = math.ceil(machine.tokens / layout.context_parallel)
    each = [Communication.of(need, layout_of(need, layout, machine), machine, tokens) for need in needs]
    copied = estimate(needs, layout, machine).copied
    return sum(communication.in_step(1).seconds for communication in each) + copied / _BYTES_A_SECOND_TO_HOST


def _filling(needs: Sequence[ModelSizes], layout: Layout, machine: Machine, room: float) -> int:
    """The tokens of the largest micro-batch that needs none of the savings that are left to each."""
    plain = replace(layout, expected=Savings())

    def activations(tokens: int) -> float:
        return estimate(needs, plain, replace(machine, tokens=tokens)).activations

    sizes = range(_GRANULE, machine.fastest_tokens * layout.context_parallel + 1, _GRANULE)
    return _GRANULE * bisect_right(sizes, FILLED * room, key=activations)


def _flops_a_token(need: ModelSizes, layout: Layout, row: int) -> tuple[float, float]:
    """Of forward, and of backward with what it computes again. Frozen weights get no gradient."""
    mlp_width = 3 * need.intermediate_size + need.experts.widened + need.experts.activated
    in_mlp = 2 * need.layers * need.hidden_size * mlp_width
    in_projections = 2 * need.layers * need.hidden_size * 2 * (need.heads + need.key_heads) * need.head_size
    in_attention = 2 * need.layers * row * need.heads * need.head_size  # a token sees half of its row
    in_layers = in_mlp + in_projections + in_attention
    forward = in_layers + 2 * need.logits * need.hidden_size
    if not need.whole.trained:
        return forward, 0
    savings = layout.savings(need.layers)
    again = in_layers * min(1, savings.checkpointed / need.layers) + in_mlp * savings.tiled
    is_frozen = need.block.frozen + need.block.quantized > need.block.trained
    return forward, forward + (in_attention if is_frozen else forward) + again

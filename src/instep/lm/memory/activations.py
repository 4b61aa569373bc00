"""The activation memory of a micro-batch under each of the savings, for a decoder with gated MLPs.

It follows what transformers' own layers keep and make on the way, with an attention kernel that keeps no scores.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from instep.devices.contract import DTYPES
from instep.engine.microbatch.budget import Savings
from instep.engine.microbatch.recompute import tile_length
from instep.lm.forward.chunked_head import KEPT_BYTES
from instep.lm.forward.context_parallel import head_shares
from instep.lm.forward.logprobs import head_chunk_length
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes

_FP32 = 4


class Peaks(NamedTuple):
    """The bytes of a micro-batch's activations at each moment at which the device may be fullest."""

    in_head: float
    in_layer: float
    between_layers: float


@dataclass(frozen=True)
class Activations:
    """The activations of one model on one machine. Private sizes are in bytes for one token."""

    need: ModelSizes
    machine: Machine
    measured_layer: float | None = None
    """What a layer was found to keep of a token for backward. Fused layers keep less than is calculated."""
    room_on_host: float = math.inf
    context_parallel: int = 1
    """The ranks that divide a row. All methods take the tokens of one rank's share."""

    def in_step(self, tokens: int, savings: Savings) -> float:
        """The peak on the device through forward and backward."""
        return max(self._step_peaks(tokens, savings))

    def peaks(self, tokens: int, savings: Savings) -> Peaks:
        """Those of a step, or if nothing trains, of a pass without gradients."""
        if self.need.whole.trained:
            return self._step_peaks(tokens, savings)
        peak = self.in_map(tokens, savings)
        return Peaks(peak, peak, 0)

    def _step_peaks(self, tokens: int, savings: Savings) -> Peaks:
        checkpointed = min(savings.checkpointed, self.need.layers)
        offloaded = self.offloaded(tokens, savings)
        kept = tokens * (checkpointed * self._hidden + (self.need.layers - checkpointed) * self._layer(savings))
        final_norm = self._hidden if savings.tiled else self._norm
        # The head's gradient by the hidden states is made in fp32, a chunk at a time, and then joined.
        by_hidden = tokens * _FP32 * self.need.hidden_size
        in_head = tokens * (final_norm + self._hidden) + by_hidden + max(by_hidden, self.logits(tokens))
        in_layer = self._layer_backward(tokens, savings)
        if checkpointed == self.need.layers:  # otherwise the kept layers have made room for the one that runs again
            in_layer += tokens * self._layer(savings)
            if savings.tiled or self._compute == _FP32:  # its norm keeps the input itself, and no copy
                in_layer -= tokens * self._hidden
        if offloaded:  # the layer's own input, and the one that is being prefetched
            in_layer += min(offloaded, 2 * tokens * self._hidden)
        of_images, in_tower = self._images(tokens, gradients=True)
        held = kept - offloaded + tokens * self._rope + of_images
        freed = 0 if checkpointed == self.need.layers else tokens * self._layer(savings)
        return Peaks(held + in_head, max(held + in_layer, in_tower), held - freed + tokens * self._hidden)

    def in_map(self, tokens: int, savings: Savings) -> float:
        """The peak on the device without gradients."""
        at_once = self._at_once(tokens, savings)
        in_attention = tokens * max(5 * self._queries + 2 * self._keys, self.need.recurrent.kept(self._compute))
        in_mlp = tokens * 2 * self._hidden + at_once * max(4 * self._intermediate, self._in_experts)
        of_images, in_tower = self._images(tokens, gradients=False)
        held = tokens * (3 * self._hidden + self._rope) + of_images
        return max(held + max(in_attention, in_mlp, self.logits(tokens)), in_tower)

    def offloaded(self, tokens: int, savings: Savings) -> float:
        """The layers' inputs that wait on the host."""
        if not savings.offloaded or self.machine.on_host or not self.need.whole.trained:
            return 0
        each = tokens * self._hidden
        return each * math.floor(min(savings.checkpointed, self.need.layers, max(0, self.room_on_host) / each))

    def exchanged(self, tokens: int, savings: Savings) -> float:
        """What attention sends to the ranks that have the rest of the row, in all passes."""
        return self.layer_passes(savings) * tokens * 2 * (self._queries + self._keys) * (1 - 1 / self.context_parallel)

    def layer_passes(self, savings: Savings) -> int:
        """How many forward and backward passes of a layer a micro-batch makes."""
        layers = self.need.layers
        return 2 * layers + min(savings.checkpointed, layers) if self.need.whole.trained else layers

    def logits(self, tokens: int) -> float:
        """A chunk of logits in fp32, its copy in the compute precision, and the gradients that wait for backward."""
        chunk = min(tokens, self._chunk) * self.need.logits * (_FP32 + (0 if self._compute == _FP32 else self._compute))
        keeps = self.machine.on_host or (self.need.keeps_logit_gradients and self.need.whole.trained)
        return chunk + (self.logit_gradients(tokens) if keeps else 0)

    def logit_gradients(self, tokens: int) -> float:
        """What every loss but SFT's keeps for backward. The gradients of further chunks are computed again."""
        return self.need.logits * min(tokens * self._compute, self._chunk * KEPT_BYTES)

    def _images(self, tokens: int, *, gradients: bool) -> tuple[float, float]:
        """What a micro-batch of nothing but images holds of them, and its peak while the vision tower runs."""
        if (tower := self.need.tower) is None:
            return 0, 0
        # Each rank of a group has all of a row's images.
        held = tokens * self.context_parallel * tower.kept(self._compute, self.need.hidden_size, gradients=gradients)
        return held, held + tower.peak(self._compute, gradients=gradients)

    def _layer(self, savings: Savings) -> float:
        """What a layer keeps for backward."""
        attention = self._hidden + self._mixing
        mlp = self._hidden + 4 * self._intermediate + self._kept_by_experts
        if savings.tiled:
            return 2 * self._hidden + attention + (self._hidden if self.need.tiles_mlp else mlp)
        if self.measured_layer is None:
            return 2 * self._norm + attention + mlp
        whole = replace(self, context_parallel=1)  # as it was measured
        return self.measured_layer + 2 * (self._queries - whole._queries + self._keys - whole._keys)

    def _layer_backward(self, tokens: int, savings: Savings) -> float:
        """The gradients that a layer's backward holds beside what the layer has kept."""
        passing = max(2 * self._intermediate, self._experts_backward)
        if not (savings.tiled and self.need.tiles_mlp):
            return tokens * (passing + 2 * self._hidden)
        in_tile = 4 * self._intermediate + self._kept_by_experts + passing
        return tokens * 3 * self._hidden + self._at_once(tokens, savings) * in_tile

    def _at_once(self, tokens: int, savings: Savings) -> int:
        """The tokens that an MLP has at a time."""
        is_tiled = savings.tiled and self.need.tiles_mlp
        return min(tokens, tile_length(tokens, self.need.hidden_size)) if is_tiled else tokens

    @cached_property
    def _chunk(self) -> int:
        machine = self.machine
        return head_chunk_length(self.need.logits, machine.fastest_tokens, None if machine.on_host else machine.memory)

    @cached_property
    def _heads(self) -> tuple[int, int]:
        """The query and key heads that the busiest rank attends with, for each token of its own share."""
        need, ranks = self.need, self.context_parallel
        if ranks == 1 or ranks > need.heads:
            return need.heads, need.key_heads
        queries, keys = max((share.held for share in head_shares(ranks, need.heads, need.key_heads)), key=sum)
        return ranks * queries, ranks * keys

    @property
    def _mixing(self) -> float:
        """What attention and recurrent layers keep, as a mean over the blocks."""
        layers, recurrent = self.need.layers, self.need.recurrent
        # Queries, keys and values, and the kernel's output beside its copy in the row's order.
        attention = (layers - recurrent.without_attention) * (3 * self._queries + 2 * self._keys)
        return (attention + recurrent.layers * recurrent.kept(self._compute)) / layers

    @property
    def _norm(self) -> int:
        """Its input in fp32, and if its weight trains, the normalised values."""
        return _FP32 * self.need.hidden_size + (0 if self.need.block.frozen else self._hidden)

    @property
    def _kept_by_experts(self) -> int:
        """Each stack's input and output, and the router's probabilities."""
        rows = self.need.experts
        return self._compute * (2 * rows.inputs + rows.widened + rows.activated + rows.low_rank) + _FP32 * rows.scores

    @property
    def _in_experts(self) -> int:
        """The most that they hold without gradients."""
        rows = self.need.experts
        return self._compute * (rows.inputs + rows.widened + rows.activated * (5 if rows.has_own_activation else 2))

    @property
    def _experts_backward(self) -> int:
        """The most that they hold beyond what they kept: in the weighted sum, or else in the activation."""
        rows = self.need.experts
        in_activation = rows.widened + rows.activated * (6 if rows.has_own_activation else 1) - rows.inputs
        return self._compute * max(2 * rows.inputs, in_activation)

    @property
    def _compute(self) -> int:
        return DTYPES[self.machine.precision].itemsize

    @property
    def _hidden(self) -> int:
        return self._compute * self.need.hidden_size

    @property
    def _intermediate(self) -> int:
        return self._compute * self.need.intermediate_size

    @property
    def _queries(self) -> int:
        return self._compute * self._heads[0] * self.need.head_size

    @property
    def _keys(self) -> int:
        return self._compute * self._heads[1] * self.need.head_size

    @property
    def _rope(self) -> int:
        return 2 * self._compute * self.need.head_size

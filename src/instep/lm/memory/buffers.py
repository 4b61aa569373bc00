"""What a micro-batch holds for a moment beside its activations: gathered weights, unreduced gradients and messages."""

from dataclasses import dataclass

from instep.devices.contract import DTYPES
from instep.engine.parallel.messages import step_traffic
from instep.lm.memory.activations import Peaks
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.memory.state import dequantized_bytes, embedding_on_host

_FP32 = 4


@dataclass(frozen=True)
class Buffers:
    """Their bytes at each moment at which a micro-batch may peak."""

    in_head: float
    in_layer: float
    """In a layer's backward, or without gradients its forward."""
    between_layers: float
    """While a layer's gradients are reduced."""
    at_ends: float = 0
    """Before the first layer, after the last gradient and in the update, when there are no activations."""

    @classmethod
    def of(cls, need: ModelSizes, layout: Layout, machine: Machine, shards: int) -> "Buffers":
        """`shards` is the number of ranks among which the strategy divides what it shards."""
        if machine.on_host:
            total = _in_heap(need, layout, machine, shards)
            return cls(total, total, total)
        return (_sharded if layout.strategy == "shard" else _replicated)(need, layout, machine, shards)

    @property
    def beside_activations(self) -> float:
        return max(self.in_head, self.in_layer, self.between_layers)

    def peak_with(self, activations: Peaks) -> float:
        in_head, in_layer = self.in_head + activations.in_head, self.in_layer + activations.in_layer
        return max(in_head, in_layer, self.between_layers + activations.between_layers, self.at_ends)


def probing_bytes(need: ModelSizes, machine: Machine) -> float:
    """The device's peak at load, when the probe holds the outer weights and one block in fp32."""
    if machine.on_host:
        return 0
    block = _FP32 * (need.block.trained + need.block.frozen) + need.bytes_per_quantized * need.block.quantized
    # The model's own code dequantizes a block's stacks of experts together, and peft adds adapters to a copy of them.
    stacks = need.stacked_experts
    block += _FP32 * max(need.largest_quantized, stacks if need.block.quantized >= stacks else 0)
    block += _FP32 * stacks if 0 < need.block.trained < stacks else 0
    arriving = 2 * need.logits * need.hidden_size  # the LM head, in its file's dtype
    return _FP32 * (need.outer.trained + need.outer.frozen) + max(block, arriving)


def _replicated(need: ModelSizes, layout: Layout, machine: Machine, shards: int) -> Buffers:
    """Each gradient joins its fp32 sum as soon as it is whole. A tied head's waits for the embedding's."""
    compute, head = DTYPES[machine.precision].itemsize, _trained_head(need)
    message = _zero_message(need, shards)
    waiting = compute * head if _is_tied(need) else 0
    matrix = compute * min(need.largest_trained, need.block.trained)
    return Buffers(
        in_head=message + (_FP32 + compute) * head,
        in_layer=message + waiting + matrix + dequantized_bytes(need, machine),
        between_layers=message + waiting,
        at_ends=message + max(3 * waiting, _FP32 * need.largest_trained),
    )


def _sharded(need: ModelSizes, layout: Layout, machine: Machine, shards: int) -> Buffers:
    """FSDP2 receives a unit's weights in one message and copies them out. It keeps the outer ones throughout."""
    compute, head = DTYPES[machine.precision].itemsize, _trained_head(need)
    outer, block = unit_bytes(need, layout, machine)
    message = block if shards > 1 else 0
    prefetched = block / shards if layout.offload else 0
    # Alone, a rank copies the outer weights one at a time, of which the embedding is the largest.
    outer_message = outer if shards > 1 else min(outer, compute * need.logits * need.hidden_size)
    always = outer + message + prefetched
    in_backward = always + compute * head + _FP32 * need.block.trained  # with the last block's message of gradients

    def in_reduction(trained: int) -> float:
        """Beside that message: the gradients that it is made from, or then the sum that comes back."""
        return max(compute, _FP32 / shards) * trained

    return Buffers(
        in_head=always + (_FP32 + compute) * head,
        # A layer's activations go as its gradients come.
        in_layer=in_backward + block + compute * need.block.trained / 2 + dequantized_bytes(need, machine),
        between_layers=in_backward + in_reduction(need.block.trained),
        at_ends=max(
            always + outer_message,
            outer + compute * (need.outer.trained + 2 * head * _is_tied(need)) + _FP32 * need.block.trained,
            _FP32 * need.outer.trained + in_reduction(need.outer.trained),
        ),
    )


def _in_heap(need: ModelSizes, layout: Layout, machine: Machine, shards: int) -> float:
    """On the CPU they count as if they coincided, since the heap rarely finds freed room for a large one."""
    compute = DTYPES[machine.precision].itemsize
    # The LM head's gradient, the embedding's and their sum.
    total = (_FP32 + 2 * compute) * need.largest_trained + dequantized_bytes(need, machine)
    if layout.strategy != "shard":
        return total + _zero_message(need, shards)
    outer, block = unit_bytes(need, layout, machine)
    total += outer + 3 * block  # the blocks that are prefetched, running and being reduced
    return total + (compute + _FP32) * need.block.trained + _FP32 * need.outer.trained * (1 + 1 / shards)


def unit_bytes(need: ModelSizes, layout: Layout, machine: Machine) -> tuple[float, float]:
    """The whole weights outside the blocks, and those of a block."""
    compute = DTYPES[machine.precision].itemsize
    outer, block = (
        compute * (count.trained + count.frozen) + need.bytes_per_quantized * count.quantized
        for count in (need.outer, need.block)
    )
    return outer - compute * embedding_on_host(need, layout), block


def _zero_message(need: ModelSizes, shards: int) -> float:
    return step_traffic(need.whole.trained, shards, sharded=True, weight_itemsize=_FP32).buffer_bytes


def _trained_head(need: ModelSizes) -> int:
    return min(need.logits * need.hidden_size, need.outer.trained)


def _is_tied(need: ModelSizes) -> bool:
    return need.outer.trained < 2 * _trained_head(need)

"""The peak memory of one process under a layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep.devices.contract import DTYPES
from instep.engine.parallel.shards import STAGING_BYTES
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.memory.state import frozen_weight_bytes, optimizer_state_bytes

_FP32 = 4
_RUNTIME_ON_HOST = 480_000_000
"""Python with torch and transformers."""
_RUNTIME_ON_DEVICE = 1_000_000_000
"""The driver's context and the libraries' workspaces."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one process is expected to need."""

    weights: float
    gradients: float
    optimizer: float
    copies: float
    """Snapshots and averages of the weights."""
    gathered: float
    """All-gathered weights, unreduced gradients and communication buffers that a micro-batch holds for a moment."""
    activations: float
    runtime: float
    host: float
    """Offloaded, and so no part of the total."""
    moved: float
    """Sent to other processes in a step of one micro-batch."""

    @property
    def held(self) -> float:
        """What stays allocated between micro-batches."""
        return self.weights + self.gradients + self.optimizer + self.copies

    @property
    def total(self) -> float:
        return self.held + self.gathered + self.activations + self.runtime

    def fits(self, machine: Machine) -> bool:
        return machine.holds(self.total) and machine.host_holds(self.host)


def estimate(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> MemoryEstimate:
    """The peak memory of a run's models, with AdamW. They take turns, so only the largest micro-batch counts."""
    each = [_estimate_one(need, layout, machine) for need in needs]
    busiest = max(each, key=lambda one: one.gathered + one.activations)
    additive = ("weights", "gradients", "optimizer", "copies", "host", "moved")
    return replace(busiest, **{name: sum(getattr(one, name) for one in each) for name in additive})


def _estimate_one(need: ModelSizes, layout: Layout, machine: Machine) -> MemoryEstimate:
    size = machine.processes
    compute = DTYPES[machine.precision].itemsize
    trained, frozen = need.whole.trained, need.whole.frozen
    if not trained and machine.can_shard:
        layout = layout.for_frozen_model()
    offload = layout.offload and not machine.on_host
    fsdp = layout.strategy == "shard"
    owners = 1 if layout.strategy == "replicate" else size
    owned = trained / owners
    optimizer = optimizer_state_bytes(need) / owners
    frozen_on_device, frozen_on_host = frozen_weight_bytes(need, layout, machine)
    copies = ((_FP32 if fsdp else compute) * need.snapshots + (_FP32 if need.average else 0)) * owned
    # The LM head's gradient, the embedding's and their sum.
    gathered = (_FP32 + 2.0 * compute) * need.largest_trained
    others = (size - 1) / size
    if fsdp:
        weights = gradients = 0.0 if offload else _FP32 * owned
        # Gathered at once: the outer weights, and the blocks that are prefetched, running and being reduced.
        gathered += compute * (need.outer.trained + need.outer.frozen + 3 * (need.block.trained + need.block.frozen))
        gathered += (compute + _FP32) * need.block.trained
        if machine.on_host:  # the heap rarely finds freed room for the outer gradients' large message
            gathered += _FP32 * need.outer.trained * (1 + 1 / size)
        in_blocks = trained + frozen - need.outer.trained - need.outer.frozen
        gathered_again = in_blocks if trained else 0  # for backward
        moved = others * (compute * (trained + frozen + gathered_again) + _FP32 * trained)
    else:
        masters = 0 if compute == _FP32 or offload else _FP32 * owned
        weights = compute * trained + masters
        gradients = _FP32 * trained
        moved = others * trained * (_FP32 + (_FP32 if layout.strategy == "replicate" else compute))
        if owned < trained:  # ZeRO-1
            gathered += min(STAGING_BYTES, _FP32 * trained)
    usual = _RUNTIME_ON_HOST if machine.on_host else _RUNTIME_ON_DEVICE
    return MemoryEstimate(
        weights=weights + frozen_on_device,
        gradients=gradients,
        optimizer=0 if offload else optimizer,
        copies=0 if offload else copies,
        gathered=gathered,
        activations=_activations(need, machine, checkpointing=bool(layout.activation_checkpointing)),
        runtime=usual if machine.runtime is None else machine.runtime,
        host=frozen_on_host + (2 * _FP32 * owned + optimizer + copies if offload else 0),
        moved=moved,
    )


def _activations(need: ModelSizes, machine: Machine, *, checkpointing: bool) -> float:
    """The activation memory of a micro-batch, with a chunk of logits."""
    compute = DTYPES[machine.precision].itemsize
    # What a gated block keeps for a token: each norm's values in fp32, and the inputs of its matmuls.
    layer = need.hidden_size * (2 * _FP32 + 8 * compute) + 4 * compute * need.intermediate_size
    if not need.whole.trained:
        per_token = layer
    else:
        per_token = 2 * layer + need.layers * (compute * need.hidden_size if checkpointing else layer)
    chunk = min(machine.tokens * need.logits, 2**24 if machine.on_host else 2**29)
    return machine.tokens * per_token + 2 * _FP32 * chunk

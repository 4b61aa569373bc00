"""The peak memory of one process under a layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep.devices.contract import DTYPES
from instep.lm.memory.activations import Activations
from instep.lm.memory.buffers import Buffers, probing_bytes
from instep.lm.memory.communication import Communication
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
    micro_batch: float
    """The peak of those two together. It is not their sum, since each is largest at another moment."""
    kv_cache: float
    """The least that a sampler needs, which is the longest row's. It is free again before training."""
    loading: float
    """The peak while the models load, one after the other."""
    runtime: float
    host: float
    """Offloaded, and so no part of the total."""
    host_activations: float
    """The part of `host` that is offloaded activations."""
    moved: float
    """Sent to other processes in a step of one micro-batch."""
    copied: float
    """Copied to and from the host in such a step."""

    @property
    def held(self) -> float:
        """What stays allocated between micro-batches."""
        return self.weights + self.gradients + self.optimizer + self.copies

    @property
    def total(self) -> float:
        return max(self.held + max(self.micro_batch, self.gathered + self.kv_cache), self.loading) + self.runtime

    def fits(self, machine: Machine) -> bool:
        return machine.holds(self.total) and machine.host_holds(self.host)


def estimate(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> MemoryEstimate:
    """The peak memory of a run's models. They take turns, so only the largest micro-batch counts."""
    each = [_estimate_one(need, layout_of(need, layout, machine), machine) for need in needs]
    busiest = max(each, key=lambda one: one.micro_batch)
    additive = ("weights", "gradients", "optimizer", "copies", "host", "moved", "copied")
    sums = {name: sum(getattr(one, name) for one in each) for name in additive}
    offloaded = max(one.host_activations for one in each)
    sums["host"] += offloaded
    sums["loading"] = max(one.loading + sum(earlier.held for earlier in each[:i]) for i, one in enumerate(each))
    return replace(busiest, **sums, host_activations=offloaded, kv_cache=max(one.kv_cache for one in each))


def layout_of(need: ModelSizes, layout: Layout, machine: Machine) -> Layout:
    """The layout that one of a run's models takes."""
    layout = layout.with_strategy(need.strategy)
    return layout.for_frozen_model() if not need.whole.trained and machine.can_shard else layout


def _estimate_one(need: ModelSizes, layout: Layout, machine: Machine) -> MemoryEstimate:
    size = layout.shard_size or machine.processes
    compute = DTYPES[machine.precision].itemsize
    trained = need.whole.trained
    offload = layout.offload and not machine.on_host
    fsdp = layout.strategy == "shard"
    owners = 1 if layout.strategy == "replicate" else size
    owned = trained / owners
    optimizer = optimizer_state_bytes(need) / owners
    frozen_on_device, frozen_on_host = frozen_weight_bytes(need, layout, machine)
    copies = ((_FP32 if fsdp and not offload else compute) * need.snapshots + (_FP32 if need.average else 0)) * owned
    if fsdp:
        weights = gradients = 0.0 if offload else _FP32 * owned
    else:
        masters = 0 if compute == _FP32 or offload else _FP32 * owned
        weights = compute * trained + masters
        gradients = _FP32 * trained
    casts = 0 if compute == _FP32 else compute * owned
    host = frozen_on_host + (2 * _FP32 * owned + casts + optimizer + copies if offload else 0)
    # Gradients go to the host, and weights come back: under FSDP, for forward and again for backward.
    copied = (frozen_on_host + compute * owned) * (2 if fsdp and trained else 1) + _FP32 * owned if offload else 0
    activations = Activations(need, machine, None, machine.room_on_host - host, layout.context_parallel)
    tokens = math.ceil(machine.tokens / layout.context_parallel)
    savings = layout.savings(need.layers)
    offloaded = activations.offloaded(tokens, savings)
    buffers, peaks = Buffers.of(need, layout, machine, owners), activations.peaks(tokens, savings)
    usual = _RUNTIME_ON_HOST if machine.on_host else _RUNTIME_ON_DEVICE
    return MemoryEstimate(
        weights=weights + frozen_on_device,
        gradients=gradients,
        optimizer=0 if offload else optimizer,
        copies=0 if offload else copies,
        gathered=buffers.beside_activations,
        activations=max(peaks),
        micro_batch=buffers.peak_with(peaks),
        kv_cache=kv_cache_bytes(need, machine, machine.longest_row or machine.tokens) if need.samples else 0,
        loading=probing_bytes(need, machine),
        runtime=usual if machine.runtime is None else machine.runtime,
        host=host,
        host_activations=offloaded,
        moved=Communication.of(need, layout, machine, tokens).in_step(1).sent,
        copied=copied + 2 * offloaded,
    )


def kv_cache_bytes(need: ModelSizes, machine: Machine, tokens: int) -> float:
    """Of one reply, with any recurrent states."""
    compute, layers = DTYPES[machine.precision].itemsize, need.layers - need.recurrent.without_attention
    return tokens * layers * 2 * need.key_heads * need.head_size * compute + need.recurrent.of_reply(compute)

"""What one rank sends in a training step: its messages on the device, their bytes, and their time on usual links."""

from dataclasses import dataclass

from instep.devices.contract import DTYPES
from instep.engine.parallel.messages import step_traffic
from instep.lm.memory.activations import Activations
from instep.lm.memory.buffers import unit_bytes
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes

_FP32 = 4
_EXCHANGES_A_LAYER = 4
"""Under context parallelism: of the queries, the keys, the values and attention's output."""
# Assumed: NVLink within a host, and 400 Gbit/s for each host. A message's latency includes the ranks' check of it.
_IN_A_HOST, _BETWEEN_HOSTS = (30e-6, 300e9), (200e-6, 50e9)


@dataclass(frozen=True)
class Messages:
    """Some of a rank's collectives."""

    count: int = 0
    sent: float = 0
    """The bytes that leave the device, as in a ring."""
    seconds: float = 0

    def __add__(self, other: "Messages") -> "Messages":
        return Messages(self.count + other.count, self.sent + other.sent, self.seconds + other.seconds)

    def __rmul__(self, times: int) -> "Messages":
        return Messages(times * self.count, times * self.sent, times * self.seconds)


@dataclass(frozen=True)
class Communication:
    """One model's messages, by when they are sent and what can hide them."""

    behind_forward: Messages = Messages()
    behind_backward: Messages = Messages()
    in_micro_batch: Messages = Messages()
    """Like those above they are sent in every micro-batch, but the computation waits for them."""
    behind_last_backward: Messages = Messages()
    after_backward: Messages = Messages()

    def in_step(self, micro_batches: int) -> Messages:
        each = self.behind_forward + self.behind_backward + self.in_micro_batch
        return micro_batches * each + self.behind_last_backward + self.after_backward

    def exposed_seconds(self, micro_batches: int, forward: float, backward: float) -> float:
        """How long a step waits for messages, if a micro-batch's forward and backward take so many seconds."""
        each = max(0, self.behind_forward.seconds - forward) + self.in_micro_batch.seconds
        late = self.behind_backward.seconds - backward
        in_last = max(0, late + self.behind_last_backward.seconds)
        return micro_batches * each + (micro_batches - 1) * max(0, late) + in_last + self.after_backward.seconds

    @classmethod
    def of(
        cls, need: ModelSizes, layout: Layout, machine: Machine, tokens: int, *, holds_gradients: bool = False
    ) -> "Communication":
        """For micro-batches with `tokens` on this rank. FSDP reduces only in the last if it `holds_gradients`."""
        exchanges = _exchanges(need, layout, machine, tokens)
        if layout.strategy != "shard":
            reduced, gathered = _replicated(need, layout, machine)
            return cls(in_micro_batch=exchanges, behind_last_backward=reduced, after_backward=gathered)

        shards = layout.shard_size or machine.processes
        trained, whole = need.whole.trained, need.whole

        def in_group(count: int, size: float) -> Messages:
            return _timed(count, size * (1 - 1 / shards), machine, span=shards) if size and shards > 1 else Messages()

        in_blocks = whole.trained + whole.frozen - need.outer.trained - need.outer.frozen
        quantized = need.bytes_per_quantized * (whole.quantized - need.outer.quantized)
        blocks = in_group(need.layers, DTYPES[machine.precision].itemsize * in_blocks + quantized)
        outer = in_group(1, unit_bytes(need, layout, machine)[0])
        of_blocks = in_group(need.layers, _FP32 * (trained - need.outer.trained))
        of_outer = in_group(1, _FP32 * need.outer.trained)
        in_each, in_last = (0, 1) if holds_gradients else (1, 0)
        return cls(
            behind_forward=blocks,
            behind_backward=bool(trained) * blocks + in_each * of_blocks,
            in_micro_batch=exchanges + outer + in_each * of_outer,
            behind_last_backward=in_last * of_blocks,
            after_backward=in_last * of_outer + _across_replicas(trained, shards, machine),
        )


def _replicated(need: ModelSizes, layout: Layout, machine: Machine) -> tuple[Messages, Messages]:
    """The reduction of the gradients, and under ZeRO-1 the all-gather of the new weights."""
    sharded, ranks = layout.strategy == "shard-optimizer", machine.processes
    itemsizes = (0, DTYPES[machine.precision].itemsize)
    reduced, both = (step_traffic(need.whole.trained, ranks, sharded=sharded, weight_itemsize=n) for n in itemsizes)
    return (
        _timed(reduced.messages, reduced.sent_bytes, machine, span=ranks),
        _timed(both.messages - reduced.messages, both.sent_bytes - reduced.sent_bytes, machine, span=ranks),
    )


def _across_replicas(trained: int, shards: int, machine: Machine) -> Messages:
    """Hybrid sharding's all-reduce. Each of a host's shards has a ring of its own."""
    replicas = machine.processes // shards
    if replicas == 1 or not trained:
        return Messages()
    sent = 2 * _FP32 * trained / shards * (1 - 1 / replicas)
    return _timed(1, sent, machine, span=machine.processes, sharing=min(shards, machine.devices_in_a_host))


def _exchanges(need: ModelSizes, layout: Layout, machine: Machine, tokens: int) -> Messages:
    """Context parallelism's all-to-alls. Between hosts, every device sends its own."""
    if (ranks := layout.context_parallel) == 1:
        return Messages()
    activations, savings = Activations(need, machine, context_parallel=ranks), layout.savings(need.layers)
    count, sent = _EXCHANGES_A_LAYER * activations.layer_passes(savings), activations.exchanged(tokens, savings)
    return _timed(count, sent, machine, span=ranks, sharing=machine.devices_in_a_host)


def _timed(count: int, sent: float, machine: Machine, *, span: int, sharing: int = 1) -> Messages:
    """Messages within `span` consecutive ranks. If they leave the host, `sharing` such streams share its link."""
    in_a_host = machine.processes <= machine.devices_in_a_host or machine.devices_in_a_host % span == 0
    latency, rate = _IN_A_HOST if in_a_host else _BETWEEN_HOSTS
    return Messages(count, sent, count * latency + sent * (1 if in_a_host else sharing) / rate)

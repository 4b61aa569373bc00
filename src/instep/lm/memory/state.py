"""The bytes of a model's frozen weights and of its optimizer's state. No other file knows how they are stored."""

from instep.devices.contract import DTYPES
from instep.devices.ops.quantized_moments import BYTES_AN_ELEMENT
from instep.engine.parallel.placement import SHARDS_QUANTIZED
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes

_ADAM_BYTES = 8
"""Two moments in fp32."""


def frozen_weight_bytes(need: ModelSizes, layout: Layout, machine: Machine) -> tuple[float, float]:
    """What one process holds of the frozen weights: on its device, and on the host."""
    compute = DTYPES[machine.precision].itemsize
    embedding = compute * embedding_on_host(need, layout)
    plain, quantized = compute * need.whole.frozen - embedding, need.bytes_per_quantized * need.whole.quantized
    if layout.strategy != "shard":
        return plain + quantized, embedding
    whole = 0 if SHARDS_QUANTIZED else quantized
    shard = (plain + quantized - whole) / (layout.shard_size or machine.processes)
    return (whole, shard + embedding) if layout.offload and not machine.on_host else (shard + whole, embedding)


def embedding_on_host(need: ModelSizes, layout: Layout) -> int:
    """The frozen parameters that never go to the device."""
    return need.separable_embedding if layout.host_embedding else 0


def dequantized_bytes(need: ModelSizes, machine: Machine) -> float:
    """What a 4-bit layer takes while it runs."""
    return DTYPES[machine.precision].itemsize * need.largest_quantized


def optimizer_state_bytes(need: ModelSizes) -> float:
    """The optimizer's state for the whole model, without the master weights."""
    quantized = need.in_long_rows if need.moments_in_8_bits else 0
    return _ADAM_BYTES * (need.whole.trained - quantized) + BYTES_AN_ELEMENT * quantized

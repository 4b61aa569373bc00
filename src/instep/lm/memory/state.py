"""The bytes of a model's frozen weights and of its optimizer's state. No other file knows how they are stored."""

from instep.devices.contract import DTYPES
from instep.devices.ops.quantized_moments import BYTES_AN_ELEMENT
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import QUANTIZED_BYTES, ModelSizes

_ADAM_BYTES = 8
"""Two moments in fp32."""


def frozen_weight_bytes(need: ModelSizes, layout: Layout, machine: Machine) -> tuple[float, float]:
    """What one process holds of the frozen weights: on its device, and on the host."""
    plain: float = DTYPES[machine.precision].itemsize * need.whole.frozen
    quantized = QUANTIZED_BYTES * need.whole.quantized
    if layout.strategy != "shard":
        return plain + quantized, 0
    plain /= machine.processes
    return (quantized, plain) if layout.offload and not machine.on_host else (plain + quantized, 0)


def optimizer_state_bytes(need: ModelSizes) -> float:
    """The optimizer's state for the whole model, without the master weights."""
    quantized = need.in_long_rows if need.moments_in_8_bits else 0
    return _ADAM_BYTES * (need.whole.trained - quantized) + BYTES_AN_ELEMENT * quantized

"""The gated activation of SwiGLU and GeGLU. Backward computes the result again, so that it need not be kept."""

import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.layers import Activation

_BLOCK = 1024


@triton.jit
def _activate(x, GELU: tl.constexpr):
    """The activation and its derivative. Both kinds are x * sigmoid(inner), since 1 + tanh(z) = 2 sigmoid(2z)."""
    if GELU:
        inner = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
        slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        inner = x
        slope = 1.0
    sigmoid = tl.sigmoid(inner)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * slope


@triton.jit
def _gate(
    gate, up, out, by_gate, by_up, WIDTH: tl.constexpr, STRIDE: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
):
    """Forward, or with `by_gate` and `by_up` also backward. Then `out` holds the result's gradient at the start."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    places, inside, results = row * STRIDE + column, column < WIDTH, out + row * WIDTH + column
    gates = tl.load(gate + places, inside, other=0.0).to(tl.float32)
    ups = tl.load(up + places, inside, other=0.0).to(tl.float32)
    activated, derivative = _activate(gates, GELU)
    if by_gate is not None:
        upstream = tl.load(results, inside, other=0.0).to(tl.float32)
        tl.store(by_gate + places, upstream * ups * derivative, inside)
        tl.store(by_up + places, upstream * activated, inside)
        tl.debug_barrier()  # every thread has read the gradient before any overwrites it
    tl.store(results, activated * ups, inside)


def gate(gates: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _launch(gates, up, activation, gates.new_empty(gates.shape), None, None)


def gate_backward(
    gates: Tensor, up: Tensor, activation: Activation, upstream: Tensor, by_gate: Tensor, by_up: Tensor
) -> Tensor:
    return _launch(gates, up, activation, upstream.contiguous(), by_gate, by_up)


def _launch(
    gates: Tensor, up: Tensor, activation: Activation, out: Tensor, by_gate: Tensor | None, by_up: Tensor | None
) -> Tensor:
    rows, width = gates.shape
    settings = width, gates.stride(0), activation == "gelu_tanh", _BLOCK
    _gate[(rows * -(-width // _BLOCK),)](gates, up, out, by_gate, by_up, *settings, num_warps=4)
    return out

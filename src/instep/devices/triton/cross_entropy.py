"""Cross-entropy over a chunk of logits: log-probabilities, entropies and logit gradients in one launch.

One program takes a token. It reads the logits once for the softmax's sums (Milakov and Gimelshein's online softmax),
and once more to write the gradients, over the logits where the dtypes allow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops.layers import LogitReadings

_RUN = 8
"""Neighbouring logits that share a running maximum. They lie in one thread, so the loop waits for no other."""
_MOST_RUNS = 1024
_LOWEST = tl.constexpr(-1e30)
"""Stands for minus infinity, whose difference from itself would be NaN."""


@triton.jit
def _tanh(x):
    """Near zero the formula would cancel, so the series is used there."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _transform(logits, scale, soft_cap):
    scaled = logits.to(tl.float32) * scale
    if soft_cap is not None:
        scaled = soft_cap * _tanh(scaled * (1 / soft_cap))
    return scaled


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _read(
    logits,
    targets,
    log_probs,
    entropies,
    grads,
    scale,
    soft_cap,
    VOCABULARY: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row).to(tl.int32)
    is_token = (target >= 0) & (target < VOCABULARY)
    chosen = _transform(tl.load(logits + target, is_token, other=0.0), scale, soft_cap)
    tile = tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]

    # With d = logit - highest, `mass` is the sum of exp(d), and `moment` that of d * exp(d).
    highest = tl.full((RUNS,), _LOWEST, tl.float32)
    mass, moment = tl.zeros((RUNS,), tl.float32), tl.zeros((RUNS,), tl.float32)
    for start in range(0, VOCABULARY, RUNS * RUN):
        inside = start + tile < VOCABULARY
        values = _transform(tl.load(logits + start + tile, inside, other=0.0), scale, soft_cap)
        values = tl.where(inside, values, _LOWEST)
        raised = tl.maximum(highest, tl.max(values, 1))
        shift, below = highest - raised, values - raised[:, None]
        shrink, powers = tl.exp(shift), tl.exp(below)
        if entropies is not None:
            moment = shrink * (moment + shift * mass) + tl.sum(powers * below, 1)
        mass = shrink * mass + tl.sum(powers, 1)
        highest = raised
    top = tl.max(highest, 0)
    lag = highest - top
    total = tl.sum(tl.exp(lag) * mass, 0)
    tl.store(log_probs + row, tl.where(is_token, chosen - top - tl.log(total), float("nan")))
    if entropies is not None:
        tl.store(entropies + row, tl.log(total) - tl.sum(tl.exp(lag) * (moment + lag * mass), 0) / total)

    if grads is not None:
        grads += row * VOCABULARY
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        for start in range(0, VOCABULARY, RUNS * RUN):
            inside = start + tile < VOCABULARY
            values = _transform(tl.load(logits + start + tile, inside, other=0.0), scale, soft_cap)
            result = tl.exp(values - top) * (1 / total) - tl.where(start + tile == target, 1.0, 0.0)
            if soft_cap is not None:
                ratio = values * (1 / soft_cap)
                result *= 1 - ratio * ratio
            tl.store(grads + start + tile, result, inside)


def read_logits(
    logits: Tensor, targets: Tensor, scale: float, soft_cap: float | None, entropy: bool, grad_dtype: torch.dtype | None
) -> LogitReadings:
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    log_probs = logits.new_empty(rows, dtype=torch.float32)
    entropies = torch.empty_like(log_probs) if entropy else None
    grads = None
    if grad_dtype is not None:
        grads = logits if grad_dtype == logits.dtype else torch.empty_like(logits, dtype=grad_dtype)
    runs = min(_MOST_RUNS, max(64, triton.next_power_of_2(vocabulary) // _RUN))
    settings = float(scale), None if soft_cap is None else float(soft_cap), vocabulary, runs, _RUN
    _read[(rows,)](logits, targets.contiguous(), log_probs, entropies, grads, *settings, num_warps=runs // 64)
    return log_probs, entropies, grads

"""The AdamW kernel against torch's AdamW, and with 8-bit moments against the plain path."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from instep.devices.gpu.adamw import TritonAdamW
from instep.devices.ops.adamw import AdamWKernels, AdamWStep, Swept, zero_moments
from instep.devices.trial import relative_error
from instep.devices.triton import adamw as kernel
from instep.engine.optim.adamw import AdamW, AdamW8bit
from tests.engine.adamw_weights import SETTINGS, give_gradients, weights_in_groups
from tests.hearing import notices

# Several tiles, ragged blocks and short rows. The last four are left to the plain path, or to nobody.
SHAPES = [(5, 40), (21, 328), (2, 3, 128), (64, 8), (2056,), (8,), (3, 35), (7,), (), (0, 64)]
FACTORS = [0.25, 1.0, 0.5]


def trained(kind, kernels, device, dtype=None):
    weights, groups = weights_in_groups(SHAPES, device)
    accelerator = SimpleNamespace(adamw_kernels=lambda device: kernels(lambda tensor: tensor.to(device), fused=True))
    optimizer = kind(groups, accelerator, **SETTINGS)
    working = {weight: torch.full_like(weight, torch.nan, dtype=dtype) for weight in weights} if dtype else {}
    for step, factor in enumerate(FACTORS):
        give_gradients(weights, step)
        optimizer.step(grad_factor=factor, working=working)
    return weights, [optimizer.state[weight] for weight in weights], list(working.values())


@pytest.fixture
def launches(monkeypatch):
    """The number of weights in each launch."""
    counts, sweep = [], kernel.sweep
    monkeypatch.setattr(kernel, "sweep", lambda ws, *rest, **named: (counts.append(len(ws)), sweep(ws, *rest, **named)))
    return counts


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_it_is_torchs_adamw_on_clipped_gradients(device, launches, dtype):
    with notices() as said:
        weights, states, working = trained(AdamW, TritonAdamW, device, dtype)
    expected, groups = weights_in_groups(SHAPES, device)
    reference = torch.optim.AdamW(groups, **SETTINGS)
    for step, factor in enumerate(FACTORS):
        give_gradients(expected, step, factor)
        reference.step()
    assert not said and launches[3:] == [4, 2, 3, 2, 1, 3, 2]  # the trial's come first; one weight falls a step behind
    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-7)
    close(weights, expected)
    close([weight.grad for weight in weights], [weight.grad for weight in expected], atol=0)
    close(states, [reference.state[weight] for weight in expected])
    if dtype:
        torch.testing.assert_close(working, [weight.to(dtype) for weight in weights])


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_with_8_bit_moments_it_is_the_plain_path(device, launches, dtype):
    with notices() as said:
        weights, states, working = trained(AdamW8bit, TritonAdamW, device, dtype)
    expected, expected_states, _ = trained(AdamW8bit, AdamWKernels, device)
    assert not said and launches.count(3) >= 4
    assert relative_error(weights, expected) < 1e-4
    for key in ("exp_avg", "exp_avg_sq", "exp_avg_base", "exp_avg_sq_base"):
        found, plain = (torch.cat([own[key].flatten() for own in each[:3]]) for each in (states, expected_states))
        assert (found != plain).sum() <= 2, key  # a last bit may tip a rounding
    if dtype:
        torch.testing.assert_close(working, [weight.to(dtype) for weight in weights], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_a_broken_kernel_is_dropped_before_it_meets_a_weight(device, monkeypatch, kind):
    def without_bias_correction(weights, step, send, sweep=kernel.sweep, **named):
        sweep(weights, replace(step, number=1000), send, **named)

    monkeypatch.setattr(kernel, "sweep", without_bias_correction)
    with notices() as said:
        weights, _, _ = trained(kind, TritonAdamW, device)
    assert said and all("AdamW kernel is not usable here" in text for text in said)
    torch.testing.assert_close(weights, trained(kind, AdamWKernels, device)[0], rtol=0, atol=0)


@pytest.mark.parametrize("quantized", [False, True])
def test_one_kernel_with_wide_accesses_serves_any_weights(compiled, quantized):
    for count, shape in [(1, (128256, 4096)), (16, (16, 896)), (3, (8, 14336, 4096))]:
        master = torch.empty(shape, device="meta")
        weight = Swept(master, master, zero_moments(master, quantized=quantized), master.bfloat16())
        step = AdamWStep(count, 1, (0.9, 0.95), 1e-8, 0, 1)
        kernel.sweep([weight] * count, step, lambda tensor: tensor, quantized=quantized)
    (only,) = compiled
    if "ptx" in only.asm:
        assert only.asm["ptx"].count("ld.global.v4") >= (4 if quantized else 8) and "st.local" not in only.asm["ptx"]

"""Experts as grouped matmuls, against transformers' loop over them and peft's merged stacks."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import instep
from instep.devices.cpu.accelerator import Cpu
from instep.devices.ops import grouped_matmul
from instep.devices.ops.layers import LayerKernels
from instep.devices.trial import relative_error
from instep.engine.blocks import Stage, has_transform
from instep.engine.microbatch.budget import Savings
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.experts.stacks import experts_in
from instep.lm.forward.patch_layers import fuse
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.model_source import find_model
from instep.testing.sim import simulate
from tests.agreement import assert_same_step, gradients
from tests.hearing import notices
from tests.lm.mixtures import MIXTURES, mixture, scaled_mixture
from tests.lm.peaks import estimate_over_peak
from tests.lm.steps import BATCHES, assert_agrees, tuned_steps
from tests.quantized import save_wide

IDS = torch.arange(14).view(2, 7) * 5
COMPILED = Cpu().layer_kernels()


def step_of(model, ids=IDS):
    """The loss and gradients, and the 3-dimensional tensors that backward needed beside the parameters."""
    kept, own = [], {parameter.data_ptr() for parameter in model.parameters()}

    def note(tensor):
        if tensor.dim() == 3 and len(tensor) == 6 and tensor.data_ptr() not in own:
            kept.append(tensor.shape)
        return tensor

    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return (loss.item(), gradients(model.named_parameters())), kept


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_grouped_experts_agree_with_the_models_own_and_keep_no_stack(family, method):
    model = mixture(family, method)
    expected, merged = step_of(model)
    with torch.no_grad():
        one_token = model(IDS[:1, :1], use_cache=False).logits  # most experts have no row
    assert merged or method != "lora" or family != "llama4"
    for kernels in (LayerKernels(), COMPILED):
        model = mixture(family, method)
        with notices() as said:
            assert fuse(model, kernels)
            found, kept = step_of(model)
        assert_same_step(found, expected)
        assert not kept and not said
        with torch.no_grad():
            torch.testing.assert_close(model(IDS[:1, :1], use_cache=False).logits, one_token, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kernels", [LayerKernels(), COMPILED], ids=["portable", "compiled"])
def test_in_bf16_they_are_as_near_to_fp32_as_rounding_allows(kernels):
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        model = mixture("gpt_oss", "lora", rank=1).to(dtype)
        if dtype == torch.bfloat16:
            fuse(model, kernels)
        module = experts_in(model)[0].module.requires_grad_()
        x, weights = (torch.arange(9.0 * n).sin().view(9, n).to(dtype).requires_grad_() for n in (32, 2))
        output = module(x, torch.arange(18).view(9, 2) % 5, weights)
        parameters = [parameter for _, parameter in sorted(module.named_parameters())]
        results.append([output, *torch.autograd.grad(output.square().sum(), [x, weights, *parameters])])
    assert relative_error(results[1], results[0]) < 0.03


@pytest.mark.parametrize(
    ("family", "method", "size", "device", "layout"),
    [
        ("gpt_oss", "full", 2, "cpu", {}),
        ("llama4", "lora", 1, "cpu", {"activation_checkpointing": True}),
        ("qwen3_moe", "lora", 2, "sim", {"strategy": "shard", "activation_checkpointing": True}),
    ],
)
def test_a_step_agrees_with_the_plain_loop(ranks, family, method, size, device, layout):
    make = partial(mixture, family, method)
    assert_agrees(ranks(size, device).run(partial(tuned_steps, **layout), make, 100), make)


def test_the_host_never_waits_for_a_layer_of_experts(ranks):
    def waits(world):
        lm = make_language_model(mixture("gpt_oss", "lora"), torch.optim.SGD, world)
        with simulate() as device:
            lm.engine.step(BATCHES[1], lm.forward.loss, load=lm.forward.load)
            return device.synchronizations.total()

    assert ranks(1, "sim").run(waits) == [1]


def test_a_wrong_kernel_of_torchs_gives_way_to_a_loop(monkeypatch):
    model, kernel = mixture("gpt_oss", "lora"), F.grouped_mm
    expected, _ = step_of(model)
    monkeypatch.setattr(F, "grouped_mm", lambda left, right, offs: kernel(left, right, offs=offs) * right.dim() / 3)
    grouped_matmul._has_kernel.cache_clear()
    try:
        fuse(model, LayerKernels())
        with notices() as said:
            assert_same_step(step_of(model)[0], expected)
    finally:
        grouped_matmul._has_kernel.cache_clear()
    assert len(said) == 1 and "experts run one after another" in said[0]


def test_experts_that_do_more_than_their_form_says_keep_their_own_code(monkeypatch):
    model = mixture("qwen3_moe")
    experts = experts_in(model)[0].module
    own = type(experts).forward
    monkeypatch.setattr(type(experts), "forward", lambda *arguments: own(*arguments).tanh())
    monkeypatch.setattr(Cpu, "layer_kernels", lambda _: LayerKernels())
    with instep.start("cpu") as world, notices() as said:
        assert choose_fast_paths(model, world).fast_paths.packing
    assert not has_transform(experts, Stage.KERNELS) and "changed its log-probabilities" in said[0]


def test_experts_of_an_unknown_form_are_named():
    model = mixture("qwen3_moe")
    for experts in experts_in(model):
        del experts.base.has_gate
    with notices() as said:
        assert not fuse(model, LayerKernels())
    assert "Qwen3MoeExperts" in said[0]


def test_a_mixture_with_adapters_peaks_within_a_tenth_of_the_estimate(ranks):
    layouts = [Layout(expected=savings) for savings in (Savings(), Savings(4))]
    (ratios,) = ranks(1, "sim").run(
        estimate_over_peak, "lora", "bf16", layouts, 512, partial(scaled_mixture, "qwen3_moe")
    )
    assert ratios == pytest.approx([1, 1], abs=0.1)


def backing(tensor):
    """The inode that a tensor is mapped from, or 0, and the kilobytes of its mapping that are this process's own."""
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        span, *rest = line.split()
        if "-" in span and tensor.data_ptr() in range(*(int(bound, 16) for bound in span.split("-"))):
            return int(rest[3]), int(next(line for line in lines if line.startswith("Anonymous")).split()[1])
    raise AssertionError("the tensor is in no mapping")


def loaded_experts(world, folder, can_share, **settings):
    spec = ModelSpec(find_model(folder), lora=Lora(2, 2), **settings)
    refusing = mock.patch.object(os, "memfd_create", side_effect=OSError("refused"))
    with notices() as said, nullcontext() if can_share or world.rank else refusing:
        model = build_model(spec, "auto", world=world)
    torch.testing.assert_close(dict(model.state_dict()), dict(build_model(spec, "auto").state_dict()), rtol=0, atol=0)
    make_language_model(model, torch.optim.SGD, world)
    return [backing(weight) for experts in experts_in(model) for weight in experts.base.parameters()], said


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has anonymous files")
@pytest.mark.parametrize("settings", [{}, {"quantize": "nf4", "quantize_experts": True}], ids=["plain", "4-bit"])
def test_the_ranks_of_a_host_share_one_copy_of_the_experts(ranks, tmp_path, settings):
    load = partial(loaded_experts, folder=save_wide(tmp_path / "model", "qwen3_moe"), **settings)
    first, second = ranks(2).run(partial(load, can_share=True))
    assert first == second and first[0] and not first[1]
    assert all(inode and not own for inode, own in first[0])
    if not settings:
        for found, said in ranks(2).run(partial(load, can_share=False)):
            assert not all(inode for inode, _ in found) and "each holds a copy" in said[0]

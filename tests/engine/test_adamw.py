"""The recipes' AdamW against torch's, and its 8-bit moments against exact ones."""

from functools import partial

import pytest
import torch
from torch import nn

from instep.devices.cpu.accelerator import Cpu
from instep.devices.ops import adamw as sweeps
from instep.devices.ops import quantized_moments
from instep.devices.trial import relative_error
from instep.engine.optim.adamw import AdamW, AdamW8bit
from instep.testing.sim import simulate
from tests.engine.adamw_weights import SETTINGS, give_gradients, weights_in_groups
from tests.engine.strategies import BATCHES, engine_of, predictions, whole_weights
from tests.engine.toy import Toy, toy_step

SHAPES = [(5, 40), (21, 328), (2, 3, 128), (64, 8), (300,), (), (0, 64)]


def own(world, kind=AdamW):
    return lambda parameters: kind([{"params": parameters, "weight_decay": 0.1}], world.accelerator, **SETTINGS)


@pytest.mark.parametrize(
    ("size", "device", "strategy", "precision", "offload"),
    [
        (1, "cpu", "replicate", "fp32", False),
        (1, "cpu", "replicate", "fp16", False),
        (3, "cpu", "shard-optimizer", "bf16", False),
        (3, "cpu", "shard", "bf16", True),
        (1, "sim", "replicate", "bf16", False),
        (1, "sim", "replicate", "fp16", True),
        (1, "sim", "shard", "bf16", True),
        (2, "sim", "shard-optimizer", "bf16", True),
    ],
)
def test_one_sweep_is_clipping_torchs_adamw_and_the_cast(ranks, size, device, strategy, precision, offload):
    def train(world, optimizer, offload):
        model = Toy()
        model.register_forward_pre_hook(lambda module, inputs: inputs[0].to(module.out.weight.dtype))
        options = {"precision": precision, "working_copies": True, "offload": offload, "max_grad_norm": 0.5}
        engine = engine_of(world, strategy, optimizer, model, **options)
        engine.keep_average(0.5)
        reports = [toy_step(engine, [row.to(world.device) for row in batch]) for batch in BATCHES]
        assert all(report.grad_norm > 1 for report in reports)
        state = engine.state_dict()
        assert {name: float(slots["step"]) for name, slots in state["optimizer"].items() if "bias" in name} == {
            "blocks.0.0.bias": 3,
            "blocks.1.0.bias": 3,
            "out.bias": 3,
            "rare.bias": 2,
        }
        optimizer = {name: {key: t.cpu() for key, t in slots.items()} for name, slots in state["optimizer"].items()}
        average = {name: tensor.cpu() for name, tensor in state["average"].items()}
        return whole_weights(engine), optimizer, average, engine.gradients(), predictions(engine)

    def compare(world):
        torchs = partial(torch.optim.AdamW, weight_decay=0.1, **SETTINGS)
        torch.testing.assert_close(train(world, own(world), offload), train(world, torchs, False))

    ranks(size, device).run(compare)


def stepped(kind, steps, shapes=SHAPES, **settings):
    weights, groups = weights_in_groups(shapes)
    optimizer = kind(groups, Cpu(), **SETTINGS | settings)
    for step in range(steps):
        give_gradients(weights, step)
        optimizer.step(grad_factor=0.5)
    return weights, optimizer


def test_8_bit_moments_move_the_weights_as_exact_ones_do_and_small_tensors_exactly():
    start, exact, rounded = (stepped(kind, steps)[0] for kind, steps in [(AdamW, 0), (AdamW, 40), (AdamW8bit, 40)])
    moves = [[after - before for after, before in zip(each, start, strict=True)] for each in (rounded, exact)]
    assert 0.001 < relative_error(moves[0][:3], moves[1][:3]) < 0.1
    torch.testing.assert_close(rounded[3:], exact[3:], rtol=0, atol=0)


def test_8_bit_moments_take_what_was_reserved_which_is_about_two_bytes_a_weight():
    (weight,), optimizer = stepped(AdamW8bit, 1, [(64, 1024)])
    held = sum(tensor.nbytes for key, tensor in optimizer.state[weight].items() if key != "step")
    assert held == optimizer.state_bytes() == (2 + 4 / 128) * weight.numel()


@pytest.mark.parametrize("later", [0.0, 1.5])
def test_a_change_far_below_one_level_a_step_still_adds_up(later):
    """With beta2 = 0.999, a step moves the second moment by a hundredth of a level."""
    weight = nn.Parameter(torch.zeros(1, 128))
    optimizer = AdamW8bit([{"params": [weight]}], Cpu(), lr=0.0, betas=(0.9, 0.999))
    state = optimizer.state[weight] = {"step": torch.tensor(0.0), **quantized_moments.zeros_for(weight)}
    quantized_moments.encode(torch.ones(1, 1, 128), torch.ones(1, 1, 128), torch.zeros(2, 1).int(), state)
    for _ in range(700):
        weight.grad = torch.full((1, 128), later)
        optimizer.step()
    first, second = quantized_moments.decode(state)
    assert float(first.mean()) == pytest.approx(later, abs=0.02)
    assert float(second.mean()) == pytest.approx(later**2 + (1 - later**2) * 0.999**700, rel=0.05)


def test_a_gradient_far_below_its_neighbours_never_gets_a_larger_step_than_adamw_gives():
    weight = nn.Parameter(torch.zeros(1, 128))
    optimizer = AdamW8bit([{"params": [weight]}], Cpu(), lr=1.0, betas=(0.9, 0.95))
    sizes = torch.cat([torch.logspace(3, -9, 127), torch.zeros(1)])
    for _ in range(30):
        weight.grad = sizes[None].clone()
        optimizer.step()
    steps = -weight.detach()[0] / 30
    assert steps.max() < 1.25 and steps[sizes > 0.05].min() > 0.8 and steps[-1] == 0


def test_8_bit_moments_depend_neither_on_pieces_nor_on_shards_nor_on_strides(monkeypatch):
    def updated(cut):
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(4, 6, 5, 200, generator=generator)
        weights = [nn.Parameter(part) for part in cut(values[0])]
        optimizer = AdamW8bit([{"params": weights}], Cpu(), **SETTINGS)
        for gradient in values[1:]:
            for weight, part in zip(weights, cut(gradient), strict=True):
                weight.grad = part
            optimizer.step()
        return torch.cat(weights)

    whole = updated(lambda values: [values])
    assert relative_error([updated(lambda values: values.split([1, 5, 0]))], [whole]) < 1e-6
    assert relative_error([updated(lambda values: [values.mT.contiguous().mT])], [whole]) < 1e-6
    for limit in (2000, 450, 10):
        monkeypatch.setattr(sweeps, "_PIECE_ON_HOST", limit)
        assert relative_error([updated(lambda values: [values])], [whole]) < 1e-6


def test_the_temporaries_of_8_bit_moments_are_those_of_one_piece(ranks):
    def peak(world):
        (weight,), groups = weights_in_groups([(8, 512, 1000)], world.device)
        optimizer = AdamW8bit(groups, world.accelerator, **SETTINGS)
        give_gradients([weight], 0)
        usual, sweeps._PIECE_ON_DEVICE = sweeps._PIECE_ON_DEVICE, 1 << 17
        try:
            with simulate() as device:
                optimizer.step()
                return (device.peak - device.used) / (1 << 17), device.synchronizations.total()
        finally:
            sweeps._PIECE_ON_DEVICE = usual

    bytes_an_element, waits = ranks(1, "sim").run(peak)[0]
    assert bytes_an_element < 32 and waits == 0

"""The bodies of the GPU tests. They take any device, so tests/devices runs them where there is no GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

import instep
from instep.devices import trial
from instep.engine.events import EngineEvent
from instep.recipes.config import SftConfig
from instep.recipes.harness.run import run_recipe
from instep.workflows.doctor.run import run_checks
from tests.tiny import read_metrics


def relative_error(actual, expected):
    actual, expected = (
        torch.cat([each.detach().cpu().float().flatten() for each in side]) for side in (actual, expected)
    )
    return float((actual - expected).norm() / expected.norm())


def train(world, settings, run, **changes):
    run_recipe("sft", SftConfig(**settings | changes, out=run), world)
    return read_metrics(run)


def doctor_passes(world):
    failed = [result for result in run_checks(world, None) if result.status != "passed"]
    assert not failed, failed


def half_precision_stays_near_fp32(world, settings, run, reference, precision):
    lines, expected = train(world, settings, run, precision=precision), read_metrics(reference)
    assert lines[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.05)
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=0.02)
    assert lines[0]["loss"] != expected[0]["loss"]
    assert all(line["peak_memory"] > 0 for line in lines)


def micro_batches_never_wait_for_the_device(world, settings, run, waits_so_far):
    """`waits_so_far()` counts by "file:line". From each step's first forward to its last backward, none may be ours."""
    before, after, micro_batches = {}, {}, []

    def listen(event):
        if event.phase == "forward":
            before.setdefault(event.step, waits_so_far())
        if event.phase == "accumulate":
            after[event.step] = waits_so_far()
            micro_batches.append(event.step)

    with world.hooks.listening(EngineEvent, listen):
        train(world, settings, run, precision="bf16")
    assert len(micro_batches) > len(before)

    def ours(waits):
        return [place for place in waits if place.startswith(str(Path(instep.__file__).parent))]

    assert ours(waits_so_far()), "reading the loss must count, or nothing does"
    found = [place for step in before for place in ours(after[step] - before[step])]
    # An attention kernel is tried at its first call, which falls in step 1.
    assert [place for place in found if not place.startswith(trial.__file__)] == []


def running_out_of_memory_changes_nothing(world):
    """The device must be capped at 200 MB beyond what it holds. Each item takes 16 MB, and more in backward."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1 << 16, bias=False)
    expected = 2 * model.weight.detach() * 64 * np.mean([item**2 for item in range(8)])
    engine = instep.Engine(model, lambda parameters: torch.optim.SGD(parameters, lr=0.0), world=world)

    def loss(model, items):
        return model(torch.tensor(items).float().repeat_interleave(64).to(world.device)[:, None]).square().sum()

    assert engine.step(range(8), loss).retries > 0
    assert relative_error([engine.parameters()["weight"].grad], [expected]) < 1e-5

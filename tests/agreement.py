"""What it means for two runs to agree, in fp32."""

import pytest
import torch

MACHINE_DEPENDENT = ("seconds", "tokens_per_second", "mfu", "peak_memory")
"""The metrics that two equal runs differ in."""


def gradient_error(found, expected):
    """The relative L2 distance between two whole gradients, given by parameter name."""
    assert {name for name, grad in found.items() if grad is not None} == {
        name for name, grad in expected.items() if grad is not None
    }
    pairs = [(found[name].double(), grad.double()) for name, grad in expected.items() if grad is not None]
    size = torch.stack([reference.norm() for _, reference in pairs]).norm()
    return float(torch.stack([(own - reference).norm() for own, reference in pairs]).norm() / size)


def assert_same_step(found, expected):
    """Each is a loss and its gradients."""
    assert found[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
    assert gradient_error(found[1], expected[1]) < 1e-5


def gradients(parameters):
    return {name: None if p.grad is None else p.grad.detach().cpu().clone() for name, p in dict(parameters).items()}


def assert_same_run(found, expected):
    """Each is the lines of a metrics.jsonl."""
    for key in ("step", "tokens", "trained_tokens", "lr", "epoch"):
        assert [line[key] for line in found] == [line[key] for line in expected], key
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in found[:5]] == pytest.approx([line[key] for line in expected[:5]], rel=1e-4), key
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], rel=2e-3)
    evaluated = [{line["step"]: line["eval_loss"] for line in run if "eval_loss" in line} for run in (found, expected)]
    assert evaluated[0] == pytest.approx(evaluated[1], rel=1e-3)

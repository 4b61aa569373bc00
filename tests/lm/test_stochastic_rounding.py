"""Stochastic rounding keeps, on average, an update that rounding to the nearest value would lose."""

import pytest
import torch
from safetensors.torch import load_file

from instep.lm.hf.stochastic_rounding import rounded
from instep.seeds import derive_seed
from instep.training.checkpoint.format import folder_of
from tests.recipes.runs import Runs
from tests.tiny import save_tiny_model


def fraction_kept(start, exact, found):
    change = (exact - start.float()).flatten()
    return float((found.float() - start.float()).flatten() @ change / (change @ change))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_change_below_half_a_step_survives_on_average(dtype):
    torch.manual_seed(0)
    start = torch.randn(500, 400).to(dtype)
    exact = start.float() * (1 + torch.finfo(dtype).eps / 8 * torch.randn(500, 400).sign())
    found = rounded(exact, dtype, "name")
    assert fraction_kept(start, exact, exact.to(dtype)) == 0
    assert fraction_kept(start, exact, found) == pytest.approx(1, abs=0.03)
    assert (found.view(torch.int16) - start.view(torch.int16)).abs().max() == 1
    assert torch.equal(found, rounded(exact, dtype, "name")) and not torch.equal(found, rounded(exact, dtype, "other"))


def test_values_that_the_dtype_holds_stay_as_they_are():
    values = torch.tensor([0.0, 1.0, -2.5, torch.inf, -torch.inf, torch.nan, torch.finfo(torch.bfloat16).max])
    torch.testing.assert_close(rounded(values, torch.bfloat16, "").float(), values, rtol=0, atol=0, equal_nan=True)


def test_an_export_in_bf16_keeps_a_small_update(ranks, tmp_path):
    runs = Runs(tmp_path, ranks)
    runs.finish("run", model=save_tiny_model(tmp_path / "source", dtype=torch.bfloat16), steps=2, lr=1e-4, eval_data=())
    start, found = (load_file(tmp_path / folder / "model.safetensors") for folder in ("source", "run/model"))
    exact = load_file(folder_of(tmp_path / "run/checkpoints", 2) / "model.weights.safetensors")
    start, exact, found = (
        torch.cat([tensors[prefix + name].flatten() for name in start])
        for tensors, prefix in ((start, ""), (exact, "weights/"), (found, ""))
    )
    assert found.dtype == torch.bfloat16 and fraction_kept(start, exact, exact.bfloat16()) < 0.5
    assert fraction_kept(start, exact, found) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_draws_are_those_that_stored_runs_began_with(dtype):
    torch.manual_seed(0)
    exact = torch.randn(200_003) * torch.logspace(-44, 4, 200_003)
    near = exact.to(dtype)
    far = torch.nextafter(near, torch.full_like(exact, torch.inf).copysign(exact - near).to(dtype))
    draws = torch.rand(len(exact), generator=torch.Generator().manual_seed(derive_seed(0, "rounding", "name")))
    expected = torch.where(draws < (exact - near) / (far.float() - near), far, near)
    assert torch.equal(rounded(exact, dtype, "name"), expected) and not torch.equal(near, expected)

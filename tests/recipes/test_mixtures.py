"""Recipes on a mixture of experts: the load-balancing loss and the experts' load, through a resume."""

import pytest

from instep.testing.faults import Fault
from tests.agreement import assert_same_run
from tests.lm.mixtures import MIXTURES
from tests.recipes.runs import Runs
from tests.tiny import pairs, save_tiny_model


def test_a_balanced_run_resumes_on_another_layout(ranks, tmp_path):
    runs = Runs(tmp_path, ranks, "dpo", pairs)
    runs.refused("dense", "is no mixture of experts", router_aux_loss_coef=0.1)
    runs.settings |= {"model": save_tiny_model(tmp_path / "mixture", config=MIXTURES["qwen3_moe"]()), "steps": 3}
    runs.settings |= {"router_aux_loss_coef": 0.1, "lora_rank": 2, "batch_size": 3}
    expected = runs.finish("whole")
    runs.attempt("resumed", 2, [Fault("sigterm", step=2)], micro_tokens=80)
    runs.refused("resumed", "--router-aux-loss-coef was", router_aux_loss_coef=0)
    found = runs.finish("resumed")
    assert_same_run(found, expected)
    for key in ("aux_loss", "expert_load", "idle_experts"):
        assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], rel=1e-3)
    assert all(line["expert_load"] > 1 for line in found)

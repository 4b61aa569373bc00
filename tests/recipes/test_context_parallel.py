"""Every recipe gives the same run when its rows are divided. INSTEP_TEST_ALL_LAYOUTS=1 tries each on every mesh."""

import os

import pytest

from instep.testing.faults import Fault
from instep.workflows.evaluate import evaluate
from tests.agreement import assert_same_run
from tests.ranks import RankFailure
from tests.recipes.strategies import assert_agree, runs_of, traced

MESHES = {
    "2": {"size": 2, "context_parallel": 2},
    "2 x 2": {"size": 4, "context_parallel": 2, "strategy": "shard-optimizer"},
    "2 x 2, sharded": {"size": 4, "context_parallel": 2, "strategy": "shard"},
    "4, with two key heads": {"size": 4, "context_parallel": 4, "activation_checkpointing": True},
    "2, on a device": {"size": 2, "context_parallel": 2, "device": "sim", "offload_activations": True, "offload": True},
}
IS_SWEEP = bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS"))
CASES = {("ppo", None): ["2"]}
if IS_SWEEP:
    CASES |= {(command, None): list(MESHES) for command in ("sft", "reward", "dpo", "ppo", "grpo")}
    CASES |= {("sft", 2): ["2, on a device"], ("dpo", 2): ["2 x 2, sharded"], ("grpo", 2): ["2 x 2, sharded"]}


@pytest.mark.parametrize(("command", "lora_rank"), CASES)
def test_a_recipe_agrees_with_one_process(ranks, tmp_path, command, lora_rank):
    runs = runs_of(command, tmp_path, ranks)
    runs.settings |= {"lora_rank": lora_rank, "batch_size": 6 if command == "grpo" else 3}  # two groups can't halve it
    expected = traced(runs, "alone", 1)
    for name in CASES[command, lora_rank]:
        assert_agree(traced(runs, name, **MESHES[name]), expected)
        assert (
            f'"context_parallel": {MESHES[name]["context_parallel"]}' in (tmp_path / name / "status.json").read_text()
        )


@pytest.mark.skipif(not IS_SWEEP, reason="it costs a pool of ranks")
def test_a_run_that_is_killed_on_one_mesh_resumes_on_another_and_is_evaluated_on_a_third(ranks, tmp_path):
    runs = runs_of("sft", tmp_path, ranks)
    runs.settings |= {"steps": 5, "batch_size": 5, "save_every": 1, "eval_every": 5}
    with pytest.raises(RankFailure, match="its process ended") as failure:
        runs.attempt("moved", 4, [Fault("kill", 3, 4, "backward")], context_parallel=2, strategy="shard")
    assert [outcome.error.ranks for outcome in failure.value.outcomes[:3]] == [(3,)] * 3  # in its group or not
    assert 0 < runs.steps("moved")[-1] < 4
    assert_same_run(runs.finish("moved", 4, context_parallel=4), runs.finish("alone"))

    def measure(world, degree):
        return evaluate(str(tmp_path / "moved"), world, context_parallel=degree, precision="fp32")["eval_loss"]

    assert ranks(4).run(measure, 2) == pytest.approx(4 * ranks(1).run(measure, 1), rel=1e-5)


def test_a_degree_that_does_not_divide_the_ranks_is_refused(ranks, tmp_path):
    runs_of("sft", tmp_path, ranks).refused("run", "--context-parallel is 3, but 2 ranks", 2, context_parallel=3)

"""A recipe gives the same run on four ranks as two sharding groups of two. INSTEP_TEST_ALL_LAYOUTS=1 tries each."""

import os

import pytest

from instep.testing.faults import Fault
from tests.ranks import RankFailure
from tests.recipes.strategies import assert_agree, runs_of, traced

RECIPES = [("grpo", None), ("sft", None), ("reward", 2), ("dpo", None), ("ppo", 2)]


@pytest.mark.parametrize(
    ("command", "lora_rank"), RECIPES if os.environ.get("INSTEP_TEST_ALL_LAYOUTS") else RECIPES[:1]
)
def test_hybrid_sharding_agrees_with_one_process(ranks, tmp_path, command, lora_rank):
    runs = runs_of(command, tmp_path, ranks)
    runs.settings |= {"batch_size": 6 if command == "grpo" else 5, "lora_rank": lora_rank}
    assert_agree(traced(runs, "hybrid", 4, shard_size=2), traced(runs, "alone", 1))
    assert '"shard_size": 2' in (tmp_path / "hybrid" / "status.json").read_text()


def test_a_run_that_is_killed_on_one_mesh_goes_on_on_another(ranks, tmp_path):
    runs = runs_of("sft", tmp_path, ranks)
    runs.settings |= {"steps": 4, "batch_size": 5, "save_every": 1}
    runs.refused("moved", "--shard-size is 3, but 4 ranks", 4, shard_size=3)
    with pytest.raises(RankFailure, match="rank 3: its process ended"):
        runs.attempt("moved", 4, [Fault("kill", rank=3, step=3, phase="backward")], shard_size=2)
    assert runs.steps("moved")
    lines, expected = runs.finish("moved", 3, strategy="shard"), runs.finish("alone")
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=1e-4)

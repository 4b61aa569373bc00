"""Recipes give the same run with offloaded activations and tiles. INSTEP_TEST_ALL_LAYOUTS=1 tries all of them."""

import os

import pytest

from instep.errors import InputError
from instep.recipes.config import SftConfig
from tests.recipes.strategies import assert_agree, runs_of, traced

CASES = [("dpo", 2, "shard")]
if os.environ.get("INSTEP_TEST_ALL_LAYOUTS"):
    CASES += [
        ("grpo", None, "replicate"),
        ("sft", None, "shard"),
        ("reward", 2, "shard-optimizer"),
        ("ppo", None, "shard"),
    ]


def set_headroom(world, filled):
    from instep.lm.memory import micro_batch

    before, micro_batch.FILLED = micro_batch.FILLED, filled
    return before


@pytest.mark.parametrize(("command", "lora_rank", "strategy"), CASES)
def test_a_run_in_which_no_row_is_expected_to_fit_agrees(ranks, tmp_path, command, lora_rank, strategy):
    runs = runs_of(command, tmp_path, ranks)
    runs.settings["lora_rank"] = lora_rank
    usual = ranks(2, "sim").run(set_headroom, 0)[0]
    try:
        found = traced(runs, "saving", 2, "sim", strategy=strategy, offload_activations=True, micro_tokens=1)
    finally:
        ranks(2, "sim").run(set_headroom, usual)
    assert_agree(found, traced(runs, "plain", 1))


def test_offloading_activations_without_checkpointing_them_is_refused():
    with pytest.raises(InputError, match="can't go with --no-activation-checkpointing"):
        SftConfig(model="m", data="d", out="o", offload_activations=True, activation_checkpointing=False)

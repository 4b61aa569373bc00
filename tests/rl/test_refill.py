"""GRPO's --refill-rounds."""

import math

import pytest
import torch

from instep.errors import StoppedError
from instep.recipes.online.refill import refill, spare_rows
from instep.rl.episodes import Episode
from instep.testing.faults import Fault
from tests.agreement import gradient_error
from tests.rl.kit import assert_same_rollouts

REWARDS = {"spread": (0.0, 1.0), "flat": (1.0, 1.0), "half scored": (math.nan, 1.0)}


def episodes(kinds, name):
    return [
        Episode(place, f"{name} {place}", [], True, reward, torch.zeros(1))
        for place, kind in enumerate(kinds)
        for reward in REWARDS[kind]
    ]


def test_groups_with_a_spread_take_the_flat_ones_places_until_the_rounds_run_out():
    kinds = ["half scored", "spread", "flat", "flat", "flat", "spread", "spread", "spread", "flat"]

    def after(rounds, first=("flat", "spread", "flat", "spread")):
        def sample(rows, number):
            return episodes([kinds[row] for row in rows], f"round {number}:")

        result = refill(episodes(first, "own"), 4, range(len(kinds)), rounds, sample)
        assert [episode.group for episode in result.episodes] == [0, 0, 1, 1, 2, 2, 3, 3]
        return [episode.origin for episode in result.episodes[::2]], result.replaced, result.prompts

    assert after(1) == (["round 0: 1", "own 1", "own 2", "own 3"], 1, 4)
    assert after(2) == after(9) == (["round 0: 1", "own 1", "round 1: 1", "own 3"], 2, 7)
    assert after(9, ["spread"] * 4)[1:] == (0, 0)


def test_spare_rows_are_distinct_and_not_the_steps_own():
    assert sorted(spare_rows(6, [4, 1], 9, seed=0)) == [0, 2, 3, 5]
    assert len(set(spare_rows(100, [4, 1], 9, seed=0))) == 9 and spare_rows(100, [], 9, 0) != spare_rows(100, [], 9, 1)


@pytest.fixture
def half_flat(grpo):
    grpo.settings |= {"reward": grpo.reward("equal_for_odd_rows"), "batch_size": 16, "steps": 2, "eval_data": ()}
    grpo.settings |= {"refill_rounds": 3, "max_new_tokens": 4, "grpo_epochs": 1}
    return grpo


def test_refilling_trains_on_other_groups_and_agrees_on_any_layout(half_flat):
    alone = half_flat.watch("alone")
    assert_same_rollouts(half_flat.watch("two", 2, micro_tokens=50), alone)
    assert_same_rollouts(half_flat.watch("simulated", 1, "sim"), alone)
    seen, (plain,) = half_flat.watch("plain", refill_rounds=0, steps=1)
    line = alone[1][0]
    assert 0 < line["flat_groups"] == line["refilled_groups"] and line["refill_prompts"] > 0
    assert all(line[key] == plain[key] for key in ("reward", "reply_length", "flat_groups"))
    assert line["sampled_tokens"] > plain["sampled_tokens"]
    assert gradient_error(alone[0].updates[1][1], seen.updates[1][1]) > 0.1


def test_a_run_that_refills_resumes_exactly(half_flat):
    assert isinstance(half_flat.attempt("run", 1, [Fault("sigterm", step=2)]).error, StoppedError)
    assert half_flat.finish("run")[1]["refilled_groups"] > 0
    half_flat.finish("calm")
    half_flat.assert_identical("run", "calm")

"""`tokens_per_second` and `mfu` in real runs, against FLOPs that are worked out separately."""

from unittest.mock import patch

import pytest

from instep.recipes.harness import step_metrics
from tests.recipes.runs import Runs, attempt
from tests.rl.kit import RlRuns
from tests.tiny import pairs, write_rows

PEAK = 1e9
LAYER, HEAD = 32 * (2 * 32 + 32 + 3 * 48), 32 * 260


def on_a_known_card(world, settings, command):
    with patch.object(step_metrics, "peak_flops", lambda chip, precision: PEAK):
        return attempt(world, settings, command=command).error


def first_line(runs, name, size=1, **changes):
    settings = runs.settings | {"out": runs.folder / name, "steps": 1} | changes
    assert runs.ranks(size).run(on_a_known_card, settings, runs.command) == [None] * size
    return runs.metrics(name)[0]


def flops(line, size=1):
    return line["mfu"] * size * PEAK * line["tokens"] / line["tokens_per_second"]


def test_mfu_is_the_steps_arithmetic_over_all_devices_peaks(runs):
    data = write_rows(runs.folder / "texts.jsonl", [{"text": letter * 20} for letter in "abcde"])
    alone, two = (first_line(runs, f"on{size}", size, data=data) for size in (1, 2))
    length = alone["trained_tokens"] // 5
    by_hand = 3 * 2 * 5 * (length * (2 * LAYER + HEAD) + 2 * 2 * 32 * sum(range(1, length + 1)))
    assert (flops(alone), flops(two, 2)) == pytest.approx((by_hand, by_hand), rel=5e-3)
    assert alone["tokens"] / alone["tokens_per_second"] == pytest.approx(alone["seconds"], rel=5e-3, abs=1e-4)


def test_an_unknown_card_has_a_speed_and_no_mfu(runs):
    (line,) = runs.finish("run", steps=1)
    assert line["tokens_per_second"] > 0 and "mfu" not in line


def test_a_reward_model_is_read_once_a_side(tmp_path, ranks):
    reward, dpo = (first_line(Runs(tmp_path, ranks, command, pairs), command) for command in ("reward", "dpo"))
    assert 0 < flops(reward) < flops(dpo) - 3 * 2 * HEAD * dpo["trained_tokens"] / 2


def test_a_rollout_counts_its_sampling_its_reference_and_its_update(tmp_path, ranks):
    runs = RlRuns(tmp_path, ranks, "grpo")
    once, twice = (first_line(runs, f"epochs{n}", minibatches=1, grpo_epochs=n) for n in (1, 2))
    # Sampling, the reference and an update of three passes; then also the old log-probabilities and another update.
    assert flops(twice) / flops(once) == pytest.approx((1 + 1 + 1 + 6) / (1 + 1 + 3), rel=5e-3)

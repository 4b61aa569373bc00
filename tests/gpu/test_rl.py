"""PPO and GRPO on a GPU, against the CPU."""

import math

import pytest
import torch

from tests.rl.kit import RlRuns, assert_same_rollouts, save_reward_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_fp32_samples_the_cpus_replies_and_bf16_stays_near_its_sampler(tmp_path, ranks, command):
    runs = RlRuns(tmp_path, ranks, command)
    runs.settings["reward"] = (save_reward_model(tmp_path / "scorer"), runs.reward("spread"))
    assert_same_rollouts(runs.watch("gpu", device="cuda"), runs.watch("cpu"))
    for line in runs.finish("half", device="cuda", precision="bf16"):
        assert math.isfinite(line["loss"]) and line["sampler_gap"] < 0.1 and not line["skipped"]

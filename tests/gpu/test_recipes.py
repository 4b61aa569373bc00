"""Every recipe and strategy on a GPU, against the same run on the CPU."""

import pytest
import torch

from tests.agreement import assert_same_run
from tests.recipes.runs import Runs
from tests.tiny import conversations, pairs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]
LAYOUTS = [
    {},
    {"strategy": "shard"},
    {"strategy": "shard-optimizer", "offload": True, "activation_checkpointing": True},
]


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "grpo", "ppo"])
def test_fp32_agrees_with_the_cpu_and_bf16_trains(ranks, command, tmp_path):
    runs = Runs(tmp_path, ranks, command, pairs if command in ("reward", "dpo") else conversations)
    runs.settings |= {"steps": 3, "batch_size": 8, "lr": 0.001, "save_every": 1}
    if command in ("grpo", "ppo"):
        scorer = Runs(tmp_path, ranks, "reward", pairs)
        scorer.finish("scorer", steps=2, lr=0.02)
        runs.settings |= {"reward": str(tmp_path / "scorer"), "max_new_tokens": 12, "minibatches": 2}
        runs.settings |= {"group_size": 4, "kl_weight": 0.05} if command == "grpo" else {"average_decay": 0.9}
    expected = runs.finish("cpu")

    for number, layout in enumerate(LAYOUTS):
        found = runs.finish(f"fp32-{number}", device="cuda", **layout)
        if command in ("grpo", "ppo"):
            for key in ("sampled_tokens", "reward", "grad_norm", "entropy"):
                assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], 1e-3, 1e-5), key
        else:
            assert_same_run(found, expected)
        rough = runs.finish(f"bf16-{number}", device="cuda", precision="bf16", **layout)
        assert not any(line["skipped"] for line in rough)
        if command in ("grpo", "ppo"):
            assert all(line["sampler_gap"] < 0.1 for line in rough)
        else:
            assert rough[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.1)

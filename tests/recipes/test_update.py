"""The update in the recipes: `--optimizer adamw-8bit`, and how often a step waits for the device."""

import pytest
import torch
from safetensors.torch import load_file

from instep.engine.events import EngineEvent
from instep.testing.faults import Fault
from instep.testing.sim import simulate
from tests.agreement import assert_same_run
from tests.recipes.runs import Runs, attempt
from tests.recipes.strategies import runs_of

EIGHT_BIT = {"optimizer": "adamw-8bit", "steps": 5, "eval_every": 0}


def stop(runs, name, size, step, **changes):
    assert f"saved at step {step}" in str(
        runs.attempt(name, size, [Fault("sigterm", step=step, phase="reduce")], **changes).error
    )


def test_8_bit_adamw_agrees_on_any_layout_and_through_resumes_between_them(ranks, tmp_path):
    runs = Runs(tmp_path, ranks)
    runs.settings |= EIGHT_BIT
    alone, exact = runs.finish("alone"), runs.finish("exact", optimizer="adamw")
    with pytest.raises(AssertionError):
        assert_same_run(exact, alone)
    assert alone[-1]["eval_loss"] == pytest.approx(exact[-1]["eval_loss"], rel=0.01)
    for size, strategy in [(2, "replicate"), (3, "shard-optimizer"), (2, "shard")]:
        assert_same_run(runs.finish(strategy, size, strategy=strategy), alone)

    stop(runs, "resumed", 1, 2)
    runs.finish("resumed")
    runs.assert_identical("resumed", "alone")
    stop(runs, "moved", 3, 1, strategy="shard")
    stop(runs, "moved", 2, 2, strategy="shard-optimizer")
    stop(runs, "moved", 1, 3, device="sim")
    assert_same_run(runs.finish("moved", 1, device="sim", strategy="shard", offload=True), alone)


def test_the_optimizer_defines_the_run(ranks, tmp_path):
    runs = Runs(tmp_path, ranks)
    runs.finish("run", steps=1, optimizer="adamw-8bit")
    runs.refused("run", "--optimizer was adamw-8bit and is now adamw", steps=2)
    runs.refused("branch", "can't change --optimizer", steps=2, from_=f"{tmp_path / 'run'}@1")
    runs.refused("other", "adamw or adamw-8bit", optimizer="lion")


@pytest.mark.parametrize(("command", "lora_rank"), [("reward", None), ("dpo", 2), ("ppo", None), ("grpo", 2)])
def test_every_trained_model_of_a_recipe_gets_8_bit_moments(ranks, tmp_path, command, lora_rank):
    runs = runs_of(command, tmp_path, ranks)
    runs.finish("run", optimizer="adamw-8bit", lora_rank=lora_rank, steps=1)
    states = [load_file(path) for path in tmp_path.glob("run/checkpoints/*/*.optimizer.safetensors")]
    assert len(states) == (2 if command == "ppo" else 1)
    assert all(torch.uint8 in {tensor.dtype for tensor in state.values()} for state in states)


@pytest.mark.parametrize(
    ("command", "changes", "waits"),
    [
        *[(command, {"lora_rank": rank}, 1) for command in ("sft", "reward", "dpo") for rank in (None, 2)],
        ("sft", {"strategy": "shard", "optimizer": "adamw-8bit"}, 1),
        # Offloaded gradients must have arrived before the host reads them, so that wait comes just before the other.
        ("sft", {"strategy": "replicate", "offload": True}, 2),
        ("sft", {"strategy": "shard", "offload": True}, 2),
    ],
)
def test_a_step_waits_for_the_device_only_at_its_end(ranks, tmp_path, command, changes, waits):
    def between_updates(world, settings):
        counts = []
        with simulate() as device:

            def note(event):
                if event.phase == "update":
                    counts.append(device.synchronizations.copy())

            with world.hooks.listening(EngineEvent, note):
                assert not attempt(world, settings, command=command).error
        return counts[1] - counts[0]

    runs = runs_of(command, tmp_path, ranks)
    settings = runs.settings | changes | {"out": tmp_path / "run", "precision": "bf16", "micro_tokens": 40}
    (places,) = ranks(1, "sim").run(between_updates, settings)
    assert places.total() == waits, places

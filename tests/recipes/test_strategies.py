"""Every recipe gives the same run under every strategy. INSTEP_TEST_ALL_LAYOUTS=1 tries each on 2 and 3 processes."""

import gc
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file

from instep.testing.faults import Fault
from instep.testing.sim import simulate
from tests.agreement import gradient_error
from tests.recipes.runs import attempt
from tests.recipes.strategies import assert_agree, runs_of, traced
from tests.tiny import tiny_model, tiny_tokenizer, write_rows

EVERY_LAYOUT = [(strategy, size) for strategy in ("replicate", "shard-optimizer", "shard") for size in (2, 3)]


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("command", ["sft", pytest.param("reward", marks=pytest.mark.sweep), "dpo", "ppo", "grpo"])
def test_the_strategies_agree(ranks, tmp_path, command, lora_rank):
    runs = runs_of(command, tmp_path, ranks)
    expected = traced(runs, "alone", 1, lora_rank=lora_rank)
    assert gradient_error(expected[1][0], expected[1][len(expected[1]) // 2]) > 0.1
    layouts = [("shard", 2)] if lora_rank else [("shard-optimizer", 2), ("shard", 3)]
    for strategy, size in EVERY_LAYOUT if os.environ.get("INSTEP_TEST_ALL_LAYOUTS") else layouts:
        assert_agree(traced(runs, f"{strategy}-{size}", size, strategy=strategy, lora_rank=lora_rank), expected)


def test_ppo_agrees_on_a_device_when_offloaded_and_decoding_in_lockstep(ranks, tmp_path):
    def without_room(world, fraction):
        from instep.engine.parallel.fsdp import weights as fsdp

        before, fsdp._MEMORY_FRACTION_FOR_GATHERING = fsdp._MEMORY_FRACTION_FOR_GATHERING, fraction
        return before

    runs = runs_of("ppo", tmp_path, ranks)
    runs.settings["eval_replies"] = 1
    usual = ranks(2, "sim").run(without_room, 0)[0]
    try:
        found = traced(runs, "sharded", 2, "sim", strategy="shard", offload=True)
    finally:
        ranks(2, "sim").run(without_room, usual)
    assert_agree(found, traced(runs, "alone", 1))


def test_a_sharded_run_survives_running_out_of_memory_and_goes_on_under_another_strategy(ranks, tmp_path):
    runs = runs_of("sft", tmp_path, ranks)
    runs.settings |= {"steps": 3, "batch_size": 5}
    expected = runs.finish("alone")
    faults = [Fault("oom", rank=1, step=1, phase="backward"), Fault("sigterm", rank=0, step=2, phase="update")]
    assert "saved at step 2" in str(
        runs.attempt("moved", 2, faults, strategy="shard", activation_checkpointing=True).error
    )
    lines = runs.finish("moved", 3, strategy="shard-optimizer")
    assert [line["retries"] for line in lines] == [1, 0, 0]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    exports = [load_file(tmp_path / name / "model" / "model.safetensors") for name in ("moved", "alone")]
    torch.testing.assert_close(*exports, rtol=0.01, atol=1e-3)
    assert "lm_head.weight" not in exports[0]


def test_a_job_that_does_not_fit_replicated_finishes_sharded_in_the_same_memory(ranks, tmp_path):
    def run(world, settings):
        gc.collect()
        with simulate(free=14_000_000):
            return attempt(world, settings)

    # 0.9M parameters, of which training takes 16 bytes each.
    config = transformers.LlamaConfig(
        vocab_size=260, hidden_size=128, intermediate_size=128, num_hidden_layers=8, num_attention_heads=4
    )
    tiny_model(config=config).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": "b"} for prompt in "xy"])
    settings = {"model": str(tmp_path / "model"), "data": data, "eval_share": 0, "steps": 1, "out": tmp_path / "run"}
    settings["offload"] = False  # which would save the replicated run too
    for outcome in ranks(2, "sim").run(run, settings | {"strategy": "replicate"}):
        assert "The model does not fit in rank" in str(outcome.error)
    assert ranks(2, "sim").run(run, settings)[0].finished.step == 1
    assert '"strategy": "shard"' in (tmp_path / "run" / "status.json").read_text()

"""What `plan` says that a step sends, and the mesh that `auto` takes for it."""

import pytest
import transformers

from benchmarks.scaling import COMMON, MODELS
from instep.errors import InputError
from instep.workflows.plan.config import plan_config_class
from instep.workflows.plan.run import plan
from tests.traced_rank import TOLERANCE, planned_and_traced

LLAMA_8B = 8_030_261_248


@pytest.fixture
def planned(tmp_path):
    transformers.LlamaConfig(**COMMON, **MODELS["8B"]).save_pretrained(tmp_path)
    return lambda **settings: plan(
        "sft", plan_config_class("sft")(model=str(tmp_path), **{"device_memory": "80GB"} | settings)
    )


def test_a_traced_rank_sends_and_holds_what_was_planned():
    layout, expected, traced = planned_and_traced("70B", 2, {"devices": 64, "batch_size": 128, "shard_size": 8})
    # Two micro-batches of five all-gathers, then three reduce-scatters and the replicas' all-reduce.
    assert layout.shard_size == 8 and traced.messages == expected.messages == 2 * 5 + 3 + 1
    assert vars(expected) == pytest.approx(vars(traced), rel=TOLERANCE)


def test_zero_1_sends_six_bytes_a_parameter_once_a_step(planned):
    step = planned(devices=8, strategy="shard-optimizer", batch_size=64, micro_tokens=2048).step
    assert step.micro_batches == 8 and step.messages.count < 100
    assert step.messages.sent == pytest.approx(6 * LLAMA_8B * 7 / 8)
    assert step.exposed_seconds == pytest.approx(2 * LLAMA_8B * 7 / 8 / 300e9, rel=0.05)  # the all-gather alone


def test_beyond_one_host_auto_shards_within_each_unless_told_otherwise(planned):
    job = {"devices": 64, "batch_size": 512, "device_memory": "48GB", "activation_checkpointing": False}
    hybrid, whole = planned(**job), planned(**job, strategy="shard")
    assert (hybrid.chosen.shard_size, whole.chosen.shard_size) == (8, None)
    assert hybrid.step.seconds < 0.9 * whole.step.seconds and "a step would take" in hybrid.reason
    assert planned(**job, shard_size=16).chosen.shard_size == 16
    with pytest.raises(InputError, match="goes with the strategy shard only"):
        planned(**job, shard_size=8, strategy="shard-optimizer")


def test_where_the_links_are_slow_auto_checkpoints_to_gather_the_weights_less_often(planned):
    job = {"devices": 64, "batch_size": 512, "device_memory": "48GB", "strategy": "shard"}
    fewer, more = planned(**job), planned(**job, activation_checkpointing=False)
    assert fewer.chosen.activation_checkpointing and 2 * fewer.step.messages.sent <= more.step.messages.sent


def test_auto_divides_rows_only_where_checkpointing_is_not_enough(planned):
    assert planned(devices=8, max_length=32_768).chosen.context_parallel == 1
    divided, whole = (planned(devices=8, max_length=262_144, context_parallel=degree) for degree in (None, 1))
    assert divided.fits and divided.chosen.context_parallel > 1 and not any(divided.chosen.expected[1:])
    assert whole.chosen.expected.offloaded and "on one rank, the longest row would" in divided.reason

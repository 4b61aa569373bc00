"""Sharding and offload on a real accelerator, with its streams, against the run on the CPU."""

import pytest
import torch

from instep.testing.faults import Fault
from tests.agreement import assert_same_run
from tests.gpu import checks, several_ranks
from tests.recipes.strategies import assert_agree, runs_of, traced
from tests.tiny import read_metrics

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no GPU")]
PROCESSES = [1, pytest.param(2, marks=pytest.mark.skipif(GPUS < 2, reason="one GPU"))]
LAYOUTS = [("shard", False), ("shard", True), ("shard-optimizer", False), ("replicate", True)]


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize(("strategy", "offload"), LAYOUTS)
def test_fp32_agrees_with_the_cpu(ranks, processes, strategy, offload, settings, on_cpu, tmp_path):
    settings = settings | {"strategy": strategy, "offload": offload, "activation_checkpointing": offload}
    assert_same_run(ranks(processes, "cuda").run(checks.train, settings, tmp_path / "run")[0], read_metrics(on_cpu))


def test_8_bit_adamw_agrees_with_the_cpu(ranks, settings, tmp_path):
    settings = settings | {"optimizer": "adamw-8bit"}
    assert_same_run(*(ranks(1, kind).run(checks.train, settings, tmp_path / kind)[0] for kind in ("cuda", "cpu")))


@pytest.mark.parametrize(("precision", "offload"), [("bf16", False), ("fp16", False), ("bf16", True)])
def test_sharded_half_precision_stays_near_fp32(ranks, precision, offload, settings, on_cpu, tmp_path):
    sharded = settings | {"strategy": "shard", "offload": offload}
    ranks(1, "cuda").run(checks.half_precision_stays_near_fp32, sharded, tmp_path / "run", on_cpu, precision)


@pytest.mark.parametrize("processes", PROCESSES)
def test_running_out_of_memory_inside_a_sharded_backward_counts_nothing_twice(ranks, processes):
    several_ranks.one_rank_runs_out_of_memory_in_backward(ranks(processes, "cuda"), "shard")


@pytest.mark.parametrize(("lora_rank", "offload"), [(None, False), (2, True)])
def test_sharded_ppo_agrees_with_replicated(ranks, tmp_path, lora_rank, offload):
    runs = runs_of("ppo", tmp_path, ranks)
    runs.settings["lora_rank"] = lora_rank
    faults = [Fault("oom", phase="backward", step=2)]
    found = traced(runs, "sharded", 1, "cuda", faults, strategy="shard", offload=offload)
    assert_agree(found, traced(runs, "whole", 1, "cuda"))


@pytest.mark.parametrize("strategy", ["replicate", "shard"])
def test_activations_offloaded_on_a_side_stream_agree_with_the_cpu(ranks, strategy, settings, on_cpu, tmp_path):
    settings = settings | {"strategy": strategy, "offload_activations": True}
    assert_same_run(ranks(1, "cuda").run(checks.train, settings, tmp_path / "run")[0], read_metrics(on_cpu))

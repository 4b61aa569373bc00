"""Run with `make gpu`. They need no network. Each runs in a rank process, so pytest's own never opens the GPU."""

import warnings
from collections import Counter

import pytest
import torch

from tests import hearing
from tests.agreement import assert_same_run
from tests.devices.attention_kit import BRANCHING, LAYERS, Layer, assert_agrees, results, row_of
from tests.gpu import checks
from tests.ranks import Pool
from tests.tiny import read_metrics

GPUS = torch.cuda.device_count()
LAYER_KERNELS = ("matmul", "loss", "gate", "norm", "rope")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no GPU")]


@pytest.fixture
def gpu(ranks):
    return ranks(1, "cuda")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.skipif(GPUS < 2, reason="one GPU"))])
def test_doctor_passes_and_fp32_agrees_with_the_cpu(ranks, processes, settings, on_cpu, tmp_path):
    ranks(processes, "cuda").run(checks.doctor_passes)
    assert_same_run(ranks(processes, "cuda").run(checks.train, settings, tmp_path / "run")[0], read_metrics(on_cpu))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_fastest_attention_agrees_with_separate_rows_and_repeats_itself(gpu, dtype):
    def body(world):
        with hearing.notices() as said:
            for layer in LAYERS.values():
                assert_agrees(
                    world.accelerator.attention(BRANCHING, world.device), BRANCHING, layer, dtype, world.device
                )
        assert said == []
        packing, layer = row_of(3000, (900, 0, 2000)), Layer(group=4, head_dim=128)
        inputs = [tensor.to(world.device) for tensor in layer.inputs(packing, dtype)]
        first, second = (results(world.accelerator.attention(packing, world.device), layer, inputs) for _ in range(2))
        assert all(map(torch.equal, first, second))

    gpu.run(body)


def test_every_layer_kernel_passes_its_trial(gpu):
    def body(world):
        assert all(vars(world.accelerator.layer_kernels()).get(f"has_{name}") for name in LAYER_KERNELS)

    gpu.run(body)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_fp32(gpu, precision, settings, on_cpu, tmp_path):
    gpu.run(checks.half_precision_stays_near_fp32, settings, tmp_path / "run", on_cpu, precision)


def test_micro_batches_never_wait_for_the_gpu(gpu, settings, tmp_path):
    def body(world):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")

            def waits_so_far():
                return Counter(f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA" in str(w.message))

            torch.cuda.set_sync_debug_mode("warn")
            try:
                checks.micro_batches_never_wait_for_the_device(world, settings, tmp_path / "run", waits_so_far)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    gpu.run(body)


def test_running_out_of_memory_changes_nothing():
    def body(world):
        world.accelerator.cap_memory(200_000_000)
        checks.running_out_of_memory_changes_nothing(world)

    with Pool(1, "cuda") as pool:
        pool.run(body)

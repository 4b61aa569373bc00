"""Sharding within groups and replicating across them, on four ranks as two groups of two."""

import pytest
import torch
from safetensors.torch import load_file

from instep import Checkpoints
from instep.testing.faults import Fault, inject
from tests.engine.strategies import BATCHES, assert_plain, engine_of, steps_of, whole_weights


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"strategy": "shard", "shard_size": 2}),
        ("cpu", {"strategy": "shard", "shard_size": 2, "micro_cost": 4}),
        ("cpu", {"strategy": "shard", "shard_size": 1}),
        ("sim", {"strategy": "shard", "shard_size": 2, "micro_cost": 4}),
        ("sim", {"strategy": "shard", "shard_size": 2, "offload": True}),
    ],
)
def test_clipped_steps_equal_a_plain_loop_and_each_group_holds_the_weights_once(ranks, device, options):
    def train(world):
        engine = engine_of(world, max_grad_norm=0.5, **options)
        return steps_of(engine), whole_weights(engine), sum(map(torch.numel, engine.parameters().values()))

    results = ranks(4, device).run(train)
    for history, weights, _ in results:
        assert_plain(history, weights, clip=0.5)
    size, held = options["shard_size"], [held for *_, held in results]
    assert sum(held[:size]) == 55 and held == held[:size] * (4 // size)


@pytest.mark.parametrize("phase", ["forward", "backward", "accumulate"])
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_out_of_memory_in_one_group_is_retried_by_all(ranks, device, phase):
    def train(world):
        engine = engine_of(world, "shard", shard_size=2, micro_cost=4)
        with inject(world, Fault("oom", rank=3, phase=phase)):
            return steps_of(engine), whole_weights(engine), engine.retries

    for history, weights, retries in ranks(4, device).run(train):
        assert_plain(history, weights)
        assert retries == 1


def test_a_checkpoint_holds_each_shard_once_and_loads_on_any_mesh(ranks, tmp_path):
    meshes = [("shard", 2), ("shard-optimizer", None), ("shard", 2), ("replicate", None)]

    def train(world):
        history = []
        for step, (strategy, size) in enumerate(meshes):
            engine = engine_of(world, strategy, shard_size=size)
            checkpoints = Checkpoints(tmp_path, engine, keep=3)
            checkpoints.resume()
            if step < len(BATCHES):
                history += steps_of(engine, BATCHES[step : step + 1])
                checkpoints.save(step + 1)
        return history, whole_weights(engine)

    for history, weights in ranks(4).run(train):
        assert_plain(history, weights)
    files = [load_file(path) for path in (tmp_path / "step-000003").glob("*.weights.safetensors")]
    assert len(files) == 2 and sum(tensor.numel() for file in files for tensor in file.values()) == 55

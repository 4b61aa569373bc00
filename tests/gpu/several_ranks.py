"""The bodies of the tests of a device's backend. They take any device, so they also run on the simulated one."""

import time
from functools import partial

import pytest
import torch

from instep.distributed.errors import PeerDiedError
from instep.testing.faults import Fault, inject
from tests.distributed.worlds import caught
from tests.engine.strategies import assert_plain, engine_of, hook_gradient, steps_of, whole_weights
from tests.ranks import RankFailure

# NCCL refuses two ranks on one card only if it believes that they share a host.
ON_ONE_CARD = {
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "NCCL_HOSTID": "rank{rank}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def the_backend_adds_up(pool, backend):
    def add(world):
        total = world.all_reduce(torch.full((1,), world.rank + 1.0, device=world.device))
        return world.backend, world.device.index, total.item()

    assert pool.run(add) == [(backend, 0, 3)] * 2


def a_rank_killed_inside_a_collective_is_named(pool, strategy, **options):
    """The last rank dies once the others' devices wait for it."""

    def train(world):
        engine = engine_of(world, strategy, **options)
        steps_of(engine)
        with inject(world, Fault("kill-in-collective", rank=world.size - 1, phase="backward")):
            start = time.monotonic()
            error = caught(steps_of, engine)
        seconds = time.monotonic() - start
        world.accelerator.synchronize()
        return error, seconds, caught(world.barrier)

    with pytest.raises(RankFailure, match="its process ended") as failure:
        pool.run(train, timeout=120)
    *survivors, _ = failure.value.outcomes
    for error, seconds, later in survivors:
        assert isinstance(error, PeerDiedError) and error.ranks == later.ranks == (len(survivors),), error
        assert seconds < 10


def one_rank_runs_out_of_memory_in_backward(pool, strategy):
    def train(world):
        engine, calls = engine_of(world, strategy), []

        def fail(_):
            calls.append(None)
            if world.rank == 0 and len(calls) == 2:  # the device's own error, with blocks' gradients under way
                torch.empty(1 << 48, dtype=torch.uint8, device=world.device)

        engine.model.blocks[0][1].register_forward_hook(partial(hook_gradient, fail))
        return steps_of(engine), whole_weights(engine), engine.retries

    for history, weights, retries in pool.run(train):
        assert_plain(history, weights)
        assert retries == 1

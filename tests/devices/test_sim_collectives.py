"""The simulated device's collectives are as late, as slow and as silent as a real device's can be."""

import math
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from instep.testing.sim import in_flight, simulate_interconnect
from tests.ranks import Pool


@pytest.fixture
def on_two(ranks):
    return ranks(2, "sim").run


def test_a_result_is_there_only_after_a_wait(on_two):
    def body(world):
        def own():
            return torch.full((2,), world.rank + 1.0, device=world.device)

        first, second, third, sent = own(), own(), own(), own()
        gathered = torch.zeros(4, device=world.device)
        world.all_reduce(first, async_op=True)
        later = world.all_gather(second, gathered, async_op=True)
        world.all_reduce(third, "max", async_op=True)
        world.broadcast(sent, async_op=True)
        assert all(map(math.isnan, torch.cat([first, gathered, third]).tolist()))
        assert second.tolist() == own().tolist() and math.isnan(sent[0].item()) == (world.rank == 1)
        later.wait()
        assert (first.tolist(), gathered.tolist()) == ([3, 3], [1, 1, 2, 2]) and math.isnan(third[0].item())
        world.accelerator.synchronize()
        return third.tolist(), sent.tolist()

    assert on_two(body) == [([2, 2], [1, 1])] * 2


def test_collectives_of_one_group_may_share_buffers_but_kernels_may_not(on_two):
    def body(world):
        whole = torch.arange(4.0, device=world.device)
        shard = whole.view(2, 2)[world.rank]
        world.reduce_scatter(whole, out=shard, async_op=True)
        world.all_gather(shard, whole, async_op=True).wait()
        source = whole.clone()
        pending = world.all_gather(source, async_op=True)
        source.zero_()
        with pytest.raises(RuntimeError, match="its input was changed"):
            pending.wait()
        reduced = whole.clone()
        dist.reduce(reduced, 0)
        return whole.tolist(), reduced.tolist()

    assert on_two(body) == [([0, 2, 4, 6], [0, 4, 8, 12]), ([0, 2, 4, 6], [0, 2, 4, 6])]


def test_a_slow_link_counts_the_time_that_computation_did_not_hide(on_two):
    def body(world):
        computed = [0.0]
        first, second = torch.ones(2, 25, device=world.device)
        with simulate_interconnect(seconds_per_message=1, seconds_per_byte=0.02, clock=lambda: computed[0]) as link:
            world.all_reduce(first, async_op=True)
            pending = world.all_reduce(second, async_op=True)
            computed[0] += 5
            pending.wait()
            world.all_gather(first)
        return link.messages, link.message_bytes, link.busy_seconds, link.exposed_seconds

    expected = {"allreduce": 2, "allgather_base": 1}, {"allreduce": 200, "allgather_base": 200}, 3 + 3 + 5, 1 + 5
    assert on_two(body) == [expected] * 2


def test_only_an_abort_ends_the_wait_for_a_stalled_collective():
    def body(world):
        order = []
        before = signal.signal(signal.SIGALRM, lambda *_: order.append("signal"))
        timer = threading.Timer(0.5, lambda: (order.append("abort"), in_flight.abort(world.process_group)))
        with simulate_interconnect(stalled=True):
            work = dist.all_reduce(values := torch.ones(1, device=world.device), async_op=True)
        assert not work.is_completed()
        timer.start()
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        work.wait()
        signal.signal(signal.SIGALRM, before)
        return order, math.isnan(values.item())

    with Pool(2, "sim") as pool:  # of its own, since an aborted group is no use to later tests
        assert pool.run(body) == [(["abort", "signal"], True)] * 2

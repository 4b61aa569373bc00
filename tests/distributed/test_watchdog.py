"""Ranks that die or stall while the others' devices wait for them, in waits that no signal ends."""

import os
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

from instep.distributed.errors import MissingRankError, PeerDiedError
from instep.distributed.transport.progress import Progress
from instep.distributed.watchdog import watchdog
from instep.engine.parallel.strategy import STRATEGIES
from instep.errors import InstepError
from instep.testing.sim import Simulated, collectives, in_flight, simulate_interconnect
from tests import hearing
from tests.distributed.worlds import caught
from tests.gpu import several_ranks
from tests.ranks import Pool, RankFailure


def survivors(size, work):
    with Pool(size, "sim") as pool, pytest.raises(RankFailure) as failure:
        pool.run(work, timeout=60)
    return failure.value.outcomes


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def ones(world):
    return torch.ones(3, device=world.device)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_killed_inside_a_collective_is_named_within_ten_seconds(strategy):
    """It also rehearses the GPU's other tests of two ranks on one card."""
    with Pool(2, "sim", several_ranks.ON_ONE_CARD) as pool:
        several_ranks.the_backend_adds_up(pool, "simccl")
        several_ranks.one_rank_runs_out_of_memory_in_backward(pool, strategy)
        several_ranks.a_rank_killed_inside_a_collective_is_named(pool, strategy)


def test_the_first_loss_aborts_every_subgroup_and_no_result_is_ever_read():
    """Rank 2 leaves a child that lives on. Ranks 0 and 1 wait in a group without it, and rank 1 in a raw call."""

    def work(world):
        pair, read = world.partition([[0, 1], [2]]), []
        world.barrier()
        if world.rank == 2:
            if not os.fork():
                time.sleep(4)
                os._exit(0)
            die()

        def wait_for_the_device():
            with simulate_interconnect(stalled=True):
                pending = pair.all_reduce(total := ones(world), async_op=True)
            if world.rank == 1:
                dist.all_reduce(total, group=pair.process_group)
            world.accelerator.synchronize()
            read.append((total.tolist(), pending))

        return caught(wait_for_the_device), read

    for error, read in survivors(3, work)[:2]:
        assert isinstance(error, PeerDiedError) and error.ranks == (2,) and not read
        assert str(error) == "all_reduce was aborted on the device: rank 2 died or left the job."


def test_a_rank_that_never_joins_is_named_at_the_time_out_and_one_that_is_late_is_not():
    def wait_for_the_verdict(progress, *_):
        while True:
            time.sleep(0.1)
            progress.members.require_usable()

    def work(world):
        watchdog.ROLL_CALL_SECONDS = 1.5
        group, start = world.subgroup(range(3), timeout=2), Progress.start
        if world.rank == 1:
            Progress.start = lambda *args: time.sleep(2.5) or start(*args)
        assert group.all_reduce(ones(world)).tolist() == [3] * 3
        if world.rank == 1:
            Progress.start = start
        if world.rank == 2:
            Progress.start = wait_for_the_verdict
        return caught(group.all_reduce, ones(world))

    with Pool(3, "sim") as pool:
        for error in pool.run(work, timeout=60):
            assert isinstance(error, MissingRankError) and error.ranks == (2,), error
            assert "rank 2 had not joined it" in str(error)


def test_a_stop_signal_ends_the_wait_for_a_stuck_device_long_before_the_time_out():
    def work(world):
        watchdog.SIGNAL_SECONDS = watchdog.ROLL_CALL_SECONDS = 1
        signal.signal(signal.SIGTERM, lambda *_: None)
        world.barrier()
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        with simulate_interconnect(stalled=True):
            return caught(world.all_reduce, ones(world))

    with Pool(2, "sim") as pool:
        for error in pool.run(work, timeout=60):
            assert isinstance(error, MissingRankError) and "though all ranks had joined it" in str(error)


def test_a_rank_whose_backend_cannot_abort_names_the_lost_one_and_exits(tmp_path):
    def work(world):
        watchdog.ABORT_SECONDS = watchdog.GRACE_SECONDS = 0.5
        in_flight.abort = lambda group: None
        os.dup2(os.open(tmp_path / f"{world.rank}.log", os.O_WRONLY | os.O_CREAT), 2)
        if world.rank == 1:
            Progress.start = die
        world.all_reduce(ones(world))

    assert survivors(2, work) == [None, None]
    assert "rank 1 died or left the job. Rank 0 stays blocked, and exits." in (tmp_path / "0.log").read_text()


def test_the_kernel_probes_the_lifeline_and_finished_collectives_hold_no_memory(ranks):
    def work(world):
        before = world.accelerator.memory().used
        world.all_gather(torch.ones(1000, device=world.device))
        (connection,) = world._watchdog._lifeline._connections.values()
        return connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), world.accelerator.memory().used - before

    assert ranks(2, "sim").run(work) == [(1, 0)] * 2


def test_the_warm_up_runs_each_collective_at_each_size_once(ranks):
    def work(world):
        with world.subgroup(range(2)) as group, simulate_interconnect() as link:
            group.warm_up()
            group.warm_up()
        return link.messages, link.message_bytes["allreduce"]

    operators = ("allgather_base", "reduce_scatter_base", "allreduce", "broadcast", "alltoall_base")
    assert ranks(2, "sim").run(work) == [(dict.fromkeys(operators, 2), 1024 + 4096)] * 2


def test_a_backend_that_cannot_connect_fails_before_the_first_step_with_the_likely_cause(ranks):
    def work(world):
        def refuse(*_):
            raise RuntimeError("unhandled system error\nException raised from create at Utils.hpp")

        with world.subgroup(range(2)) as group, pytest.MonkeyPatch.context() as patch, hearing.notices() as said:
            patch.setattr(Simulated, "link_hazards", lambda self, size: ["Mend it."] * world.rank)
            patch.setattr(collectives, "_queue", refuse)
            return caught(several_ranks.engine_of, group, "replicate"), said

    for error, said in ranks(2, "sim").run(work):
        assert isinstance(error, InstepError) and said == ["Mend it."]
        assert str(error).endswith("(unhandled system error). Mend it.")

"""Ranks that die, stall or are interrupted."""

import fcntl
import importlib
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch

import instep
from instep.distributed.errors import LostRankError, MissingRankError, PeerDiedError
from tests.distributed.worlds import TRANSPORTS, caught, pool_for
from tests.ranks import Pool, RankFailure


def survivors(size, transport, work):
    """What each rank returned, in a job where one is meant to die."""
    with Pool(size, env=TRANSPORTS[transport]) as pool, pytest.raises(RankFailure) as failure:
        pool.run(work, timeout=60)
    return failure.value.outcomes


def die():
    os.kill(os.getpid(), signal.SIGKILL)


CALLS = {
    "all_reduce": lambda world: world.all_reduce(torch.ones(3)),
    "unchecked": lambda world: world.all_reduce(torch.ones(300_000), check=False),
    "asynchronous": lambda world: world.all_gather(torch.ones(3), async_op=True).wait(),
    "recv": lambda world: world.recv(torch.ones(3), 1),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_dead_rank_is_named_long_before_the_time_out(transport, call):
    def work(world):
        world.barrier()
        if world.rank == 1:
            time.sleep(0.1)
            die()
        return caught(CALLS[call], world)

    first, _, last = survivors(3, transport, work)
    for error in (first, last):
        assert isinstance(error, PeerDiedError) and 1 in error.ranks, error
    assert (1,) in (first.ranks, last.ranks)


@pytest.mark.parametrize("call", [*CALLS, "recv from any"])
def test_a_rank_that_left_and_lives_on_is_named_long_before_the_time_out(ranks, transport, call):
    def work(world):
        attempt = CALLS.get(call, lambda group: group.recv(torch.ones(3), None))
        with world.subgroup([0, 1], timeout=20) as group:
            error = None if world.rank else caught(attempt, group)
        world.barrier()
        return error

    error, _ = pool_for(ranks, 2, transport).run(work)
    assert isinstance(error, PeerDiedError) and error.ranks == (1,), error


def test_a_rank_that_leaves_at_once_does_not_cut_the_others_last_call_short(ranks, transport):
    def work(world):
        totals = []
        for root in [0, 1, 2, 3] * 3:
            with world.subgroup(range(4)) as group:
                totals.append(group.broadcast(torch.full((1_000_000,), world.rank), root).sum().item())
        return totals

    assert pool_for(ranks, 4, transport).run(work) == [[0, 1_000_000, 2_000_000, 3_000_000] * 3] * 4


def test_a_rank_that_dies_during_a_long_transfer_releases_all_others(transport):
    def work(world):
        data = torch.zeros(4_000_000)
        world.barrier()
        if world.rank == 2:
            threading.Timer(0.2, die).start()
        return caught(lambda: [world.all_reduce(data) for _ in range(10_000)]), caught(world.barrier)

    outcomes = survivors(4, transport, work)
    errors = [outcomes[rank] for rank in (0, 1, 3)]
    assert all(isinstance(error, PeerDiedError) and again.ranks == error.ranks for error, again in errors), errors
    assert any(error.ranks == (2,) for error, _ in errors)


@pytest.mark.parametrize("call", CALLS)
def test_a_rank_that_never_arrives_is_named(ranks, transport, call):
    def work(world):
        with world.subgroup([1, 2, 3], timeout=2) if world.rank else _outside(world) as group:
            error = caught(CALLS[call], group) if world.rank in (1, 3) else None
            world.barrier()
        return error

    outcomes = pool_for(ranks, 4, transport).run(work)
    for error in outcomes[1::2]:
        assert isinstance(error, MissingRankError) and error.ranks == (2,), error
        assert "waited 2 s for rank 2" in str(error)


def _outside(world):
    assert world.subgroup([1, 2, 3]) is None
    return open(os.devnull)


def test_a_rank_that_never_starts_is_named():
    with Pool(3, device=None) as pool:
        outcomes = pool.run(lambda: None if os.environ["RANK"] == "2" else caught(instep.start, "cpu", timeout=2))
    assert [(type(error), error.ranks) for error in outcomes[:2]] == [(MissingRankError, (2,))] * 2


def test_handlers_and_threads_run_during_a_wait_which_then_goes_on(ranks, transport, tmp_path):
    handled, threaded = tmp_path / "handled", tmp_path / "threaded"

    def work(world):
        world.barrier()
        if world.rank == 0:
            before = signal.signal(signal.SIGALRM, lambda *_: handled.touch())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            threading.Timer(0.2, threaded.touch).start()
        while world.rank == 1 and not (handled.exists() and threaded.exists()):
            time.sleep(0.02)
        total = world.all_reduce(torch.full((200_000,), world.rank + 1.0))
        if world.rank == 0:
            signal.signal(signal.SIGALRM, before)
        return total.unique().tolist()

    assert pool_for(ranks, 2, transport).run(work, timeout=60) == [[3], [3]]


def test_an_interrupted_rank_leaves_the_group_instead_of_falling_out_of_step(transport, tmp_path):
    def interrupt_the_wait(number, frame):
        """On a busy machine the timer may run out before the call has begun, which would then cut nothing short."""
        if {each.f_code.co_name for each, _ in traceback.walk_stack(frame)} & {"_completes", "_on_wait", "_run"}:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def work(world):
        world.barrier()
        if world.rank == 0:
            signal.signal(signal.SIGALRM, interrupt_the_wait)
            signal.setitimer(signal.ITIMER_REAL, 1, 0.2)
            errors = caught(world.barrier), caught(world.barrier)
            (tmp_path / "left").touch()
            return errors
        while not (tmp_path / "left").exists():
            time.sleep(0.02)
        return caught(lambda: (world.barrier(), world.barrier()))

    with Pool(2, env=TRANSPORTS[transport]) as pool:
        (interrupt, afterwards), other = pool.run(work, timeout=60)
    assert isinstance(interrupt, KeyboardInterrupt)
    assert isinstance(afterwards, LostRankError) and "KeyboardInterrupt cut" in str(afterwards)
    assert isinstance(other, PeerDiedError) and other.ranks == (0,)


def test_a_waiting_rank_sleeps(ranks, transport):
    def work(world):
        world.barrier()
        time.sleep(world.rank)
        before = time.process_time()
        world.barrier()
        return time.process_time() - before

    assert pool_for(ranks, 2, transport).run(work)[0] < 0.2  # seconds of CPU, which a busy machine does not add to


EXITS_WITH_WORK_IN_FLIGHT = """
import os, sys, torch, instep
with instep.start("cpu") as world:
    if world.rank == 1:
        sys.stdin.read()
        sys.exit()
    world.all_reduce(torch.ones(3), async_op=True)
    world.recv(torch.ones(3), 1, async_op=True)
    raise SystemExit(7)
"""


def test_a_process_exits_without_waiting_for_its_peers(transport, tmp_path):
    job = {**os.environ, **TRANSPORTS[transport], "WORLD_SIZE": "2", "INSTEP_STORE_FILE": str(tmp_path / "store")}
    command = [sys.executable, "-c", EXITS_WITH_WORK_IN_FLIGHT]
    leaver, stayer = (subprocess.Popen(command, env={**job, "RANK": rank}, stdin=subprocess.PIPE) for rank in "01")
    try:
        assert leaver.wait(timeout=120) == 7
        stayer.communicate(timeout=60)
        assert stayer.returncode == 0
    finally:
        for process in (leaver, stayer):
            process.kill()
            process.wait()


def test_closing_waits_until_gloos_threads_have_freed_their_tensors(ranks):
    """One that is late, as on a busy machine, would abort a process that has begun to exit."""

    def work(world):
        from unittest import mock

        from instep.distributed.transport.primitives import Primitives

        held, original = [], Primitives.all_to_all

        def late(self, source, *args):
            held.append(source)
            return original(self, source, *args)

        with world.subgroup([0, 1]) as group, mock.patch.object(Primitives, "all_to_all", late):
            group.barrier()
            before = len(held)
            threading.Timer(0.3, held.clear).start()
        return before, len(held)

    assert pool_for(ranks, 2, "gloo").run(work) == [(1, 0)] * 2


def segments():
    links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    return [path for path, target in links.items() if target.startswith("/memfd:instep")]


def test_segments_are_private_and_have_no_name_that_could_outlive_a_kill(ranks):
    def work(world):
        return {(stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in segments()}

    assert ranks(2).run(work) == [{(0o600, 0)}] * 2


def test_a_closed_group_gives_its_segment_and_threads_back(ranks):
    def work(world):
        before = len(segments()), threading.active_count()
        with world.subgroup([0, 1]) as group:
            group.barrier(async_op=True).wait()
            during = len(segments()), threading.active_count()
        return during > before, (len(segments()), threading.active_count()) == before, str(caught(group.barrier))

    assert ranks(2).run(work) == [(True, True, "The group has been closed, so it runs no more collectives.")] * 2


def without_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def without_the_extension():
    if os.environ["RANK"] == "1":
        package = sys.modules["instep.distributed.transport"]
        del package.shared_memory, package._channel, sys.modules[f"{package.__name__}.shared_memory"]
        sys.modules[f"{package.__name__}._channel"] = None
        importlib.reload(package.connect)


def without_locks():
    def refuse(*_):
        raise OSError("locks are not supported")

    if os.environ["RANK"] == "1":
        fcntl.lockf = refuse


@pytest.mark.parametrize(
    ("hindrance", "reason"),
    [
        (without_room, "no shared memory could be had"),
        (without_the_extension, "install a C compiler"),
        (without_locks, "rank 1 could not attach"),
    ],
)
def test_where_shared_memory_fails_all_ranks_use_gloo_and_say_why(hindrance, reason):
    def work():
        import logging

        notices = []
        logging.getLogger("instep").addFilter(lambda record: notices.append(record.getMessage()))
        hindrance()
        with instep.start("cpu") as world:
            return world.transport, world.all_reduce(torch.ones(1)).item(), notices

    with Pool(2, device=None) as pool:
        outcomes = pool.run(work)
    assert all(
        transport.name == "gloo" and reason in transport.reason and total == 2 for transport, total, _ in outcomes
    )
    assert [len(notices) for *_, notices in outcomes] == [1, 0] and reason in outcomes[0][2][0]

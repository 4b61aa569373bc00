"""Calls that don't fit together raise the same error on every rank, and the group carries on."""

import multiprocessing
import re
import time

import pytest
import torch

from instep.distributed.errors import MismatchError, WorkFailedError
from tests.distributed.worlds import caught

SITE = r"\(test_checks\.py:\d+\)"


def ones(world, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(world.device)


def in_step(world):
    return world.all_reduce(ones(world, 1) * (world.rank + 1)).item() == world.size * (world.size + 1) / 2


def common_error(pool, call):
    outcomes = pool.run(lambda world: (caught(call, world), in_step(world)))
    assert all(isinstance(error, MismatchError) and usable for error, usable in outcomes), outcomes
    (message,) = {str(error) for error, _ in outcomes}
    return message


DISAGREEMENTS = {
    "operation": (
        lambda w: w.barrier() if w.rank == 1 else w.all_reduce(ones(w, 2)),
        "all_reduce: ranks disagree on the operation. "
        f"Ranks 0, 2 called all_reduce {SITE}; rank 1 called barrier {SITE}.",
    ),
    "objects": (
        lambda w: w.all_gather_object(0) if w.rank == 1 else w.all_gather(ones(w, 64)),
        "all_gather: ranks disagree on the operation. .*rank 1 called all_gather_object .*",
    ),
    "dtype": (
        lambda w: w.all_gather(ones(w, 2, dtype=torch.int32 if w.rank == 1 else torch.float32)),
        f"all_gather: ranks disagree on dtype. Ranks 0, 2 sent float32 {SITE}; rank 1 sent int32 {SITE}.",
    ),
    "dtype, uneven": (
        lambda w: w.all_gather_uneven(ones(w, w.rank, dtype=torch.int32 if w.rank else torch.float32)),
        "all_gather_uneven: ranks disagree on dtype. Rank 0 sent float32 .*",
    ),
    "count": (
        lambda w: w.all_reduce(ones(w, [0, 4, 900_000][w.rank])),
        "all_reduce: ranks disagree on the number of elements. "
        "Rank 0 sent 0 .*; rank 1 sent 4 .*; rank 2 sent 900000 .*",
    ),
    "reduction": (
        lambda w: w.all_reduce(ones(w, 2), "max" if w.rank == 2 else "sum"),
        f"all_reduce: ranks disagree on the reduction. Ranks 0, 1 asked for sum {SITE}; rank 2 asked for max {SITE}.",
    ),
    "root": (
        lambda w: w.broadcast(ones(w, 2), src=min(w.rank, 1)),
        f"broadcast: ranks disagree on the root. Rank 0 named rank 0 {SITE}; ranks 1, 2 named rank 1 {SITE}.",
    ),
    "asynchronous": (
        lambda w: w.scatter(ones(w, 2 + w.rank // 2), ones(w, 6), async_op=True).wait(),
        f"scatter: ranks disagree on the number of elements. Ranks 0, 1 sent 2 {SITE}; rank 2 sent 3 {SITE}.",
    ),
    "a buffer's count, on the root only": (
        lambda w: w.gather(ones(w, 4), out=[ones(w, 1, 4), ones(w, 1, 5), ones(w, 4)]),
        f"Rank 0 called gather {SITE} but entry 1 of the output holds 5 elements where 4 are needed. "
        "Buffers must have an identical number of elements; their shapes may differ.",
    ),
    "a buffer's count, everywhere": (
        lambda w: w.reduce_scatter(ones(w, 7), out=ones(w, 2)),
        "Ranks 0, 1, 2 called reduce_scatter .* but the input holds 7 elements where 6 are needed.*",
    ),
    "a buffer's count, known only from the others": (
        lambda w: w.all_to_all(
            [ones(w, 1 + (w.rank == 2))] * 3, out=[ones(w, 1), ones(w, 1), ones(w, 2 - w.rank // 2)]
        ),
        "Rank 2 called all_to_all .* but entry 2 of the output holds 1 elements where 2 are needed.*",
    ),
    "a buffer's dtype": (
        lambda w: w.all_gather(ones(w, 2), out=ones(w, 6, dtype=torch.int32)),
        ".* but the output is of int32, unlike the float32 that is being moved.",
    ),
    "too few buffers": (
        lambda w: w.scatter(ones(w, 2), [ones(w, 2)] * 2, src=1),
        "Rank 1 called scatter .* but the input has 2 entries for a group of 3.*",
    ),
    "indivisible": (lambda w: w.reduce_scatter(ones(w, 4)), ".* the input's 4 elements don't divide among 3 ranks."),
    "no such root": (lambda w: w.reduce(ones(w, 1), dst=3), ".* its root, 3, is not among the group's ranks 0 to 2."),
    "no such reduction": (
        lambda w: w.all_reduce(ones(w, 1), "mean"),
        ".* 'mean' is not a reduction. They are sum, avg.*",
    ),
    "no integer average": (
        lambda w: w.all_reduce(ones(w, 1, dtype=torch.int32), "avg"),
        ".* avg is not defined for int32.",
    ),
    "no tensor": (lambda w: w.all_reduce(ones(w, 1) if w.rank else 1.0), "Rank 0 .* a float where a tensor belongs."),
    "no memory": (lambda w: w.broadcast(torch.ones(2, device="meta")), ".* with no dense memory of its own.*"),
    "no pickle": (lambda w: w.all_gather_object(w.rank or (lambda: 0)), "Rank 0 .* its object can't be pickled.*"),
    "refuses pickling": (
        lambda w: w.broadcast_object(multiprocessing.Lock(), src=1),
        "Rank 1 .* its object can't be pickled: Lock objects .*",
    ),
    "subgroup": (lambda w: w.subgroup([0, 1 + w.rank // 2]), r"subgroup: rank 0 listed \[0, 1\] .* listed \[0, 2\]."),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_all_ranks_raise_the_same_error(three, name):
    call, pattern = DISAGREEMENTS[name]
    message = common_error(three, call)
    assert re.fullmatch(pattern, message), message


def test_each_rank_is_named_with_its_own_line_and_nothing_is_overwritten(three):
    def work(world):
        tensor = ones(world, 2) * 7
        if world.rank == 0:
            pending = world.all_reduce(tensor, "min", async_op=True)
        else:
            pending = world.all_reduce(tensor, "sum", async_op=True)
        return str(caught(pending.wait)), tensor.tolist()

    first = work.__code__.co_firstlineno
    for message, values in three.run(work):
        assert f"min (test_checks.py:{first + 3})" in message and f"sum (test_checks.py:{first + 5})" in message
        assert values == [7, 7]


def test_shapes_may_differ_where_counts_are_identical(three):
    def work(world):
        table = ones(world, 3, 4)
        views = list(table.split(1))
        assert world.all_gather(ones(world, 4) * world.rank, out=views) is views
        gathered, scattered, reduced = ones(world, 3, 4), ones(world, 2, 2), ones(world, 4, 1)
        world.gather(ones(world, 4) * world.rank, out=list(gathered.split(1)))
        world.scatter(scattered, views)
        world.reduce_scatter(views, out=reduced)
        summed = world.all_reduce(ones(world, *[(4,), (2, 2), (1, 4)][world.rank]))
        return [each.flatten().tolist() for each in (table, gathered, scattered, reduced, summed)]

    rows = [0] * 4 + [1] * 4 + [2] * 4
    assert three.run(work) == [[rows, [1] * 12 if r else rows, [r] * 4, [3 * r] * 4, [3] * 4] for r in range(3)]


def test_send_and_recv_check_their_pair(three):
    def work(world):
        if world.rank == 2:
            return None
        move = world.recv if world.rank else world.send
        errors = [
            caught(move, ones(world, 2 + world.rank), 1 - world.rank),
            caught(
                move(ones(world, 2, dtype=[torch.float32, torch.int32][world.rank]), 1 - world.rank, async_op=True).wait
            ),
        ]
        return [str(error) for error in errors], move(ones(world, 2) * (5 - world.rank), 1 - world.rank).tolist()

    sender, receiver, _ = three.run(work)
    assert sender == receiver
    (count, dtype), values = sender
    assert re.fullmatch(
        r"send and recv don't fit: rank 0 sent 2 of float32 \(\S+\); rank 1 expected 3 of float32 \(\S+\).", count
    )
    assert "rank 1 expected 2 of int32" in dtype and values == [5, 5]


def test_a_peer_must_be_another_rank(three):
    for error in three.run(lambda world: caught(world.send, ones(world, 1), world.rank)):
        assert isinstance(error, MismatchError) and "is not another rank of this group of 3" in str(error)


@pytest.mark.parametrize("marking", [{1}, {0, 2}, {0, 1, 2}])
def test_marking_work_as_failed_raises_once_on_the_others(three, marking):
    def work(world):
        if world.rank in marking:
            reasons = world.mark_failed(f"reason {world.rank} " + "x" * 500)
        else:
            error = caught(world.all_reduce, ones(world, 100_000))
            assert isinstance(error, WorkFailedError)
            reasons = error.reasons
        return reasons, in_step(world)

    assert three.run(work) == [({rank: f"reason {rank} " + "x" * 500 for rank in marking}, True)] * 3


def test_a_failure_reaches_a_rank_that_waits_inside_backward(three):
    def work(world):
        loss = world.differentiable_all_reduce(ones(world, 2).requires_grad_()).sum()
        reasons = world.mark_failed("no memory") if world.rank == 1 else caught(loss.backward).reasons
        return reasons, in_step(world)

    assert three.run(work) == [({1: "no memory"}, True)] * 3


@pytest.mark.parametrize("learns_by", ["waiting", "a blocking call", "failing too"])
def test_one_mark_stands_for_all_asynchronous_calls_in_flight(three, learns_by):
    def work(world):
        if world.rank == 0:
            time.sleep(0.05)
            return world.mark_failed("first"), in_step(world)
        handles = [world.all_reduce(ones(world, 1), async_op=True) for _ in range(3)]
        if learns_by == "failing too":
            return world.mark_failed("second"), in_step(world)
        return caught(handles[1].wait if learns_by == "waiting" else world.barrier).reasons, in_step(world)

    assert three.run(work) == [({0: "first"}, True)] * 3


def test_after_an_asynchronous_call_fails_on_one_rank_its_later_calls_are_not_matched_with_the_wrong_call(ranks):
    def work(world):
        too_large = torch.zeros(1).expand(2**50)  # Its contiguous copy can't be allocated.
        first, second = torch.ones(1), torch.ones(1) * 10
        handles = [world.all_reduce(each, async_op=True) for each in (first if world.rank else too_large, second)]
        if world.rank == 0:
            assert "can't allocate memory" in str(caught(handles[0].wait))
        reasons = caught(handles[0].wait).reasons if world.rank else world.mark_failed("no memory")
        return reasons, first.item(), second.item(), in_step(world)

    assert ranks(2).run(work) == [({0: "no memory"}, 1, 10, True)] * 2


def test_a_tensor_whose_storage_was_freed_is_refused(ranks):
    def work(world):
        (freed := torch.ones(4)).untyped_storage().resize_(0)
        return world.all_reduce(freed)

    assert "no dense memory of its own" in common_error(ranks(2), work)

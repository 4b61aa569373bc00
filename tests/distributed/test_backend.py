"""Plain torch.distributed calls on the "instep" backend."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from instep.distributed import internals
from instep.distributed.errors import MismatchError, WorkFailedError
from tests.distributed.worlds import caught, pool_for


@pytest.fixture
def two(ranks, transport):
    return pool_for(ranks, 2, transport)


def test_importing_torch_is_enough_to_register_it():
    program = """
import sys, torch, torch.distributed as dist
assert "instep.distributed.collectives.process_group" not in sys.modules
dist.init_process_group("instep", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(one := torch.ones(1))
print(dist.get_backend(), one.item())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (finished.stdout, finished.returncode) == ("instep 1.0\n", 0), finished.stderr


def test_the_private_names_of_torch_are_where_they_were():
    assert all(
        hasattr(dist.ProcessGroup, old) or hasattr(dist.ProcessGroup, new) for new, old in internals.OLD_NAMES.items()
    )
    assert issubclass(nn.BatchNorm2d, internals.BatchNorm) and hasattr(internals.AllgatherOptions(), "timeout")
    assert hasattr(dist.Work, "_source_rank") and hasattr(dist.ProcessGroup, "_register_backend")
    assert internals.premultiplier(dist._make_nccl_premul_sum(0.5)) == 0.5


def every_call(group, async_op):
    rank, size, seen = group.rank(), group.size(), []
    options = {"group": group, "async_op": async_op}

    def values(*shape):
        return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) + 10 * rank + len(seen)

    def record(work, *results):
        assert (work is not None) == async_op
        if async_op:
            work.wait()
        seen.append(results)

    def blanks(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        record(dist.all_reduce(x := values(2, 3), op, **options), x)
    record(dist.all_reduce(x := values(4).long(), dist.ReduceOp.BXOR, **options), x)
    record(dist.all_reduce(x := values(3) * 1j, **options), x)
    record(dist.broadcast(x := values(3), 1, **options), x)
    record(dist.reduce(x := values(3), 1, **options), x if rank == 1 else None)
    record(dist.all_gather(out := blanks(3), values(3), **options), out)
    record(dist.all_gather_into_tensor(x := torch.zeros(size * 2, 3), values(2, 3), **options), x)
    record(dist.gather(values(3), out := blanks(3) if rank == 0 else None, 0, **options), out)
    record(dist.scatter(x := torch.zeros(3), list(values(size, 3)) if rank == 1 else None, 1, **options), x)
    record(dist.reduce_scatter(x := torch.zeros(3), list(values(size, 3)), **options), x)
    record(dist.reduce_scatter_tensor(x := torch.zeros(3), values(size * 3), **options), x)
    record(dist.all_to_all_single(x := torch.zeros(4, 2), values(4, 2), **options), x)
    record(
        dist.all_to_all_single(x := torch.zeros(2 + 4 * rank, 2), values(4, 2), [1 + 2 * rank] * 2, [1, 3], **options),
        x,
    )
    record(dist.barrier(**options))

    dist.all_reduce(sparse := (values(3, 2) * torch.eye(3)[rank, :, None]).to_sparse(1), group=group)
    dist.all_gather_object(objects := [None] * size, {"rank": rank}, group=group)
    dist.broadcast_object_list(shared := [rank, rank * 2], 1, group=group)
    dist.scatter_object_list(own := [None], [5, 6], 0, group=group)
    operations = [(dist.isend, values(3)), (dist.irecv, x := torch.zeros(3))]
    for work in dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank, group) for each in operations]):
        work.wait()
    sender = dist.recv(x[:1], group=group) if rank == 0 else dist.send(values(1), 0, group)
    return seen, sparse.to_dense(), objects, shared, own, x, sender


@pytest.mark.parametrize("async_op", [False, True])
def test_every_call_gives_what_gloo_gives(two, async_op):
    def work(world):
        assert dist.get_backend() == "instep"
        gloo = dist.new_group(backend="gloo")
        results = [every_call(group, async_op) for group in (dist.group.WORLD, gloo)]
        dist.destroy_process_group(gloo)
        return results

    for ours, theirs in two.run(work):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_calls_that_gloo_lacks(two):
    def work(world):
        rank = world.rank
        dist.all_reduce(scaled := torch.ones(2) + rank, dist._make_nccl_premul_sum(0.5))
        dist.all_to_all(out := [torch.zeros(rank), torch.zeros(rank)], [torch.ones(0), torch.ones(1) + rank])
        dist.all_gather(uneven := [torch.zeros(0), torch.zeros(3)], torch.ones(3 * rank))
        return scaled.tolist(), torch.cat(out).tolist(), torch.cat(uneven).tolist()

    assert two.run(work) == [([1.5, 1.5], [], [1, 1, 1]), ([1.5, 1.5], [1, 2], [1, 1, 1])]


def test_buffers_need_an_identical_number_of_elements_but_not_an_identical_shape(two):
    def work(world):
        table, own = torch.zeros(2, 3), torch.zeros(3)
        dist.all_gather(list(table.split(1)), torch.arange(3.0) + 3 * world.rank)
        dist.reduce_scatter(own, list(table.split(1)))
        return table.tolist(), own.tolist(), str(caught(dist.all_gather, list(table.split(1)), torch.zeros(4)))

    for rank, (table, own, message) in enumerate(two.run(work)):
        assert table == [[0, 1, 2], [3, 4, 5]] and own == [2 * each for each in table[rank]]
        assert "holds 3 elements where 4 are needed" in message


GLOO_FAULTS = {
    "unequal lengths abort or give garbage": (
        lambda rank: dist.all_gather([torch.zeros(2 + rank), torch.zeros(2 + rank)], torch.ones(2 + rank)),
        "disagree on the number of elements",
    ),
    "different collectives hang": (
        lambda rank: dist.broadcast(torch.ones(2), 0) if rank else dist.all_reduce(torch.ones(2)),
        "disagree on the operation",
    ),
    "different dtypes give wrong numbers": (
        lambda rank: dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32)),
        "disagree on dtype",
    ),
    "different reductions give wrong numbers": (
        lambda rank: dist.all_reduce(
            torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, async_op=True
        ).wait(),
        "disagree on the reduction",
    ),
}


@pytest.mark.parametrize("fault", GLOO_FAULTS)
def test_gloos_faults_are_errors_here(two, fault):
    call, words = GLOO_FAULTS[fault]

    def work(world):
        error = caught(call, world.rank)
        dist.all_reduce(total := torch.ones(1))
        return error, total.item()

    for error, total in two.run(work):
        assert isinstance(error, MismatchError) and words in str(error) and "(test_backend.py:" in str(error)
        assert total == 2


def test_futures_carry_results_and_errors_and_their_callbacks_may_communicate(two):
    def work(world):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        result = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()
        return result.item(), str(caught(dist.all_reduce(torch.ones(world.rank), async_op=True).get_future().wait))

    for result, message in two.run(work):
        assert result == 4 and "disagree on the number of elements" in message


def test_a_wait_with_a_time_out_can_be_repeated(two):
    def work(world):
        with world.subgroup([0, 1]) as side:
            if world.rank:
                side.barrier()
            handle = dist.all_reduce(torch.ones(1), async_op=True)
            if not world.rank:
                assert isinstance(caught(handle.wait, timedelta(seconds=0.05)), TimeoutError)
                assert not handle.is_completed()
                side.barrier()
            return handle.wait(), handle.is_completed(), handle.result()[0].item()

    assert two.run(work) == [(True, True, 2)] * 2


def test_dtensors_redistribute_and_are_not_taken_for_plain_tensors(two):
    def work(world):
        from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

        local = torch.arange(8.0).view(4, 2) * (world.rank + 1)
        sharded = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Partial()]).redistribute(
            placements=[Shard(0)]
        )
        return sharded.full_tensor().flatten().tolist(), str(caught(world.all_reduce, sharded))

    for values, message in two.run(work):
        assert values == list(range(0, 24, 3)) and "DTensor with no dense memory of its own" in message


def test_a_failure_marked_on_the_world_releases_a_rank_inside_fsdp(two):
    def work(world):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh

        model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        loss = model(torch.ones(2, 4)).sum()
        error = WorkFailedError(world.mark_failed("no memory")) if world.rank else caught(loss.backward)
        return error.reasons, world.all_gather_object(world.rank)

    assert two.run(work) == [({1: "no memory"}, [0, 1])] * 2

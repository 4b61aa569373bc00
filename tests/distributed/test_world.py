"""Starting a world, its subgroups, and the calls that are more than values."""

import gc
import os
import subprocess
import sys
import time
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import instep
from instep.distributed.errors import MismatchError
from instep.errors import InputError
from tests.distributed.cases import MOVING, REDUCING, Case, assert_as_reference, perform
from tests.distributed.worlds import SIMULATED, caught, pool_for
from tests.ranks import Pool


def test_one_process_needs_no_group():
    with instep.start("cpu") as world:
        assert (world.rank, world.size, world.backend, world.transport.name) == (0, 1, "none", "none")
        assert world.all_gather_object("a") == ["a"] and world.broadcast_object("b") == "b"
        assert world.mark_failed("alone") == {0: "alone"}
        assert world.subgroup([0]).all_reduce(torch.tensor(2.0), "avg") == 2
        assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK=2 with WORLD_SIZE=2 is not a rank"),
        ({"LOCAL_RANK": "first"}, "LOCAL_RANK=first with"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "lacks MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_launchers_variables_are_checked(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        instep.start("cpu")


def test_a_misspelt_transport_is_refused():
    with Pool(2, device=None, env={"INSTEP_TRANSPORT": "glue"}) as pool:
        for error in pool.run(lambda: caught(instep.start, "cpu")):
            assert isinstance(error, InputError) and "It can be auto or gloo" in str(error)


def test_a_memory_cap_reaches_the_accelerator():
    with instep.start("cpu", max_memory="1MB") as world:
        assert world.accelerator.memory().available == 0


UNDER_TORCHRUN = """
import torch, instep
for _ in range(2):
    with instep.start("cpu") as world:
        assert (world.backend, world.transport.name, world.local_size) == ("instep", "shared memory", 2)
        assert world.all_reduce(torch.tensor(world.rank + 1)) == 3
    assert not torch.distributed.is_initialized()
"""


def test_under_torchrun_twice_in_a_row(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", tmp_path / "job.py"], check=True, timeout=200)


@pytest.mark.parametrize(
    ("made_with", "device", "backend"),
    [
        ("gloo", "cpu", "gloo"),
        ("instep", "cpu", "instep"),
        ("cpu:gloo,sim:simccl", "cpu", "gloo"),
        ("cpu:gloo,sim:simccl", "sim", "simccl"),
        ("simccl", "sim", "simccl"),
        ("gloo", "sim", "gloo"),
    ],
)
def test_on_the_programs_own_group(made_with, device, backend):
    def work():
        from instep.devices.registry import find_accelerator

        if "sim" in made_with:
            find_accelerator("sim")
        rank = int(os.environ["RANK"])
        dist.init_process_group(made_with, "file://" + os.environ["INSTEP_STORE_FILE"], rank=rank, world_size=2)
        del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update(RANK="5", WORLD_SIZE="9", PL_TORCH_DISTRIBUTED_BACKEND="mpi")
        with instep.start(device) as world:
            facts = world.backend, world.rank, world.size, world.local_rank, world.local_size
            total = world.all_reduce(torch.ones(1).to(world.device)).item()
            error = caught(world.broadcast, torch.ones(1).to(world.device), src=rank)
        dist.all_reduce(afterwards := torch.ones(1).to(world.device if backend == "simccl" else "cpu"))
        return facts, total, type(error), afterwards.item()

    with Pool(2, device=None) as pool:
        assert pool.run(work) == [((backend, rank, 2, rank, 2), 2, MismatchError, 2) for rank in range(2)]


def test_subgroups_work_side_by_side_and_name_the_jobs_ranks(three):
    def work(world):
        groups = [world.subgroup(ranks) for ranks in ([0], [2, 1])]
        assert groups[not world.rank] is None
        with groups[bool(world.rank)] as group:
            gathered = group.all_gather(torch.tensor(world.rank).to(world.device)).tolist()
            message = str(caught(group.all_reduce, torch.ones(world.rank))) if world.rank else None
        return group.rank, gathered, message, world.all_gather_object(0)

    alone, first, second = three.run(work)
    assert (alone[:2], first[:2], second[:2]) == ((0, [0]), (0, [1, 2]), (1, [1, 2]))
    assert "Rank 1 sent 1" in first[2] and "rank 2 sent 2" in first[2]


def test_objects_of_any_size(three):
    values = [None, {"text": "é" * 300_000, "tensor": torch.arange(3).tolist()}, b"x" * 230]

    def work(world):
        gathered = [world.all_gather_object(each) for each in (values[world.rank], world.rank)]
        return gathered, [world.broadcast_object(values[world.rank], src) for src in range(3)]

    assert three.run(work) == [([values, [0, 1, 2]], values)] * 3


def test_asynchronous_calls_keep_their_buffers_and_their_order(three):
    def work(world):
        handles = [
            world.all_gather(torch.full((70_000, 2), 3.0 * index + world.rank).to(world.device)[:, 0], async_op=True)
            for index in range(4)
        ]
        gc.collect()
        litter = [torch.full((140_000,), -1.0).to(world.device) for _ in range(8)]
        total = world.all_reduce(litter[0]).min().item()
        results = [handle.wait() for handle in reversed(handles)]
        values, last = [each.cpu().unique().tolist() for each in results], weakref.ref(results[0])
        del handles, results
        return total, values, last() is None

    assert three.run(work) == [(-3, [[9, 10, 11], [6, 7, 8], [3, 4, 5], [0, 1, 2]], True)] * 3


def test_an_asynchronous_call_on_the_host_returns_before_the_others_arrive(ranks, transport, tmp_path):
    def work(world):
        while world.rank and not (tmp_path / "called").exists():
            time.sleep(0.01)
        with torch.inference_mode():
            handle = world.all_reduce(torch.ones(2, 2)[:, 0], async_op=True)
        (tmp_path / "called").touch()
        return handle.wait().tolist()

    assert pool_for(ranks, 2, transport).run(work, timeout=60) == [[2, 2]] * 2


def test_messages_keep_their_order_within_a_tag(ranks):
    def work(world):
        if world.rank == 0:
            handles = [world.send(torch.full((n,), n), 1, tag=n % 2, async_op=True) for n in range(6)]
            return [handle.wait().numel() for handle in handles]
        return [
            world.recv(torch.zeros(n, dtype=torch.int64), None if n == 1 else 0, tag=n % 2).sum().item()
            for n in (1, 3, 5, 0, 2, 4)
        ]

    assert ranks(2).run(work)[1] == [1, 9, 25, 0, 4, 16]


@pytest.mark.parametrize("dummy_rank", [None, 0])
def test_gradients_flow_through_gather_and_reduce_as_in_one_process(three, dummy_rank):
    def leaves():
        return [torch.randn(n, 3, generator=torch.Generator().manual_seed(n)).requires_grad_() for n in (4, 0, 2)]

    def loss(rank, own, gathered, summed):
        return (own @ gathered.T).logsumexp(1).sum() + (rank + 1) * (summed * gathered).sin().sum()

    def work(world):
        own = leaves()[world.rank].detach().to(world.device).requires_grad_()
        with world.filler() if world.rank == dummy_rank else nullcontext():
            value = loss(
                world.rank, own, world.differentiable_all_gather(own), world.differentiable_all_reduce(own.sum(0))
            )
        (value * (world.rank != dummy_rank)).backward()
        return value.item(), own.grad.cpu()

    rows = {rank: leaf for rank, leaf in enumerate(leaves()) if rank != dummy_rank}
    everything = torch.cat(list(rows.values()))
    losses = {rank: loss(rank, own, everything, everything.sum(0)) for rank, own in rows.items()}
    sum(losses.values()).backward()
    for rank, (value, gradient) in enumerate(three.run(work)):
        if rank == dummy_rank:
            assert not gradient.any()
        else:
            torch.testing.assert_close((value, gradient), (losses[rank].item(), rows[rank].grad), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["sim", "sim with all limits"])
def test_each_collective_works_as_a_groups_first_operation(kind):
    cases = [Case(name, torch.int64) for name in ("all_gather", *REDUCING, *MOVING)]

    def work(world):
        results = [perform(world, cases[0])]  # and this one as the process's
        for case in cases[1:]:
            with world.subgroup([0, 1]) as fresh:
                results.append(perform(fresh, case))
        return results

    with Pool(2, "sim", SIMULATED[kind]) as pool:
        assert_as_reference(pool.run(work), cases)


def test_checks_and_objects_never_read_the_device(ranks):
    def work(world):
        from instep.testing.sim import simulate

        tensor, layer = torch.ones(6).to(world.device), instep.SyncBatchNorm(3, device=world.device)
        with simulate() as hardware:
            world.all_gather_object(world.barrier())
            world.all_gather_uneven(world.all_reduce(tensor)[world.rank :])
            caught(world.all_reduce, tensor[world.rank :])
            layer(tensor.view(2, 3)).sum().backward()
            return dict(hardware.synchronizations)

    assert ranks(2, "sim").run(work) == [{}, {}]


def test_what_a_devices_backend_lacks_goes_through_the_host(ranks):
    def work(world):
        from unittest import mock

        from instep.distributed.transport.primitives import Primitives

        lacking = mock.Mock(side_effect=RuntimeError("Backend simccl does not support alltoall_base"))
        with world.subgroup([0, 1]) as group, mock.patch.object(Primitives, "all_to_all", lacking):
            results = [
                group.all_to_all(torch.tensor([1, 2]).to(world.device) * 10**world.rank).tolist() for _ in range(2)
            ]
        return results, lacking.call_count

    assert ranks(2, "sim").run(work) == [([[1, 10]] * 2, 1), ([[2, 20]] * 2, 1)]


def test_a_large_all_reduce_needs_no_second_copy(ranks, transport):
    def work(world):
        import resource

        import psutil

        data = torch.ones(64 * 2**20)
        before = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + data.nbytes // 4, before[1]))
        try:
            return world.all_reduce(data, check=False).min().item()
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    assert pool_for(ranks, 2, transport).run(work) == [2, 2]

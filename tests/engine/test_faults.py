import sys
import weakref

import psutil
import pytest
import torch
from torch import nn

import instep
from instep import Engine
from instep.devices import host_memory
from instep.engine.report import ItemTooLargeError, NonFiniteError, RankFailedError, UpdateFailedError
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step, gradients
from tests.engine.toy import Toy, plain_steps, toy_engine, toy_loss, toy_rows, toy_step, weights_of
from tests.ranks import Pool

BATCHES = [toy_rows(seed=seed) for seed in range(6)]


@pytest.mark.parametrize("phase", ["forward", "backward", "accumulate"])
@pytest.mark.parametrize("rank", [1, None])
def test_running_out_of_memory_changes_nothing_but_the_retries(ranks, phase, rank):
    def train(world):
        engine = toy_engine(world)
        with inject(world, Fault("oom", rank=rank, step=5, phase=phase)):
            reports = [toy_step(engine, rows) for rows in BATCHES]
        return reports, weights_of(engine), engine.memory_plan.step_cost

    history, final = plain_steps(BATCHES)
    results = ranks(2).run(train)
    for reports, weights, _ in results:
        assert [report.retries for report in reports] == [0, 0, 0, 0, 1 if rank else 2, 0]
        assert [report.loss for report in reports] == pytest.approx([loss for loss, _ in history], rel=1e-5)
        torch.testing.assert_close(weights, dict(final))
    assert [budget is not None for *_, budget in results] == [rank is None, True]


def test_a_failure_in_the_middle_of_backward_leaves_no_gradient_and_frees_its_activations(ranks):
    def train(world):
        engine, failed, freed = toy_engine(world), [], []

        def fail(_):
            raise world.accelerator.out_of_memory_error()

        def loss(model, rows):
            freed.extend(reference() is None for reference in failed)
            hidden = [model.blocks[0](row) for row in rows]
            if world.rank == 1 and not failed:
                hidden[0].register_hook(fail)
                failed.append(weakref.ref(hidden[0]))
            outputs = [(model.rare if len(x) > 6 else model.out)(model.blocks[1](x))[:, 0] for x in hidden]
            return sum((y - row.sum(1)).square().sum() for y, row in zip(outputs, rows, strict=True))

        return toy_step(engine, BATCHES[0], loss).loss, gradients(engine.parameters()), freed

    results = ranks(2).run(train)
    for loss, grads, _ in results:
        assert_same_step((loss, grads), plain_steps(BATCHES)[0][0])
    assert results[1][2] and all(results[1][2])


def test_map_recovers_too(ranks):
    def apply(world):
        engine = toy_engine(world)
        with inject(world, Fault("oom", rank=0, phase="map")):
            return engine.map(range(9), lambda model, part: part), engine.retries

    assert ranks(2).run(apply) == [(list(range(9)), 1)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_real_allocation_failure_under_a_memory_cap(ranks):
    def train(world):
        def hungry(model, rows):
            ballast = torch.ones(len(rows), 100_000_000, dtype=torch.uint8)
            return toy_loss(model, rows) * ballast[0, 0]

        engine = toy_engine(world)
        if world.rank == 1:
            world.accelerator.cap_memory(psutil.Process().memory_info().rss + 250_000_000)
        report = engine.step(BATCHES[0], hungry, weight=len)
        return report, gradients(engine.parameters()), engine.memory_plan.step_cost

    pool = ranks(2, env={"OWN_POOL": "the cap stays"})
    results = pool.run(train)
    pool.close()
    for report, grads, _ in results:
        assert report.retries == 1
        assert_same_step((report.loss, grads), plain_steps(BATCHES)[0][0])
    assert [budget for *_, budget in results] == [None, 1.5]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_cap_still_holds_once_freed_pages_have_been_handed_back():
    def fill():
        cpu = instep.start("cpu").accelerator
        cpu.tune()
        cpu.cap_memory(cap := cpu.memory().used + 300_000_000)
        held = [torch.ones(10_000_000, dtype=torch.uint8) for _ in range(20)]
        del held[:-1]  # the last keeps the heap from shrinking
        cpu.release_memory()
        with cpu.guard_memory(), pytest.raises(RuntimeError, match="can't allocate"):
            for _ in range(60):
                held.append(torch.ones(10_000_000, dtype=torch.uint8))
        return cpu.memory().used - cap

    with Pool(1, device=None) as pool:
        assert -100_000_000 < pool.run(fill)[0] <= 0


def test_a_single_item_turns_on_activation_checkpointing_and_then_stops_all_ranks(ranks):
    def train(world):
        model = Toy()
        engine = Engine(model, lambda p: torch.optim.SGD(p, lr=0), world=world, micro_cost=1, blocks=model.blocks)
        calls = []
        model.blocks[0][0].register_forward_hook(lambda *_: calls.append(1))
        with inject(world, Fault("oom", rank=0)):
            step = toy_step(engine, BATCHES[0][:2]).loss, gradients(engine.parameters())
        with inject(world, Fault("oom", rank=0, times=9)), pytest.raises(ItemTooLargeError, match="cost of 9") as error:
            toy_step(engine, BATCHES[0][::-1])
        return step, calls, error.value.index, engine.steps

    results = ranks(2).run(train)
    for step, _, index, steps in results:
        assert_same_step(step, plain_steps([BATCHES[0][:2]])[0][0])
        assert (index, steps) == (6, 1)
    assert len(results[0][1]) == 2  # forward, and again in backward


def test_items_that_cost_nothing_are_not_retried_for_ever():
    with instep.start("cpu") as world, inject(world, Fault("oom", times=50)), pytest.raises(ItemTooLargeError):
        toy_engine(world).step(BATCHES[0], toy_loss, cost=lambda row: 0)


def test_an_error_on_one_rank_reaches_all_and_updates_nothing(ranks):
    def train(world):
        engine = toy_engine(world)
        kind, words = (RuntimeError, "^an injected") if world.rank == 1 else (RankFailedError, "Rank 1 raised Runtime")
        with inject(world, Fault("error", rank=1, phase="accumulate")), pytest.raises(kind, match=words):
            toy_step(engine, BATCHES[1])
        return toy_step(engine, BATCHES[0]).loss, gradients(engine.parameters())

    for step in ranks(3).run(train):
        assert_same_step(step, plain_steps(BATCHES)[0][0])


def test_running_out_inside_the_update_is_raised_on_all_ranks(ranks):
    def train(world):
        with inject(world, Fault("oom", rank=1, phase="update")), pytest.raises(UpdateFailedError, match="Rank 1"):
            toy_step(toy_engine(world), BATCHES[0])

    ranks(2).run(train)


def test_a_non_finite_gradient_or_loss_on_one_rank_skips_the_update_on_all(ranks):
    def train(world):
        engine = toy_engine(world)
        with inject(world, Fault("nan", rank=1, step=2, phase="accumulate")):
            reports = [toy_step(engine, rows) for rows in BATCHES[:3]]

        def infinite(model, rows):
            return toy_loss(model, rows) + (float("inf") if world.rank else 0)

        reports += [toy_step(engine, BATCHES[3], infinite) for _ in range(9)]
        with pytest.raises(NonFiniteError, match="10 steps in a row"):
            toy_step(engine, BATCHES[3], infinite)
        return [report.skipped for report in reports], weights_of(engine)

    for skipped, weights in ranks(2).run(train):
        assert skipped == [False, True, False] + [True] * 9
        torch.testing.assert_close(weights, dict(plain_steps([BATCHES[0], BATCHES[2]])[1]))


def test_fp16_overflow_on_one_rank_lowers_the_scale_on_all_and_loses_no_batch(ranks):
    def train(world):
        engine = toy_engine(world, precision="fp16")
        report = toy_step(engine, BATCHES[0], lambda model, rows: toy_loss(model, rows) * (1 + 999 * world.rank))
        return report.skipped, report.retries, engine.state_dict()["loss_scale"][0], weights_of(engine)

    (skipped, retries, scale, weights), other = ranks(2).run(train)
    assert not skipped and retries > 2 and scale == 2**16 / 4**retries == other[2]
    torch.testing.assert_close(weights, other[3], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [(torch.optim.AdamW, 2), (torch.optim.SGD, 0), (lambda p: torch.optim.SGD(p, momentum=0.9), 1)],
)
def test_the_optimizers_memory_is_held_from_the_start_and_its_counters_are_not_advanced(ranks, optimizer, copies):
    def build(world):
        model = nn.Linear(500, 500, bias=False)
        before = world.accelerator.memory().used
        engine = Engine(model, optimizer, world=world)
        held, state = world.accelerator.memory().used - before, dict(engine.optimizer.state)
        engine.step([0], lambda model, _: model.weight.sum())
        counters = [float(own["step"]) for own in engine.optimizer.state.values() if "step" in own]
        return round(held / 1e6), round((world.accelerator.memory().used - before) / 1e6), state, counters

    assert ranks(1, "sim").run(build) == [(2 + copies, 2 + copies, {}, [1.0] * (copies == 2))]


@pytest.mark.parametrize(
    ("membership", "group", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_cgroups_limit_bounds_what_all_of_a_hosts_ranks_may_take(tmp_path, monkeypatch, membership, group, files):
    (tmp_path / group / "step").mkdir(parents=True)
    (tmp_path / group / "step" / files[0]).write_text("max\n")
    (tmp_path / group / files[0]).write_text("900000000\n")
    (tmp_path / group / files[1]).write_text("600000000\n")
    (tmp_path / group / "memory.stat").write_text(f"anon 5\n{files[2]} 100000000\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{membership}\n")
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    assert host_memory.free_bytes() == 400_000_000
    with instep.start("cpu") as world:
        cpu = type(world.accelerator)()
    cpu.select(0, 2)
    assert cpu.memory().available == pytest.approx(180_000_000, abs=5e6)

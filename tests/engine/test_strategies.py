"""Whatever the ranks shard, a step is the plain loop's."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import instep
from instep import Engine, InputError
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.parallel.shards import ShardExchange, local_shard
from instep.engine.report import ItemTooLargeError
from instep.testing.faults import Fault, inject
from instep.testing.sim import simulate
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.engine.strategies import (
    BATCHES,
    assert_plain,
    engine_of,
    hook_gradient,
    predictions,
    steps_of,
    whole_weights,
)
from tests.engine.toy import Toy, sgd, toy_loss, toy_step
from tests.hearing import notices

SHARDING = ["shard-optimizer", "shard"]


@pytest.mark.parametrize("strategy", SHARDING)
@pytest.mark.parametrize(("size", "micro_cost"), [(1, None), (2, None), (3, None), (3, 4)])
def test_clipped_steps_with_unequal_and_empty_local_batches_equal_a_plain_loop(ranks, strategy, size, micro_cost):
    def train(world):
        engine = engine_of(world, strategy, micro_cost=micro_cost, max_grad_norm=0.5)
        held = sum(map(torch.numel, engine.parameters().values()))
        return steps_of(engine), whole_weights(engine), held, engine.trained_count

    results = ranks(size).run(train)
    for history, weights, *_ in results:
        assert_plain(history, weights, clip=0.5)
    assert sum(held for _, _, held, _ in results) == results[0][3] == 55


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("strategy", ["replicate", *SHARDING])
def test_on_a_device_steps_agree_and_offloaded_state_is_on_the_host(ranks, strategy, offload):
    def train(world):
        engine = engine_of(world, strategy, offload=offload, micro_cost=8)
        history = steps_of(engine)
        held = [*engine.parameters().values(), *(slot["momentum_buffer"] for slot in engine.optimizer.state.values())]
        return history, whole_weights(engine), {tensor.device.type for tensor in held}

    for history, weights, places in ranks(2, "sim").run(train):
        assert_plain(history, weights)
        assert places == {"cpu" if offload else "sim"}


class Wayward(nn.Module):
    """All that FSDP2 alone would hang on or refuse. A row's length decides which blocks run, and how."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Forked() for _ in range(3)])
        self.blocks[2].left.weight = self.blocks[0].left.weight
        self.blocks[1].left.requires_grad_(False)
        self.scale, self.wide = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(4, dtype=torch.float64))
        self.out, self.borrowed = nn.Linear(4, 1), self.blocks[2].right

    def forward(self, values):
        values = self.borrowed(values)
        if len(values) == 2:
            with torch.no_grad():
                values = self.blocks[1](values)["values"]
        for index in {1: [], 3: [2, 0], 5: [1, 1]}.get(len(values), [0, 1, 2]):
            values = self.blocks[index](values, right=len(values) > 6)["values"]
        if len(values) == 6:
            self.blocks[0](values)
        return self.out(values * self.scale * self.wide.float())[:, 0]


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, values, right=False):
        return {"values": (self.right if right else self.left)(values).tanh()}


@pytest.mark.parametrize(("strategy", "recompute"), [("shard-optimizer", False), ("shard", False), ("shard", True)])
def test_ranks_may_call_other_blocks_in_another_order_and_use_other_parameters(ranks, strategy, recompute):
    def train(world):
        engine = engine_of(world, strategy, lambda parameters: torch.optim.SGD(parameters, lr=0.1), Wayward())
        engine.memory_plan = MemoryPlan(recompute=recompute)
        with torch.inference_mode():
            predictions(engine)
        return steps_of(engine), predictions(engine)

    model, expected = Wayward(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in BATCHES:
        optimizer.zero_grad()
        (loss := toy_loss(model, batch) / sum(map(len, batch))).backward()
        expected.append((loss.item(), gradients(model.named_parameters())))
        optimizer.step()
    for history, predicted in ranks(3).run(train):
        for step, plain in zip(history, expected, strict=True):
            assert_same_step(step, plain)
        torch.testing.assert_close(predicted, torch.cat([model(row) for row in BATCHES[0]]).detach())


@pytest.mark.parametrize("where", ["forward", "inside a block", "backward", "inside backward", "accumulate"])
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_out_of_memory_on_one_sharded_rank_releases_the_others_and_counts_nothing_twice(ranks, where, device):
    def train(world):
        engine, calls = engine_of(world, "shard"), []

        def fail(*_):
            calls.append(None)
            if world.rank == 1 and len(calls) == 2:  # after a first row has been through
                raise world.accelerator.out_of_memory_error()

        inner = engine.model.blocks[0][1]
        if where == "inside a block":
            inner.register_forward_hook(fail)
        elif where == "inside backward":
            inner.register_forward_hook(partial(hook_gradient, fail))
        with inject(world, *([] if "inside" in where else [Fault("oom", rank=1, phase=where)])):
            history = steps_of(engine)
        return history, whole_weights(engine), engine.retries, engine.memory_plan.step_cost is None

    for rank, (history, weights, retries, unchanged) in enumerate(ranks(2, device).run(train)):
        assert_plain(history, weights)
        assert (retries, unchanged) == (1, rank == 0)


def wide_model():
    torch.manual_seed(0)
    model = nn.Module()
    model.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(8)))
    return model


def test_memory_that_really_runs_out_in_a_sharded_micro_batch_gives_the_same_step_or_none(ranks):
    def train(world):
        batch = list(torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0)).to(world.device))
        engine = engine_of(world, "shard", lambda parameters: torch.optim.SGD(parameters, lr=0), wide_model())

        def step(free):
            with simulate(free=free if world.rank else None) as device:
                report = engine.step(batch, lambda model, part: model.blocks(part).square().sum(), load=torch.cat)
                return (report.loss, engine.gradients()), report.retries, device.peak - device.used

        expected, _, needed = step(None)
        found, retries, _ = step(needed - 1)
        assert retries == 1
        assert_same_step(found, expected)
        engine.memory_plan = MemoryPlan(1, may_recompute=False)
        with pytest.raises(ItemTooLargeError):
            step(100_000)  # a block's weights arrive, and can't be unpacked
        assert_same_step(step(None)[0], expected)

    ranks(2, "sim").run(train)


def test_each_strategy_and_offload_hold_less_of_the_device(ranks):
    def measure(world):
        gc.collect()
        peaks, kept = {}, []
        for key in [("replicate", False), ("shard-optimizer", False), ("shard", False), ("shard", True)]:
            with simulate() as device:
                before = device.used
                engine = engine_of(world, key[0], torch.optim.AdamW, wide_model(), offload=key[1])
                for _ in range(2):
                    engine.step(torch.ones(2, 128).to(world.device), lambda m, x: m.blocks(x).sum(), load=torch.stack)
                peaks[key] = (device.used - before) / (4 * engine.trained_count)
            kept.append(engine)
        return peaks

    # In copies of the weights. The staging buffers of `shard-optimizer` are as large as this small model.
    assert list(ranks(2, "sim").run(measure)[0].values()) == pytest.approx([4, 3 + 1.5, 2, 0], abs=0.05)


@pytest.mark.parametrize("strategy", SHARDING)
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(ranks, strategy):
    def train(world):
        engine = engine_of(world, strategy)
        with inject(world, Fault("nan", rank=1, phase="reduce")):
            skipped = toy_step(engine, BATCHES[1]).skipped
        return skipped, steps_of(engine), whole_weights(engine)

    for skipped, history, weights in ranks(2).run(train):
        assert skipped
        assert_plain(history, weights)


@pytest.mark.parametrize("working_copies", [False, True])
@pytest.mark.parametrize("strategy", SHARDING)
def test_fp16_redoes_an_overflow_and_matches_replicated_weights(ranks, strategy, working_copies):
    def train(world, strategy):
        engine = engine_of(world, strategy, precision="fp16", working_copies=working_copies)
        batch = [row.half() if working_copies else row for row in BATCHES[0]]
        reports = [toy_step(engine, batch, lambda model, rows: 8 * toy_loss(model, rows)) for _ in range(2)]
        dtypes = {parameter.grad.dtype for parameter in engine.parameters().values() if parameter.grad is not None}
        return reports, engine.gradients(), dtypes, engine.state_dict()["loss_scale"]

    expected = ranks(2).run(train, "replicate")[0]
    results = ranks(2).run(train, strategy)
    for reports, found, dtypes, scale in results:
        assert reports[0].retries > 0 and not any(report.skipped for report in reports)
        assert reports[1].grad_norm == pytest.approx(expected[0][1].grad_norm, rel=5e-3)
        assert gradient_error(found, expected[1]) < 5e-3
        assert dtypes == {torch.float32} and scale == results[0][3]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", ["replicate", *SHARDING])
def test_a_snapshot_replaces_the_weights_and_the_average_follows_them(ranks, strategy, precision):
    def train(world):
        model = Toy()
        model.register_forward_pre_hook(lambda module, inputs: inputs[0].to(module.out.weight.dtype))
        engine = engine_of(world, strategy, model=model, precision=precision, working_copies=True)
        at_start, snapshot, average = predictions(engine), engine.snapshot(), whole_weights(engine)
        engine.keep_average(0.75)
        for batch in BATCHES:
            toy_step(engine, batch)
            average = {name: 0.75 * average[name] + 0.25 * new for name, new in whole_weights(engine).items()}
        trained, weights = predictions(engine), whole_weights(engine)
        with engine.using(snapshot), engine.gathered() as whole:
            assert whole and torch.equal(predictions(engine), at_start)
            with pytest.raises(InputError, match="`step` can't be called inside"):
                toy_step(engine, BATCHES[0])
        with pytest.raises(ZeroDivisionError), engine.using(snapshot):
            engine.map([0, 1], lambda model, part: 1 / 0)
        assert torch.equal(predictions(engine), trained) and not torch.allclose(trained, at_start, atol=0.05)
        torch.testing.assert_close(whole_weights(engine), weights, rtol=0, atol=0)
        torch.testing.assert_close(engine.state_dict()["average"], average)

    ranks(2).run(train)


def test_gathered_weights_need_no_collective_and_without_room_each_call_gathers(ranks):
    def run(world):
        engine, found = engine_of(world, "shard", None, wide_model()), []
        gather, rows = world.all_gather, torch.ones(2, 1, 128).to(world.device)

        def decode(model, part):
            values = part[0]
            for _ in range(2 + world.rank):
                values = model.blocks(values)
            return values

        for free in (None, 500_000):
            sent = []
            with simulate(free=free if world.rank else None), engine.gathered() as whole:
                world.all_gather = lambda *args, sent=sent, **kwargs: sent.append(None) or gather(*args, **kwargs)
                try:
                    found.append((whole, torch.stack(engine.map(rows, decode)), len(sent)))
                finally:
                    del world.all_gather
        return found

    (whole, expected, quiet), (gathered, found, sent) = ranks(2, "sim").run(run)[0]
    assert (whole, quiet, gathered, sent) == (True, 0, False, 3 * 8)
    torch.testing.assert_close(found, expected)
    model = wide_model().blocks
    torch.testing.assert_close(found[0], model(model(torch.ones(128))).detach())


def test_sync_batch_norm_works_under_shard(ranks):
    def network(norm):
        torch.manual_seed(0)
        model = nn.Module()
        model.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()) for _ in range(2)))
        return model

    def loss(model, values):
        return (model.blocks(values) - values).square().sum()

    def train(world):
        engine = engine_of(world, "shard", model=network(instep.SyncBatchNorm))
        return engine.step(BATCHES[1], loss, weight=len, cost=len, load=torch.cat).loss, engine.gradients()

    model = network(nn.BatchNorm1d)
    (value := loss(model, torch.cat(BATCHES[1])) / 11).backward()
    for step in ranks(3).run(train):
        assert_same_step(step, (value.item(), gradients(model.named_parameters())))


def test_shards_travel_whole_through_messages_smaller_than_a_tensor(ranks):
    def exchange(world):
        def make(rank):
            generator = torch.Generator().manual_seed(rank)
            return [torch.randn(shape, generator=generator) for shape in [(7, 5), (1, 9), (2,), (0, 3), (9, 2, 2)]]

        messages, own = ShardExchange(world, largest_message=100), make(world.rank)
        for bucket in messages.buckets(dict(enumerate(own))):
            bucket.reduce()
        wholes = [torch.zeros_like(tensor, dtype=torch.float64) for tensor in own]
        messages.all_gather([local_shard(tensor, world) for tensor in own], wholes)
        torch.testing.assert_close(
            [whole.float() for whole in wholes], list(map(sum, zip(*map(make, range(3)), strict=True)))
        )

    ranks(3).run(exchange)


def test_what_cannot_be_sharded_is_refused_or_reported(ranks):
    def refuse(world):
        for strategy in SHARDING:
            with pytest.raises(InputError, match="Adafactor updates a weight from its whole matrix"):
                engine_of(world, strategy, torch.optim.Adafactor)
        model = Toy()
        with pytest.raises(InputError, match="no strategy 'zero3'"):
            Engine(model, sgd, world=world, strategy="zero3")
        for blocks in ([model.blocks[0], model.blocks[0][0]], [copy.deepcopy(model.out)]):
            with pytest.raises(InputError, match="must be a part of the model, and of no other block"):
                Engine(model, sgd, world=world, strategy="shard", blocks=blocks)
        with notices() as said:
            engine = Engine(model, sgd, world=world, strategy="shard")
        assert said == ["The engine was given no `blocks`, so each micro-batch gathers the whole model at once."]
        assert_plain(steps_of(engine), whole_weights(engine))
        with pytest.raises(RuntimeError, match="only inside the function given to"):
            engine_of(world, "shard").model(torch.ones(1, 4))

    ranks(2).run(refuse)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_released_model_is_a_plain_one_with_the_trained_weights(ranks, device):
    def train(world):
        model = Toy()
        first = model.out.weight
        engine = engine_of(world, "shard", model=model)
        history = steps_of(engine)
        with pytest.raises(InputError, match="sharded already"):
            engine_of(world, "replicate", model=model)
        engine.release()
        with pytest.raises(InputError, match="has released its model"):
            predictions(engine)
        model.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
        assert_plain(history, dict(model.state_dict()))
        assert model.out.weight is first
        direct = torch.cat([model(row) for row in BATCHES[0]]).detach()
        torch.testing.assert_close(predictions(engine_of(world, "shard", model=model)), direct)

    ranks(2, device).run(train)


def test_frozen_and_trained_weights_of_different_dtypes_share_a_block(ranks):
    def loss(model, rows):
        return sum(model.blocks[1](torch.cat(rows), right)["values"].float().sum() for right in (False, True))

    def train(world, strategy):
        model = Wayward()
        model.blocks[1].left.bfloat16()
        engine = engine_of(world, strategy, model=model, precision="bf16", working_copies=True)
        toy_step(engine, [row.bfloat16() for row in BATCHES[0]], loss)
        return engine.gradients()

    assert gradient_error(ranks(2).run(train, "shard")[0], ranks(2).run(train, "replicate")[0]) < 1e-2


def test_sharding_alone_leaves_no_process_group_behind(ranks):
    def shard(world):
        engine_of(world, "shard")
        return torch.distributed.is_initialized()

    assert ranks(1).run(shard) == [False]

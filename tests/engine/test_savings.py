"""A micro-batch's limits relax again, and a long row makes the savings that it needs, at no change to the step."""

import gc
import json
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import instep
from instep import Engine
from instep.devices import host_memory
from instep.devices.ops import host_link
from instep.engine.microbatch.budget import MemoryPlan, Savings
from instep.engine.report import ItemTooLargeError
from instep.testing.faults import Fault, inject
from instep.testing.sim import simulate
from tests.agreement import assert_same_step
from tests.engine.toy import plain_steps, toy_engine, toy_loss, toy_rows, toy_step

WIDTH, BLOCKS = 16, 8


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


def test_micro_batches_grow_again_once_an_error_has_passed_and_through_a_resume(world):
    batches, sizes, losses = [toy_rows(seed=seed) for seed in range(12)], [], []
    engine = toy_engine(world, micro_cost=100)
    with inject(world, Fault("oom", step=2)):
        for rows in batches:
            losses.append(toy_step(engine, rows).loss)
            sizes.append(engine.memory_plan.step_cost)
            engine.memory_plan = MemoryPlan(**json.loads(json.dumps(asdict(engine.memory_plan))))
    assert [size == 100 for size in sizes] == [True] + [False] * 8 + [True] * 3
    assert losses == pytest.approx([loss for loss, _ in plain_steps(batches)[0]], rel=1e-4)


def test_a_lasting_shortage_is_tried_ever_less_often(world):
    def loss(model, rows):
        if len(rows) > 1:
            raise world.accelerator.out_of_memory_error()
        return toy_loss(model, rows)

    engine, rows = toy_engine(world), toy_rows(seed=0)[:2]
    assert [step for step in range(1, 200) if engine.step(rows, loss).retries] == [1, 10, 43, 172]


def test_the_wait_is_short_again_after_a_long_calm_and_has_a_limit():
    plan = MemoryPlan(8, patience=512, tightened_at=100)
    assert (plan.set_back(700).patience, plan.set_back(5000).patience) == (512, 8)


def test_a_frozen_model_counts_calls_in_place_of_steps(world):
    engine, sizes = Engine(nn.Linear(1, 1), world=world), []
    with inject(world, Fault("oom", phase="map")):
        for _ in range(10):
            sizes.append(engine.map(range(4), lambda model, part: [len(part)] * len(part))[0])
    assert sizes == [2] * 9 + [4]


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        return hidden + self.mlp(hidden.cumsum(0) / 30)


def deep_engine(world, dropout=0.0, **plan):
    torch.manual_seed(0)
    model = nn.ModuleList(Block(dropout) for _ in range(BLOCKS)).train(bool(dropout))
    engine = Engine(model, lambda parameters: torch.optim.SGD(parameters, lr=0), world=world, blocks=list(model))
    engine.saver.tileable = [block.mlp for block in model]
    engine.memory_plan = MemoryPlan(**plan)
    return engine


def deep_step(engine, *lengths):
    def loss(model, rows):
        total = 0
        for length in rows:
            hidden = torch.arange(length * WIDTH, device=engine.world.device).float().sin().view(length, WIDTH)
            for index, block in enumerate(model):
                hidden = block(hidden=hidden) if index % 2 else block(hidden)
            total = total + hidden.square().mean()
        return total

    torch.manual_seed(1)
    return engine.step(lengths, loss, cost=float).loss, engine.gradients()


def peak_with(engine, savings, length=512):
    engine.saver.expected = lambda cost, items: savings
    with simulate() as device:
        step = deep_step(engine, length)
        return device.peak - device.used, step


def test_a_row_that_really_does_not_fit_takes_each_saving_in_turn_and_no_more(ranks):
    def train(world):
        gc.collect()  # or a retry would make room by freeing earlier tests' models
        engine = deep_engine(world)
        ladder = [Savings(), Savings(4), Savings(8, True), Savings(8, True, True)]
        peaks, steps = zip(*(peak_with(engine, savings) for savings in ladder), strict=True)
        assert list(peaks) == sorted(set(peaks), reverse=True)
        for savings, peak, step in list(zip(ladder, peaks, steps, strict=True))[1:]:
            engine.saver.expected = lambda cost, items: Savings()
            with simulate(free=peak):
                assert_same_step(deep_step(engine, 512), steps[0])
            assert_same_step(step, steps[0])
            assert engine.saver.choose(engine.memory_plan, "step", 512, 1) == savings
            assert engine.saver.choose(engine.memory_plan, "step", 100, 1) == Savings()
        assert engine.memory_plan == MemoryPlan(**json.loads(json.dumps(asdict(engine.memory_plan))))
        for forbidden in ({"offload": False, "recompute": True}, {"may_recompute": False}):
            engine = deep_engine(world, **forbidden)
            with simulate(free=peaks[-1]), pytest.raises(ItemTooLargeError):
                deep_step(engine, 512)

    ranks(1, "sim").run(train)


def test_dropout_draws_the_same_numbers_under_every_saving(ranks):
    def train(world):
        engine = deep_engine(world, dropout=0.5)
        plain, saving = (peak_with(engine, savings, 24)[1] for savings in (Savings(), Savings(8, True, True)))
        assert_same_step(saving, plain)
        assert abs(plain[0] - peak_with(deep_engine(world), Savings(), 24)[1][0]) > 1e-3

    ranks(1, "sim").run(train)


def test_what_the_host_has_no_room_for_stays_on_the_device(ranks):
    def train(world):
        each, peaks = 512 * WIDTH * 4, []
        for room in (0, 5.5 * each / 0.9):
            with mock.patch.object(host_memory, "free_bytes", lambda room=room: room):
                peaks.append(peak_with(deep_engine(world), Savings(8, True))[0])
        return (peaks[0] - peaks[1]) / each

    assert ranks(1, "sim").run(train) == [pytest.approx(5, abs=0.01)]


def test_a_block_that_overwrites_its_input_is_not_offloaded_in_silence(ranks):
    def train(world):
        engine = deep_engine(world, offload=True)
        engine.model[0].mlp.register_forward_pre_hook(lambda *_: hidden.zero_())
        hidden = torch.ones(2, WIDTH, device=world.device)
        with pytest.raises(RuntimeError, match="changed its input in place"):
            engine.step([0], lambda model, _: model[0](hidden).sum())

    ranks(1, "sim").run(train)


def test_the_side_stream_waits_for_the_computation_and_the_computation_for_it(monkeypatch):
    calls = []

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: calls.append(f"{name} waits for {other.name}"))

    @contextmanager
    def on(side):
        yield
        calls.append(f"{side.name} copies")

    def empty(*size, pin_memory=False, plain=torch.empty, **options):
        calls.append("pinned" if pin_memory else "device")
        return plain(*size, **options)

    module = SimpleNamespace(Stream=lambda _: stream("side"), current_stream=lambda _: stream("main"), stream=on)
    monkeypatch.setattr(host_link, "_PIECE_BYTES", 64)
    monkeypatch.setattr(torch, "empty", empty)
    link, tensor = host_link.StreamedHostLink(torch.device("cpu"), module), torch.randn(1, 5, 7)
    copy = link.to_host(tensor)
    back = link.to_device(copy)
    link.wait()
    assert [len(piece) for piece in copy.pieces] == [16, 16, 3] and torch.equal(back, tensor)
    one_way = ["side waits for main", "side copies"]
    assert calls == [*["pinned"] * 3, *one_way, "device", *one_way, "main waits for side"]

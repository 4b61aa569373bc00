"""Offloaded weights are pinned, travel in the precision of the computation, and arrive a block early."""

from unittest.mock import patch

import pytest
import torch

from instep.devices.ops.host_link import HostLink
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.parallel.pinned import pinned_like
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step
from tests.engine.strategies import BATCHES, assert_plain, engine_of, predictions, steps_of, whole_weights
from tests.engine.toy import Toy, toy_step


def in_bf16(world, strategy, **options):
    model = Toy()
    model.register_forward_pre_hook(lambda module, inputs: inputs[0].bfloat16())
    return engine_of(world, strategy, model=model, precision="bf16", working_copies=True, **options)


@pytest.mark.parametrize(("size", "device"), [(1, "cpu"), (3, "cpu"), (1, "sim")])
@pytest.mark.parametrize("strategy", ["shard-optimizer", "shard"])
def test_steps_are_the_plain_loops_also_after_running_out_of_memory(ranks, size, device, strategy):
    def train(world):
        engine = engine_of(world, strategy, offload=True, max_grad_norm=0.5)
        engine.memory_plan = MemoryPlan(12, recompute=True)
        with inject(world, Fault("oom", rank=0, step=2, phase="accumulate")):
            return steps_of(engine), whole_weights(engine), engine.retries

    for history, weights, retries in ranks(size, device).run(train):
        assert_plain(history, weights, clip=0.5)
        assert retries == 1


@pytest.mark.parametrize("strategy", ["replicate", "shard-optimizer", "shard"])
def test_the_cast_weights_follow_updates_snapshots_and_loading(ranks, strategy):
    def train(world, offload):
        engine = in_bf16(world, strategy, offload=offload)
        snapshot, other = engine.snapshot(), in_bf16(world, strategy, offload=offload)
        steps = steps_of(engine)
        with engine.using(snapshot), engine.gathered():
            at_start = predictions(engine)
        other.load_state_dict(engine.state_dict())
        return steps[-1], [at_start, predictions(engine), predictions(other)]

    (step, found), (plain_step, expected) = (ranks(2, "sim").run(train, offload)[0] for offload in (True, False))
    assert_same_step(step, plain_step)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found[0], found[1], atol=0.05)


def test_the_weights_of_a_block_that_stops_running_get_no_old_gradient(ranks):
    def train(world):
        engine = engine_of(world, "shard", offload=True)
        toy_step(engine, BATCHES[0])
        report = toy_step(engine, BATCHES[0], lambda model, rows: model.blocks[1](torch.cat(rows)).sum())
        used = [gradient.flatten() for gradient in engine.gradients().values() if gradient is not None]
        assert len(used) == 2 and report.grad_norm == pytest.approx(float(torch.cat(used).norm()))

    ranks(1).run(train)


def test_each_block_is_sent_once_a_pass_in_bf16_before_the_one_ahead_of_it_computes(ranks):
    def trace(world):
        engine, events = in_bf16(world, "shard", offload=True), []
        link = type(world.accelerator.host_link(world.device))
        copy = link.copy

        def noted_copy(self, sources, targets):
            assert {source.dtype for source in sources} == {torch.bfloat16}
            events.append("send outer" if len(sources) > 2 else "send block")
            copy(self, sources, targets)

        for index, block in enumerate(engine.model.blocks):

            def note(module, inputs, output, index=index):
                events.append(f"forward {index}")
                output.register_hook(lambda _: events.append(f"backward {index}"))

            block[0].register_forward_hook(note)
        with patch.object(link, "copy", noted_copy):
            toy_step(engine, [BATCHES[0][0].to(world.device)])
        return events

    assert ranks(1, "sim").run(trace)[0] == [
        *("send outer", "send block", "send block", "forward 0", "send block", "forward 1"),
        *("send block", "backward 1", "backward 0"),
    ]


def test_pinned_slabs_are_powers_of_two_and_waste_little_of_a_70b_model():
    slabs = []

    class Noting(HostLink):
        def empty_on_host(self, count, dtype):
            slabs.append(count)
            return torch.empty(count, dtype=dtype, device="meta")

    layer = [(28672, 8192)] * 3 + [(8192, 8192), (1024, 8192), (8192,)] * 2
    like = dict(enumerate(torch.empty(shape, device="meta").bfloat16() for shape in [(128256, 8192)] * 2 + layer * 80))
    assert dict(pinned_like(like, Noting(None))).keys() == like.keys()
    assert all(count.bit_count() == 1 for count in slabs)
    assert 1 <= sum(slabs) / sum(tensor.numel() for tensor in like.values()) < 1.02

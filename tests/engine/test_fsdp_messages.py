"""What FSDP sends, and when: the order of its collectives among the blocks' computations."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from instep.testing.faults import Fault, inject
from instep.testing.sim import simulate
from tests.agreement import gradient_error
from tests.engine.strategies import BATCHES, engine_of
from tests.engine.toy import toy_step

SIGNS = {"all_gather": "G", "reduce_scatter": "R", "all_gather_object": "h"}


def stack_engine(world, depth=4, width=4, **options):
    torch.manual_seed(0)
    model = nn.Module()
    model.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))
    return engine_of(world, "shard", model=model, **options)


def events_of_step(engine, rows=2, order=None):
    """A step as text: a collective's sign as it starts, "w" for a wait for it, and a block's number as it computes."""
    world, blocks, events = engine.world, engine.model.blocks, []

    def noting(sign, call, *args, **keywords):
        events.append(sign)
        result = call(*args, **keywords)
        if keywords.get("async_op"):
            result.wait = partial(noting, "w", result.wait)
        return result

    def loss(model, values):
        for index in order or range(len(blocks)):
            values = blocks[index](values)
        return values.sum()

    with ExitStack() as stack:
        for name, sign in SIGNS.items():
            stack.enter_context(mock.patch.object(world, name, partial(noting, sign, getattr(world, name))))
        for index, block in enumerate(blocks):
            stack.enter_context(block[1].register_forward_hook(lambda *_, index=index: events.append(str(index))))
        engine.step(torch.ones(rows, blocks[0][0].in_features).to(world.device), loss, load=torch.stack)
    return "".join(events)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_each_message_has_a_block_to_hide_behind_and_a_pass_needs_one_handshake(ranks, device):
    for events in ranks(2, device).run(lambda world: events_of_step(stack_engine(world))):
        forward, backward = events.strip("h").split("h")
        assert forward == "Gw" + "G0w" + "G1w" + "G2w" + "3"
        # Each block waits for its weights, sends for the next one's, computes, and only then waits for a reduction.
        assert backward == "G" + "wGR" + "wGwR" + "wGwR" + "wwR" + "w"


def test_blocks_that_nobody_runs_are_gathered_in_vain_only_once(ranks):
    def run(world):
        engine = stack_engine(world)
        return [events_of_step(engine, order=[0, 2]).count("G") for _ in range(3)]

    assert ranks(2).run(run) == [[8, 4, 4]] * 2


def test_only_the_last_micro_batch_reduces_while_every_rank_has_room_for_whole_gradients(ranks):
    def run(world):
        engine = stack_engine(world, depth=16, width=64, micro_cost=1)
        counts = [Counter(events_of_step(engine, rows=6))]
        with simulate(free=1_000_000 if world.rank else None):
            counts.append(Counter(events_of_step(engine, rows=6)))
        with inject(world, Fault("oom", rank=1, phase="accumulate")):
            events_of_step(engine, rows=6)
        counts.append(Counter(events_of_step(engine, rows=6)))
        return [count["R"] for count in counts], engine.retries

    assert ranks(2, "sim").run(run) == [([16, 48, 48], 1)] * 2


@pytest.mark.parametrize("offload", [False, True])
def test_held_gradients_of_working_copies_add_up_as_replicated_ones_do(ranks, offload):
    def train(world, strategy):
        engine = engine_of(world, strategy, precision="bf16", working_copies=True, micro_cost=3, offload=offload)
        toy_step(engine, [row.to(world.device, torch.bfloat16) for row in BATCHES[0]])
        return engine.gradients()

    found, expected = (ranks(2, "sim").run(train, strategy)[0] for strategy in ("shard", "replicate"))
    assert found["unused.weight"] is None and gradient_error(found, expected) < 1e-2

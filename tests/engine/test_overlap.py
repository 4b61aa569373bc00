"""Gradients that are reduced during the last backward: the step is the same, and most of its messages are hidden."""

import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from instep import Engine
from instep.data.tokenized.sequence import TokenSequence
from instep.devices.contract import DTYPES
from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.projections import Projection, project
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.parallel import messages
from instep.engine.report import RankFailedError
from instep.lm.hf.loading import load_model
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.model_source import find_model
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step, gradients
from tests.engine.strategies import hook_gradient
from tests.engine.toy import sgd
from tests.hearing import notices

WIDTH = 31
BUCKET_BYTES = 3000  # less than a weight
pytestmark = pytest.mark.parametrize("strategy", ["replicate", "shard-optimizer"])


class Block(nn.Linear):
    """On a device it is a fused layer, whose weight's gradient autograd never sees."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, values):
        if values.is_cpu:
            return values + F.linear(values, self.weight, self.bias).tanh()
        return values + project(LayerKernels(), values, Projection(self.weight, self.bias))[0].tanh()


class Stack(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, values):
        for block in self.blocks:
            values = block(values)
        return values


class Tangled(Stack):
    """The last block also runs first, two share a weight, `rare` serves only long rows, and `unused` none."""

    def __init__(self):
        super().__init__(depth=5)
        self.blocks[3].weight = self.blocks[1].weight
        self.rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, values):
        values = super().forward(self.blocks[-1](values))
        return self.rare(values) if len(values) > 6 else values


class Reentrant(Stack):
    def forward(self, values):
        first, *others = self.blocks
        values = first(values)
        for block in others:
            values = checkpoint(block, values, use_reentrant=True) if block is others[-2] else block(values)
        return values


def rows_of(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randn(length, WIDTH, generator=generator) for length in lengths]


# Under a cost of 9, the ranks get one micro-batch and two. Then one rank gets none.
BATCHES = [rows_of(9, 5, 5), rows_of(3), rows_of(2, 2, 3, 1)]


def loss(model, rows):
    return sum(model(row).float().square().mean(1).sum() for row in rows)


def plain_steps(model, batches=BATCHES):
    optimizer, history = sgd(model.parameters()), []
    for rows in batches:
        optimizer.zero_grad()
        (mean := loss(model, rows) / sum(map(len, rows))).backward()
        history.append((mean.item(), gradients(model.named_parameters())))
        optimizer.step()
    return history


def bucketed(world, strategy, model, bucket_bytes=BUCKET_BYTES, **options):
    with mock.patch.object(messages, "_LEAST_BYTES", bucket_bytes):
        return Engine(model, sgd, world=world, strategy=strategy, blocks=model.blocks, **options)


def step(engine, rows, function=loss):
    report = engine.step([row.to(engine.world.device) for row in rows], function, weight=len, cost=len)
    return report.loss, engine.gradients()


def assert_same_steps(found, expected):
    for own, plain in zip(found, expected, strict=True):
        assert_same_step(own, plain)


@contextmanager
def reductions_of(world):
    """The bytes of each reduction that has ended, for engines that are made inside."""
    ended = []

    def noting(collective, tensor, **options):
        result = collective(tensor, **options)
        ended.append(tensor.nbytes)
        return result

    names = ("all_reduce", "reduce_scatter")
    with mock.patch.multiple(world, **{name: partial(noting, getattr(world, name)) for name in names}):
        yield ended


def when_backward_reaches(block, function):
    block.register_forward_hook(partial(hook_gradient, lambda _: function()))


def let_messages_arrive(world):
    world.in_background(lambda: None).wait()


@pytest.mark.parametrize(("recompute", "offload"), [(False, False), (True, True)])
def test_steps_agree_whatever_parameters_and_micro_batches_a_rank_has(ranks, strategy, recompute, offload):
    def train(world):
        engine = bucketed(world, strategy, Tangled(), offload=offload)
        engine.memory_plan = MemoryPlan(9, recompute=recompute)
        return [step(engine, rows) for rows in BATCHES], engine.retries

    for history, retries in ranks(2, "sim").run(train):
        assert_same_steps(history, plain_steps(Tangled()))
        assert retries == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_working_copies_get_the_same_bits_as_with_one_message(ranks, strategy, precision):
    def train(world):
        options = {"precision": precision, "working_copies": True, "micro_cost": 9}
        engines = [bucketed(world, strategy, Tangled(), size, **options) for size in (BUCKET_BYTES, 1 << 25)]
        rows = [row.to(DTYPES[precision]) for row in BATCHES[0]]
        steps = [step(engine, rows, lambda *micro: 100 * loss(*micro)) for engine in engines]
        torch.testing.assert_close(*steps, rtol=0, atol=0)
        return engines[0].retries

    overflows, _ = ranks(2, "sim").run(train)
    assert bool(overflows) == (precision == "fp16")


def test_a_language_model_gets_the_same_bits_as_with_one_message(ranks, strategy, tiny):
    rows = [TokenSequence(ids, np.ones(12, np.float32)) for ids in np.random.RandomState(0).randint(5, 50, (3, 12))]

    def train(world, bucket_bytes):
        with mock.patch.object(messages, "_LEAST_BYTES", bucket_bytes):
            policy = make_language_model(load_model(find_model(str(tiny))), sgd, world, layout=Layout(strategy))
        with mock.patch.object(world, "in_background", wraps=world.in_background) as sent:
            report = policy.engine.step(rows, policy.forward.loss, load=policy.forward.load)
        return policy.engine.gradients(), report.retries, sent.call_count

    (found, retries, sent), _ = ranks(2, "sim").run(train, 10 * BUCKET_BYTES)
    (expected, _, sent_with_one_message), _ = ranks(2, "sim").run(train, 1 << 25)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (retries, sent_with_one_message) == (0, 0) and sent > 1


@pytest.mark.parametrize("failing", [{1}, {0, 1}])
def test_out_of_memory_in_the_middle_of_an_overlapped_backward_is_retried(ranks, strategy, failing):
    def train(world):
        summed_before = []

        def fail():
            if world.rank in failing and not summed_before:
                let_messages_arrive(world)
                summed_before.append(len(ended))
                raise world.accelerator.out_of_memory_error()

        def joined(model, rows):
            return loss(model, [torch.cat(rows)])

        with reductions_of(world) as ended:
            engine = bucketed(world, strategy, Stack())
            when_backward_reaches(engine.model.blocks[2], fail)
            history = [step(engine, rows, joined) for rows in BATCHES[::-1]]
        return history, engine.retries, summed_before, engine.memory_plan.step_cost

    for rank, (history, retries, summed_before, budget) in enumerate(ranks(2, "sim").run(train)):
        assert_same_steps(history, plain_steps(Stack(), BATCHES[::-1]))
        assert retries == len(failing) and (budget is not None) == (rank in failing)
        assert rank not in failing or summed_before[0] >= 3


@pytest.mark.parametrize(("phase", "forwards_of_the_other"), [("backward", 1), ("accumulate", 2)])
def test_a_rank_retries_alone_only_until_it_has_sent(ranks, strategy, phase, forwards_of_the_other):
    def train(world):
        engine, counted = bucketed(world, strategy, Stack()), mock.Mock(side_effect=loss)
        with inject(world, Fault("oom", rank=1, phase=phase)):
            return step(engine, BATCHES[2], counted), counted.call_count

    results = ranks(2, "sim").run(train)
    assert_same_steps([found for found, _ in results], plain_steps(Stack(), BATCHES[2:]) * 2)
    assert results[0][1] == forwards_of_the_other


@pytest.mark.parametrize("phase", ["forward", "accumulate"])
def test_an_error_on_one_rank_commits_on_none(ranks, strategy, phase):
    def train(world):
        engine = bucketed(world, strategy, Stack())
        raised = pytest.raises(RuntimeError if world.rank else RankFailedError, match="an injected error")
        with inject(world, Fault("error", rank=1, phase=phase)), raised:
            step(engine, BATCHES[0])
        return [step(engine, rows) for rows in BATCHES[:2]]

    for history in ranks(2, "sim").run(train):
        assert_same_steps(history, plain_steps(Stack(), BATCHES[:2]))


def test_a_gradient_that_the_graph_does_not_show_is_still_counted(ranks, strategy):
    def train(world):
        engine = bucketed(world, strategy, Reentrant())
        with notices() as said:
            return [step(engine, rows) for rows in BATCHES], engine.retries, said

    results = ranks(2, "sim").run(train)
    for history, retries, _ in results:
        assert_same_steps(history, plain_steps(Stack()))
        assert retries == 2  # once on each rank
    assert any("now reduced after backward, which is slower" in text for text in results[0][2])


def test_a_loss_with_collectives_in_backward_sends_its_gradients_afterwards(ranks, strategy):
    def train(world):
        def coupled(model, rows):
            return world.differentiable_all_reduce(loss(model, rows)) / world.size

        with reductions_of(world) as ended:
            engine, sizes = bucketed(world, strategy, Stack(), lockstep=True), set()
            when_backward_reaches(engine.model.blocks[0], lambda: let_messages_arrive(world) or sizes.update(ended))
            return step(engine, BATCHES[2], coupled), sizes

    for found, sizes in ranks(2, "sim").run(train):
        assert_same_step(found, plain_steps(Stack(), BATCHES[2:])[0])
        assert sizes == {4}


def test_backward_does_not_wait_for_a_rank_that_is_behind(ranks, strategy, tmp_path):
    def train(world):
        def late(model, rows):
            while world.rank == 1 and not (tmp_path / "through").exists():
                time.sleep(0.01)
            return loss(model, rows)

        engine = bucketed(world, strategy, Stack())
        when_backward_reaches(engine.model.blocks[0], (tmp_path / "through").touch)
        return step(engine, rows_of(2, 2), late)

    assert_same_steps(ranks(2, "sim").run(train, timeout=60), plain_steps(Stack(), [rows_of(2, 2)]) * 2)


def test_communication_half_as_long_as_backward_is_mostly_hidden(ranks, strategy):
    depth = 12

    def train(world):
        """The bytes that have been reduced when each block's backward begins, and when the step has ended."""

        def note():
            let_messages_arrive(world)
            progress.append(sum(ended))

        with reductions_of(world) as ended:
            engine, progress = bucketed(world, strategy, Stack(depth)), []
            for block in engine.model.blocks:
                when_backward_reaches(block, note)
            step(engine, rows_of(2, 2))
        return [*progress, sum(ended)]

    for progress in ranks(2, "sim").run(train):
        # In units of a block's backward, on a link that carries one message at a time.
        communication, link_free_at = depth / 2, 0
        for now, (before, after) in enumerate(zip([0, *progress], progress, strict=False)):
            link_free_at = max(link_free_at, now) + communication * (after - before) / progress[-1]
        assert 1 - (link_free_at - depth) / communication >= 0.7


def test_on_the_host_nothing_runs_beside_backward(ranks, strategy):
    def train(world):
        with reductions_of(world) as ended, mock.patch.object(world, "in_background") as in_background:
            return step(bucketed(world, strategy, Stack()), BATCHES[0]), len(ended), in_background.call_count

    for found, reductions, in_background in ranks(2).run(train):
        assert_same_step(found, plain_steps(Stack(), BATCHES[:1])[0])
        assert in_background == 0 and (reductions == 1) == (strategy == "replicate")

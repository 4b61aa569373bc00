import pytest
import torch
from torch import nn

import instep
from instep import Engine
from instep.testing.faults import Fault, inject
from tests.agreement import assert_same_step, gradients
from tests.engine.toy import sgd


def network(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 1), norm(3), nn.Tanh(), nn.Conv2d(3, 3, 1), norm(3), nn.Conv2d(3, 1, 1))


def images(step):
    return torch.randn(7, 2, 3, 3, generator=torch.Generator().manual_seed(step)) + 2


def loss(model, batch):
    return (model(batch)[:, 0] - batch[:, 0]).square().sum()


def plain(steps):
    model = network(nn.BatchNorm2d)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    for step in range(steps):
        optimizer.zero_grad()
        value = loss(model, images(step)) / 7
        value.backward()
        optimizer.step()
    return (value.item(), gradients(model.named_parameters())), model.state_dict()


def synchronised(world, steps, *faults):
    engine = Engine(network(instep.SyncBatchNorm), lambda p: torch.optim.SGD(p, lr=0.005), world=world)
    with inject(world, *faults):
        # Two items of 5 and 2 images, so that one of three ranks has nothing.
        chunks = (images(step).split([5, 2]) for step in range(steps))
        reports = [engine.step(items, loss, weight=len, cost=len, load=torch.cat) for items in chunks]
    step = reports[-1].loss, gradients(engine.parameters())
    return step, engine.model.state_dict(), [report.retries for report in reports]


@pytest.mark.parametrize("size", [1, 3])
def test_sync_batch_norm_on_local_batches_of_five_two_and_none_equals_batch_norm_on_all(ranks, size):
    expected, state = plain(1)
    for step, found, _ in ranks(size).run(synchronised, 1):
        assert_same_step(step, expected)
        torch.testing.assert_close(found, state)


@pytest.mark.parametrize("phase", ["forward", "backward", "accumulate"])
@pytest.mark.parametrize("rank", [1, 2])
def test_all_ranks_retry_together_and_statistics_do_not_count_the_failed_micro_batch(ranks, phase, rank):
    _, state = plain(6)
    for _, found, retries in ranks(3).run(synchronised, 6, Fault("oom", rank=rank, step=5, phase=phase)):
        assert retries == [0, 0, 0, 0, 1, 0]
        torch.testing.assert_close(found, state)


def test_coupled_rows_are_split_only_when_the_same_size_fails_twice(ranks):
    def train(world, times):
        engine = Engine(network(instep.SyncBatchNorm), sgd, world=world)
        with inject(world, Fault("oom", rank=1, phase="backward", times=times)):
            report = engine.step(list(images(0)), loss, load=torch.stack)
        return report.loss, report.retries, int(engine.model[1].num_batches_tracked)

    assert ranks(2).run(train, 1) == [(pytest.approx(plain(1)[0][0], rel=1e-5), 1, 1)] * 2
    assert [result[1:] for result in ranks(2).run(train, 2)] == [(2, 3)] * 2


def test_a_loss_that_communicates_gets_dummy_micro_batches_and_errors_release_the_others(ranks):
    def train(world):
        def centred(model, batch):
            outputs = model(batch)
            return (outputs - world.differentiable_all_reduce(outputs.sum(0)) / 2).square().sum()

        engine = Engine(network(nn.Identity), sgd, world=world, lockstep=True)
        with inject(world, Fault("error", rank=1)), pytest.raises(Exception, match="an injected error"):
            engine.step(list(images(0)[:2]), centred, load=torch.stack)
        return engine.step(list(images(0)[:2]), centred, load=torch.stack).loss, gradients(engine.parameters())

    model = network(nn.Identity)
    outputs = model(images(0)[:2])
    value = (outputs - outputs.mean(0)).square().sum() / 2
    value.backward()
    for step in ranks(3).run(train):
        assert_same_step(step, (value.item(), gradients(model.named_parameters())))


def test_plain_batch_norm_ends_each_step_with_rank_zeros_statistics_and_forgets_failed_attempts(ranks):
    def train(world):
        engine = Engine(network(nn.BatchNorm2d), sgd, world=world)
        with inject(world, Fault("oom", rank=0, phase="accumulate")):
            engine.step(images(0).split([5, 2]), loss, cost=len, load=torch.cat)
        return dict(engine.model.named_buffers())

    model = network(nn.BatchNorm2d)
    model(images(0)[:5])
    for buffers in ranks(2).run(train):
        torch.testing.assert_close(buffers, dict(model.named_buffers()))

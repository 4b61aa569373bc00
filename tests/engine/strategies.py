"""The toy model's steps under any strategy, and their comparison with the plain loop."""

import torch

from instep import Engine
from tests.agreement import assert_same_step
from tests.engine.toy import Toy, plain_steps, sgd, toy_loss, toy_rows, toy_step

# The toy runs a row at a time, so ranks make unequal numbers of calls. Two rows leave a third rank empty.
BATCHES = [toy_rows(), toy_rows((3, 8), seed=2), toy_rows((2, 2, 1), seed=3)]


def engine_of(world, strategy, optimizer=sgd, model=None, **options):
    model = model or Toy(seed=world.rank)
    return Engine(model, optimizer, world=world, blocks=model.blocks, strategy=strategy, **options)


def steps_of(engine, batches=BATCHES, loss=toy_loss):
    moved = ([row.to(engine.world.device) for row in batch] for batch in batches)
    return [(toy_step(engine, batch, loss).loss, engine.gradients()) for batch in moved]


def whole_weights(engine):
    return {name: weight.cpu().clone() for name, weight in engine.state_dict()["weights"].items()}


def predictions(engine):
    items = [row.to(engine.world.device) for row in BATCHES[0]]
    return torch.cat(engine.map(items, lambda model, part: [model(row).float() for row in part], cost=len))


def assert_plain(found, weights, **options):
    history, expected = plain_steps(BATCHES, **options)
    for step, plain in zip(found, history, strict=True):
        assert_same_step(step, plain)
    torch.testing.assert_close(weights, dict(expected))


def hook_gradient(function, module, inputs, output):
    """A forward hook that has `function` called when backward reaches the output."""
    output.register_hook(function)

"""A small model that is no language model, and the plain loop to compare the engine with."""

import torch
from torch import nn

from instep import Engine
from tests.agreement import gradients


class Toy(nn.Module):
    """`rare` serves only rows of more than six values, and `unused` none."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)])
        self.out, self.rare, self.unused = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, values):
        for block in self.blocks:
            values = block(values)
        return (self.rare if len(values) > 6 else self.out)(values)[:, 0]


def toy_rows(lengths=(9, 1, 2, 5, 1, 3, 6), seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(length, 4, generator=generator) for length in lengths]


def toy_loss(model, rows):
    return sum((model(row).float() - row.sum(1)).square().sum() for row in rows)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def toy_engine(world, optimizer=sgd, **options):
    # Each rank starts from weights of its own, which the engine must replace with rank 0's.
    return Engine(Toy(seed=world.rank), optimizer, world=world, **options)


def toy_step(engine, rows, loss=toy_loss):
    return engine.step(rows, loss, weight=len, cost=len)


def plain_steps(batches, optimizer=sgd, clip=None):
    """Each step's loss and gradients, and the final weights."""
    model = Toy()
    stepper, history = optimizer(model.parameters()), []
    for rows in batches:
        stepper.zero_grad()
        loss = toy_loss(model, rows) / sum(map(len, rows))
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        history.append((loss.item(), gradients(model.named_parameters())))
        stepper.step()
    return history, model.state_dict()


def weights_of(engine):
    return {name: parameter.detach().clone() for name, parameter in engine.parameters().items()}

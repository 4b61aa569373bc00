"""A small regression task with augmentation, for `fit`."""

import json
import os
import random

import numpy as np
import torch
from torch import nn

import instep
from instep.testing.faults import inject
from tests.hearing import notices

ROWS, BATCH = 22, 8  # three steps an epoch, the last of six rows
VARYING = ("seconds", "peak_memory", "tokens_per_second", "mfu")


class Points:
    """Draws from all three global generators. With a `log` folder, each process notes the rows that it reads."""

    def __init__(self, rows=ROWS, *, seed=0, noise=0.1, log=None):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(rows, 4, generator=generator)
        self.targets = self.inputs.sum(1, keepdim=True).tanh()
        self.noise, self.log = noise, log

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        noise = self.noise * (torch.randn(4) + random.random() + np.random.rand())
        if self.log:
            with (self.log / f"{os.environ.get('RANK', 0)}-{os.getpid()}").open("a") as file:
                file.write(json.dumps([row, noise.tolist()]) + "\n")
        return self.inputs[row] + noise, self.targets[row]


def read_logs(folder):
    """By rank and process id."""
    return {
        tuple(map(int, path.name.split("-"))): [json.loads(line) for line in path.read_text().splitlines()]
        for path in folder.iterdir()
    }


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def squared_errors(model, batch):
    inputs, targets = batch
    return (model(inputs) - targets).square()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def fit(out, model=None, data=None, loss=squared_errors, **settings):
    defaults = {"optimizer": sgd, "batch_size": BATCH, "steps": 7, "progress": False}
    model, data = network() if model is None else model, Points() if data is None else data
    return instep.fit(model, data, loss, out=out, **defaults | settings)


def attempt(world, out, faults=(), make=network, **settings):
    """The history or the error, the weights and the notices."""
    model = make()
    with notices() as said, inject(world, *faults):
        try:
            outcome = steady(fit(out, model, **settings).history)
        except instep.InstepError as error:
            return error, None, said
    return outcome, {name: tensor.cpu() for name, tensor in model.state_dict().items()}, said


def steady(history):
    return [{name: value for name, value in line.items() if name not in VARYING} for line in history]


def column(history, name):
    return [line[name] for line in history if name in line]

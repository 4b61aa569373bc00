"""The transforms of a module's forward nest in the stages' order, and come off without a trace."""

import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from instep.engine.blocks import Stage, add_transform, has_transform, remove_transform


class Echo(nn.Module):
    def forward(self, text, *, inner=""):
        return text + inner


def bracket(name, inner, /, *args, **kwargs):
    return f"{name}({inner(*args, **kwargs)})"


def add(module, *stages):
    for stage in stages:
        add_transform(module, stage, partial(bracket, stage.name.lower()))


def doubled(inner, x):
    return 2 * inner(x)


def test_transforms_nest_in_the_stages_order_however_they_were_added():
    for order in itertools.permutations(Stage):
        add(module := Echo(), *order)
        assert module("x", inner="y") == "shard(checkpointing(recurrence(tiles(weights(kernels(xy))))))"
        remove_transform(module, Stage.CHECKPOINTING)
        assert module("x") == "shard(recurrence(tiles(weights(kernels(x)))))"
        assert [has_transform(module, stage) for stage in Stage] == [True, True, True, True, False, True]


def test_adding_a_stage_twice_or_removing_an_absent_one_changes_nothing():
    module = Echo()
    remove_transform(module, Stage.SHARD)
    add(module, Stage.KERNELS)
    add_transform(module, Stage.KERNELS, partial(bracket, "other"))
    remove_transform(module, Stage.SHARD)
    assert module("x") == "kernels(x)"


@pytest.mark.parametrize("users_forward", [None, str.upper])
@pytest.mark.parametrize("order", [list(Stage), list(reversed(Stage))])
def test_removing_the_last_transform_leaves_the_module_as_it_was(users_forward, order):
    module = Echo()
    if users_forward:
        module.forward = users_forward
    before = dict(vars(module))
    add(module, *Stage)
    assert module("x").endswith(f"(kernels({'X' if users_forward else 'x'}" + ")" * len(Stage))
    for stage in order:
        remove_transform(module, stage)
    assert vars(module) == before


def test_a_wrapper_that_the_user_adds_later_stays_outermost():
    add(module := Echo(), Stage.SHARD)
    module.forward = partial(bracket, "user", module.forward)
    add(module, Stage.CHECKPOINTING)
    assert module("x") == "user(shard(checkpointing(x)))"
    remove_transform(module, Stage.SHARD)
    remove_transform(module, Stage.CHECKPOINTING)
    assert module("x") == "user(x)"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_its_own_transforms(duplicate):
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False)), torch.ones(1)
    nn.init.ones_(model[0].weight)
    add_transform(model[0], Stage.CHECKPOINTING, doubled)
    twin = duplicate(model)
    nn.init.constant_(twin[0].weight, 5)
    assert (model(x).item(), twin(x).item()) == (2, 10)
    remove_transform(twin[0], Stage.CHECKPOINTING)
    assert (model(x).item(), twin(x).item()) == (2, 5)
    assert "forward" not in vars(twin[0])

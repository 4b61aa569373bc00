import pytest
import torch

import instep
from instep.distributed.hooks import Event
from instep.engine.events import EngineEvent, ErrorEvent
from instep.testing.faults import Fault, inject


def take_step(world):
    engine = instep.Engine(torch.nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters), world=world)
    engine.step([1.0], lambda model, rows: model(torch.tensor(rows)).sum())
    return engine


def test_a_listener_hears_its_own_class_of_events_while_it_listens():
    heard, errors = [], []
    with instep.start("cpu") as world:
        with world.hooks.listening(EngineEvent, heard.append), world.hooks.listening(ErrorEvent, errors.append):
            engine = take_step(world)
        take_step(world)
    assert heard == [
        EngineEvent(phase, 1, engine) for phase in ("forward", "backward", "accumulate", "reduce", "update")
    ]
    assert not errors


def test_two_worlds_in_one_process_do_not_hear_each_other():
    with instep.start("cpu") as first, instep.start("cpu") as second, inject(first, Fault("error")):
        take_step(second)
        with pytest.raises(RuntimeError, match="an injected error"):
            take_step(first)


def test_a_subgroup_is_heard_on_its_world():
    heard = []
    with instep.start("cpu") as world, world.hooks.listening(Event, heard.append):
        take_step(world.subgroup([0]))
    assert [event.phase for event in heard][-1] == "update"

import gc

import torch

import instep
from instep.jobs.gc_tuning import collecting_rarely


def test_garbage_is_collected_as_usual_from_the_first_pass_on():
    usual = gc.get_threshold()
    with collecting_rarely(), instep.start("cpu") as world:
        engine = instep.Engine(torch.nn.Linear(1, 1), world=world)
        assert gc.get_threshold()[0] > 10 * usual[0]
        assert engine.map([0], lambda model, rows: [gc.get_threshold()]) == [usual]

import gc

import torch

import instep
from instep.jobs.gc_tuning import collect_rarely, restoring_gc_at_first_event


def test_garbage_is_collected_as_usual_from_the_first_micro_batch_on():
    usual = gc.get_threshold()
    collect_rarely()
    with instep.start("cpu") as world, restoring_gc_at_first_event(world.hooks):
        engine = instep.Engine(torch.nn.Linear(1, 1), world=world)
        assert gc.get_threshold()[0] > 10 * usual[0]
        assert engine.map([0], lambda model, rows: [gc.get_threshold()]) == [usual]

import gc

import torch

import instep
from instep.jobs.gc_tuning import collect_rarely, forget_imports, restoring_gc_at_first_event


def test_garbage_is_collected_as_usual_from_the_first_micro_batch_on():
    usual = gc.get_threshold()
    collect_rarely()
    with instep.start("cpu") as world, restoring_gc_at_first_event(world.hooks):
        engine = instep.Engine(torch.nn.Linear(1, 1), world=world)
        assert gc.get_threshold()[0] > 10 * usual[0]
        assert engine.map([0], lambda model, rows: [gc.get_threshold()]) == [usual]


def test_only_a_process_of_insteps_own_has_its_objects_frozen(monkeypatch):
    freezes, usual = [], gc.get_threshold()
    monkeypatch.setattr(gc, "freeze", lambda: freezes.append(gc.get_threshold()))
    forget_imports()
    assert not freezes
    collect_rarely()
    forget_imports()
    gc.set_threshold(*usual)
    assert len(freezes) == 1

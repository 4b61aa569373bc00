import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections import Counter, deque, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import instep
from instep.jobs import call
from instep.testing.faults import Fault
from instep.training.fit.objective import is_mean
from tests.api.toys import BATCH, ROWS, Points, attempt, column, fit, network, read_logs, sgd, squared_errors, steady
from tests.hearing import notices

HELD_OUT = Points(11, seed=1, noise=0)


def plain_loop(model, optimizer, loss, steps, after=lambda step: None):
    """Plain PyTorch on whole batches. Gives each step's loss and learning rate."""
    data, losses, lrs = Points(noise=0), [], []
    for step, rows in zip(range(1, steps + 1), instep.batches(range(ROWS), BATCH, epochs=None), strict=False):
        optimizer.zero_grad()
        value = loss(model, (data.inputs[rows], data.targets[rows])).sum() / len(rows)
        value.backward()
        optimizer.step()
        losses.append(value.item())
        lrs.append(optimizer.param_groups[0]["lr"])
        after(step)
    return losses, lrs


def grouped(model, kind=torch.optim.SGD, **settings):
    groups = [{"params": model[0].parameters()}, {"params": model[-1].parameters(), "lr": 0.02, "weight_decay": 0.1}]
    return kind(groups, lr=0.1, **settings)


SCHEDULERS = {
    "one cycle, which also moves momentum": lambda o: lr_scheduler.OneCycleLR(o, [0.2, 0.05], total_steps=12),
    "milestones, which are a Counter": lambda o: lr_scheduler.MultiStepLR(o, [2, 6], 0.5),
    "a lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "two in a row": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=5), lr_scheduler.CosineAnnealingWarmRestarts(o, 2)], [5]
    ),
}


@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_it_equals_a_plain_loop_with_groups_and_a_scheduler_through_a_resume(tmp_path, name, every):
    plain = network()
    scheduler = SCHEDULERS[name](optimizer := grouped(plain, momentum=0.9))
    due = 1 if every == "step" else 3
    losses, lrs = plain_loop(plain, optimizer, squared_errors, 10, lambda step: step % due or scheduler.step())

    for steps in (4, 10):
        model = network()
        settings = {"optimizer": lambda _, m=model: grouped(m, momentum=0.9), "scheduler": SCHEDULERS[name]}
        fitted = fit(tmp_path, model, Points(noise=0), steps=steps, schedule_every=every, micro_cost=3, **settings)
    assert column(fitted.history, "lr") == pytest.approx(lrs)
    assert column(fitted.history, "loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(load_file(fitted.model), model.state_dict(), rtol=0, atol=0)


def test_the_learning_rate_falls_on_a_plateau_as_in_a_plain_loop(tmp_path):
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=1, threshold=0.6, factor=0.5)
    plain = network()
    scheduler = plateau(optimizer := sgd(plain.parameters()))

    def after(step):
        if step % 3 == 0:
            scheduler.step(squared_errors(plain, (HELD_OUT.inputs, HELD_OUT.targets)).mean().item())

    _, lrs = plain_loop(plain, optimizer, squared_errors, 24, after)
    for steps in (4, 9, 14, 24):
        history = fit(tmp_path, data=Points(noise=0), eval_data=HELD_OUT, scheduler=plateau, steps=steps).history
    assert column(history, "lr") == lrs and len(set(lrs)) > 2


def test_objects_from_a_notebook_can_be_passed_again(tmp_path):
    def objects():
        optimizer = grouped(model := network(), torch.optim.Adagrad)
        return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 2)}

    kept = objects()
    for steps in (3, 7, 7):
        history = fit(tmp_path / "cells", **kept, steps=steps).history
    assert steady(history) == steady(fit(tmp_path / "once", **objects()).history)
    with pytest.raises(instep.InputError, match="step_size was 2 and is now 4"):
        fit(tmp_path / "cells", **kept | {"scheduler": lr_scheduler.StepLR(kept["optimizer"], 4)})


def test_an_optimizer_made_beforehand_follows_its_model_to_the_device(tmp_path, ranks):
    def run(world):
        optimizer = grouped(model := network(), torch.optim.Adagrad)
        return column(fit(tmp_path / world.device.type, model, optimizer=optimizer, steps=3).history, "loss")

    assert ranks(1, "sim").run(run)[0] == pytest.approx(ranks(1).run(run)[0], rel=1e-4)


def test_a_sharded_model_is_whole_again_after_a_refusal_and_after_the_run(tmp_path, ranks):
    def run(world):
        model = network()
        settings = {"strategy": "shard", "blocks": [model[0]]}
        fit(tmp_path / "sharded", model, steps=3, **settings)
        with pytest.raises(instep.InputError, match="holds another fit"):
            fit(tmp_path / "sharded", model, seed=1, **settings)
        fit(tmp_path / "sharded", model, **settings)
        fit(tmp_path / "plain", plain := network())
        torch.testing.assert_close(model(HELD_OUT.inputs), plain(HELD_OUT.inputs))

    ranks(1).run(run)


def test_ranks_that_each_pass_a_part_of_the_data_are_refused(tmp_path, ranks):
    for error, _, _ in ranks(2).run(lambda world: attempt(world, tmp_path, data=Points(10 + world.rank))):
        assert "rows is 10 on rank 0 and 11 on rank 1" in str(error)


def test_rows_that_are_views_of_one_tensor_are_sent_to_the_ranks_once(tmp_path):
    rows = list(torch.randn(500, 100))
    call._write_job(tmp_path, lambda world: rows, None)
    assert (tmp_path / "job").stat().st_size < 2 * 500 * 100 * 4
    torch.testing.assert_close(call.read_job(tmp_path)[0](None), rows)


def with_norm():
    return instep.SyncBatchNorm.convert(network(nn.BatchNorm1d(8)))


@pytest.mark.parametrize(
    ("size", "device", "settings"),
    [
        (3, "cpu", {"make": with_norm, "batch_size": 5}),  # an epoch's last batch leaves a rank without rows
        (2, "cpu", {"micro_cost": 2, "strategy": "shard-optimizer"}),
        (2, "cpu", {"micro_cost": 2, "strategy": "shard"}),
        (2, "cpu", {"strategy": "shard", "shard_size": 1}),
        (1, "sim", {"make": with_norm}),
    ],
)
def test_the_result_does_not_depend_on_the_hardware(tmp_path, ranks, size, device, settings):
    settings = {"eval_data": HELD_OUT, "keep_best": "loss", **settings}
    alone = settings | {"strategy": "replicate", "shard_size": None, "micro_cost": None}
    ((expected, weights, _),) = ranks(1).run(partial(attempt, **alone), tmp_path / "one")
    for history, own, said in ranks(size, device).run(partial(attempt, **settings), tmp_path / "many"):
        assert history == [pytest.approx(line, rel=2e-4) for line in expected]
        torch.testing.assert_close(own, weights)
        assert not [text for text in said if "`blocks`" not in text]
    torch.testing.assert_close(*(load_file(tmp_path / name / "model/model.safetensors") for name in ("one", "many")))


def test_plain_batch_norm_differs_between_processes_and_says_so(tmp_path, ranks):
    run = partial(attempt, make=lambda: network(nn.BatchNorm1d(8)))
    alone, together = ranks(1).run(run, tmp_path / "one")[0], ranks(2).run(run, tmp_path / "two")[0]
    assert column(together[0], "loss") != pytest.approx(column(alone[0], "loss"), rel=1e-2)
    assert "SyncBatchNorm.convert" in together[2][0] and not alone[2]


def with_workers(world, out, faults=(), **settings):
    multiprocessing.set_start_method("fork", force=True)  # as in a script; the kept ranks come from a fork server
    outcome = attempt(world, out, faults, workers=2, **settings)
    assert not multiprocessing.active_children()
    return os.getpid(), outcome


def test_workers_read_each_row_once_on_the_rank_that_runs_it_with_noise_by_seed_epoch_and_row(tmp_path, ranks):
    def noises(name, run, size=1, **settings):
        (log := tmp_path / f"{name}.log").mkdir()
        data = Points(log=log)
        outcomes = ranks(size).run(partial(run, data=data, steps=6, micro_cost=3, **settings), tmp_path / name)
        logs = read_logs(log)
        return outcomes, logs, Counter((row, *noise) for entries in logs.values() for row, noise in entries)

    outcomes, logs, together = noises("workers", with_workers, 2)
    assert len(logs) == 4 and not {pid for _, pid in logs} & {pid for pid, _ in outcomes}
    assert [sum(len(logs[key]) for key in logs if key[0] == rank) for rank in (0, 1)] == [ROWS, ROWS]
    assert set(together.values()) == {1} and len({entry[1] for entry in together}) == 2 * ROWS
    assert noises("alone", attempt)[2] == together
    assert not noises("reseeded", attempt, seed=1)[2] & together


def test_dropout_is_the_same_with_workers_and_through_a_stop(tmp_path, ranks):
    def stop_everything(line):  # as a scheduler does, which signals each process of the job
        if line["step"] == 4:
            for pid in (*(worker.pid for worker in multiprocessing.active_children()), os.getpid()):
                os.kill(pid, signal.SIGTERM)

    settings = {"make": lambda: network(nn.Dropout(0.3)), "eval_data": Points(11, seed=1)}
    ((history, weights, _),) = ranks(1).run(partial(attempt, **settings), tmp_path / "plain")
    ((_, (error, _, _)),) = ranks(1).run(partial(with_workers, after_step=stop_everything, **settings), tmp_path / "w")
    assert isinstance(error, instep.StoppedError) and "saved at step 4 of 7" in str(error)
    ((_, resumed),) = ranks(1).run(partial(with_workers, **settings), tmp_path / "w")
    assert resumed[0] == history
    torch.testing.assert_close(resumed[1], weights, rtol=0, atol=0)


def test_running_out_of_memory_with_workers_changes_nothing(tmp_path, ranks):
    ((expected, _, _),) = ranks(1).run(attempt, tmp_path / "plain")
    _, (history, _, said) = ranks(2).run(with_workers, tmp_path / "tight", [Fault("oom", 1, 2, "backward")])[0]
    assert column(history, "loss") == pytest.approx(column(expected, "loss"), rel=1e-4)
    assert sum(column(history, "retries")) == 1 and "ran out of memory" in said[0]


class Broken(Points):
    def __getitem__(self, row):
        if row == 5:
            raise OSError("row 5 is unreadable")
        return super().__getitem__(row)


def test_an_error_in_one_ranks_worker_reaches_all_and_leaves_no_worker(tmp_path, ranks):
    def run(world):
        multiprocessing.set_start_method("fork", force=True)
        with pytest.raises((OSError, instep.InstepError), match="row 5 is unreadable") as caught:
            fit(tmp_path, data=Broken(), workers=1)
        assert caught.tb and not multiprocessing.active_children()

    ranks(2).run(run)


def contrast(world, model, batch):
    """Each row must pick its own target among all of the batch's. With a world, those are gathered."""
    guesses, targets = model(batch[0]), batch[1]
    everyones = world.differentiable_all_gather(targets) if world else targets
    return (guesses @ everyones.T).logsumexp(1) - (guesses * targets).sum(1)


@pytest.mark.parametrize("split", ["never", "ranks", "passes"])
def test_a_loss_that_couples_rows_needs_its_batch_kept_together(tmp_path, ranks, split):
    def run(world):
        loss = partial(contrast, world if split == "ranks" else None)
        return attempt(world, tmp_path, data=Points(noise=0), loss=loss, split=split, micro_cost=2)[0]

    model = network()
    expected, _ = plain_loop(model, sgd(model.parameters()), partial(contrast, None), 7)
    assert (column(ranks(3).run(run)[0], "loss") == pytest.approx(expected, rel=1e-4)) == (split != "passes")


def test_a_batch_that_may_not_be_split_and_does_not_fit_is_refused(tmp_path, ranks):
    faults = [Fault("oom", step=3, times=9)]
    ((error, _, _),) = ranks(1).run(partial(attempt, split="never"), tmp_path, faults)
    assert isinstance(error, instep.InputError) and "6 rows don't fit" in str(error)
    assert (tmp_path / "checkpoints/step-000002").exists()


def test_metrics_and_weights_cover_each_held_out_row_once_in_order(tmp_path, ranks):
    def loss(model, batch):
        errors = model(batch[0]) - batch[1]
        return {"loss": errors.square(), "size": errors.abs(), "outputs": (errors, batch[1])}

    def metrics(errors, targets):
        return {"median": errors.median(), "in_order": torch.equal(targets, HELD_OUT.targets)}

    settings = {"loss": loss, "eval_data": HELD_OUT, "metrics": metrics, "micro_cost": 3}
    settings |= {"weight": {"size": lambda data, row: len(data)}, "cost": lambda data, row: 1 + row % 3}
    history, weights, _ = ranks(3).run(partial(attempt, **settings), tmp_path)[0]
    (model := network()).load_state_dict(weights)
    errors = (model(HELD_OUT.inputs) - HELD_OUT.targets).detach()
    expected = {"loss": errors.square().mean(), "size": errors.abs().mean() / 11, "median": errors.median()}
    for name, value in {**expected, "in_order": 1}.items():
        assert history[-1][f"eval_{name}"] == pytest.approx(float(value), rel=1e-5)
    assert [line["step"] for line in history if "eval_loss" in line] == [3, 6, 7] and "eval_start_median" in history[0]


def test_the_best_weights_come_back_and_patience_ends_the_run(tmp_path):
    seen, model, scores = {}, network(), iter([9, 5, 2, 4, 3, 1])

    def remember(line):
        seen[line["step"]] = model[0].weight.detach().clone()

    settings = {"eval_data": HELD_OUT, "eval_every": 1, "keep_best": "mae", "lower_is_better": True, "patience": 2}
    settings |= {"loss": lambda model, batch: {"loss": squared_errors(model, batch), "outputs": batch[1]}}
    for _ in range(2):
        fitted = fit(tmp_path, model, metrics=lambda _: {"mae": next(scores)}, after_step=remember, **settings)
        assert (fitted.step, fitted.exported_step) == (4, 2) and torch.equal(model[0].weight, seen[2])


def test_own_state_and_frozen_weights_come_through_a_resume(tmp_path):
    def run(out, steps, frozen):
        model = network()
        model[0].bias.requires_grad_(False).fill_(frozen)
        average = torch.optim.swa_utils.AveragedModel(model)
        notes = {"recent": deque(maxlen=2), 3: (np.arange(3.0), {1}), "total": np.float32(0)}
        steps_seen = []

        def after_step(line):
            average.update_parameters(model)
            notes["recent"].append(line["loss"])
            notes["total"] += 1
            steps_seen.append(line["step"])
            return {"average": average.module[-1].bias.detach()}

        state = {"average": average, "notes": notes, "steps": steps_seen}
        history = fit(tmp_path / out, model, steps=steps, after_step=after_step, state=state).history
        return steady(history), notes["recent"], notes["total"], notes[3][0].tolist(), notes[3][1], steps_seen

    run("resumed", 3, 0.5)
    assert run("resumed", 7, -1.0) == run("straight", 7, 0.5)


Pair = namedtuple("Pair", "inputs targets")


@dataclass
class Boxed:
    inputs: torch.Tensor
    targets: torch.Tensor


def test_batches_of_every_shape_reach_the_device(tmp_path, ranks):
    def split(batch):
        return [part.contiguous() for part in batch.split([4, 1], 1)]  # on some chips, strides change the rounding

    def run(world):
        data = Points(noise=0)
        rows = list(zip(data.inputs, data.targets, strict=True))
        shapes = {
            "tuples": (rows, lambda batch: batch, {}),
            "tensor": (torch.cat([data.inputs, data.targets], 1), split, {}),
            "dicts": ([{"x": {"y": x}, "t": t, "id": "a"} for x, t in rows], lambda b: (b["x"]["y"], b["t"]), {}),
            "named": ([Pair(*row) for row in rows], lambda batch: (batch.inputs, batch.targets), {}),
            "own": (
                rows,
                lambda batch: (batch.inputs, batch.targets),
                {"collate": lambda some: Boxed(*map(torch.stack, zip(*some, strict=True)))},
            ),
        }
        return [
            steady(fit(tmp_path / n, data=d, loss=lambda m, b, f=f: squared_errors(m, f(b)), steps=2, **more).history)
            for n, (d, f, more) in shapes.items()
        ]

    first, *others = ranks(1, "sim").run(run)[0]
    assert others == [first] * len(others)


def test_a_mean_is_noticed(tmp_path):
    logits, labels = torch.randn(3, 2, requires_grad=True), torch.tensor([0, 1, 0])
    assert all(map(is_mean, (logits.mean(), F.cross_entropy(logits, labels), F.mse_loss(logits, 0 * logits))))
    assert not any(map(is_mean, (logits.mean(1), logits.sum(), F.cross_entropy(logits, labels, reduction="sum"), 1.0)))
    with notices() as said:
        fit(tmp_path, loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), steps=2)
    assert len(said) == 1 and "seems to be a mean" in said[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batch_size": 4}, "batch_size was 8 and is now 4"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.2, momentum=0.9)}, "optimizer.lr was 0.1 and is now 0.2"),
        ({"scheduler": partial(lr_scheduler.StepLR, step_size=3)}, "scheduler.step_size was 2 and is now 3"),
        ({"settings": {"width": 9}}, "settings.width was 8 and is now 9"),
        ({"settings": {"width": 8, "augment": True}}, "settings.augment was None and is now True"),
        ({"data": Points(5)}, "rows was 22 and is now 5"),
        ({"steps": 1}, "is at step 2, past"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(tmp_path, changes, words):
    settings = {"steps": 2, "scheduler": partial(lr_scheduler.StepLR, step_size=2), "settings": {"width": 8}}
    before = fit(tmp_path, **settings).history
    with pytest.raises(instep.InputError, match=words):
        fit(tmp_path, **settings | changes)
    assert fit(tmp_path, **settings).history == before
    assert fit(tmp_path, **settings | changes, start_over=True).history != before


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data": torch.utils.data.DataLoader(Points())}, "Pass its dataset"),
        ({"data": iter([])}, "rows by index"),
        ({"data": []}, "has no rows"),
        ({"batch_size": 2.5}, "batch_size takes a whole number"),
        ({"split": False}, "none of 'passes'"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "Pass eval_data"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau, "eval_data": HELD_OUT, "keep_best": "accuracy"}, "mode='max'"),
        ({"scheduler": lr_scheduler.StepLR(sgd(network().parameters()), 1)}, "another optimizer"),
        ({"eval_data": HELD_OUT, "keep_best": "f1"}, "Is a lower eval_f1 better"),
        ({"eval_data": HELD_OUT, "keep_best": "los", "lower_is_better": True}, "Did you mean eval_loss"),
        ({"eval_data": HELD_OUT, "metrics": dict}, "return 'outputs'"),
        ({"state": {"count": 3}}, "could not put back in place"),
        ({"state": {"notes": {"file": threading.Lock()}}}, r"state\['notes'\]\['file'\] is a lock"),
        ({"state": {"notes": {"pair": Pair(1, 2)}}}, "would lose its type Pair"),
        ({"after_step": lambda line: {"lr": 1}}, "a name that the loop uses"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS can't be used"),
        ({"processes": 2, "after_step": threading.Lock().acquire}, "can't be sent to other processes"),
    ],
)
def test_bad_arguments_are_named(tmp_path, settings, words):
    with pytest.raises(instep.InputError, match=words):
        fit(tmp_path / "run", **settings)
    assert not list(tmp_path.glob("run/checkpoints/*"))


SCRIPT = """
import sys, threading
import instep
assert "torch" not in sys.modules
sys.modules["transformers"] = None
import torch
from tests.api.toys import fit, network

def main():
    model, counts = network(), {"steps": 0}
    count = lambda line: counts.update(steps=counts["steps"] + 1)
    fitted = fit(sys.argv[1], model, processes=2, state={"counts": counts}, after_step=count, progress=True)
    fit(sys.argv[2], alone := network())
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    print("counted", counts["steps"], "to", fitted.step)

(thread := threading.Thread(target=main)).start()
thread.join()
"""


def test_a_script_starts_ranks_from_a_thread_and_needs_no_transformers(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run([*command, tmp_path / "two", tmp_path / "one"], capture_output=True, text=True, timeout=200)
    assert "counted 7 to 7" in result.stdout, result.stderr
    assert "processes       2" in result.stdout and "step 7/7" in result.stdout

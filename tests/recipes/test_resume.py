"""Runs that stop, resume, are extended or branch, and the exports of their checkpoints."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from instep import InputError
from instep.errors import StoppedError
from instep.testing.faults import Fault
from instep.training.run.folder import RunFolder
from instep.workflows.export import export
from tests.agreement import assert_same_run
from tests.commands import flags, in_process
from tests.recipes.runs import contents
from tests.tiny import conversations, save_tiny_model, write_rows


def stop(runs, name, size, fault, **changes):
    error = runs.attempt(name, size, [fault], **changes).error
    assert isinstance(error, StoppedError) and error.exit_status == 75
    return error


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fault", "saved"),
    [
        (Fault("sigterm", rank=1, step=3, phase="reduce"), 3),
        (Fault("sigterm", rank=0, step=4), 3),
        (Fault("sigterm", rank=1, step=4, phase="map"), 4),
    ],
    ids=["finishing the step", "dropping the step", "during evaluation"],
)
def test_stopping_and_resuming_on_two_processes_is_bit_identical(runs, fault, saved):
    settings = {"micro_tokens": 60, "keep_best": "eval_loss"}
    assert f"saved at step {saved} of 8" in str(stop(runs, "run", 2, fault, **settings))
    assert runs.steps("run") == [saved] and len(runs.metrics("run")) == saved
    runs.finish("run", 2, **settings)
    runs.finish("calm", 2, **settings)
    runs.assert_identical("run", "calm")
    assert runs.steps("run") == runs.steps("calm")


@pytest.mark.parametrize("size", [1, 3])
def test_resuming_mid_epoch_on_other_hardware_agrees_and_sees_every_row_once(runs, size):
    stop(runs, "run", 2, Fault("sigterm", step=2, phase="reduce"), steps=10)
    lines = runs.finish("run", size, steps=10, micro_tokens=70)
    assert_same_run(lines, runs.finish("calm", 2, steps=10))
    one_step = runs.finish("whole", batch_size=22, steps=1)[0]
    assert [sum(line["tokens"] for line in epoch) for epoch in (lines[:5], lines[5:])] == [one_step["tokens"]] * 2


def test_lines_after_the_checkpoint_and_half_a_line_are_replaced(runs):
    with pytest.raises(AssertionError, match="an injected error"):
        runs.attempt("run", 1, [Fault("error", step=6)], save_every=3)
    with (runs.folder / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    runs.finish("run", save_every=3)
    runs.finish("calm")
    runs.assert_identical("run", "calm")


def test_a_finished_run_says_so_and_can_be_extended_but_not_shortened(runs):
    first = runs.finish("run", steps=None, epochs=1)
    before = contents(runs.folder)
    again = runs.attempt("run", 2, steps=None, epochs=1).finished
    assert (again.step, again.exported_step) == (5, None) and contents(runs.folder) == before
    runs.refused("run", "has trained for 5 steps, so it can't be shortened to 3", steps=3)

    old = weights(runs.folder / "run" / "model")
    outcome = runs.attempt("run", steps=None, epochs=2)
    assert any("from 5 to 10 steps" in text and "from 15% to 59% of --lr" in text for text in outcome.notices)
    lines = runs.metrics("run")
    assert lines[:5] == first and [line["step"] for line in lines] == list(range(1, 11))
    assert lines[5]["lr"] == pytest.approx(0.003 * 0.5868, rel=1e-3)
    assert not torch.equal(old["model.norm.weight"], weights(runs.folder / "run" / "model")["model.norm.weight"])


def test_a_mistyped_length_can_be_taken_back(runs):
    stop(runs, "run", 1, Fault("sigterm", step=3), steps=8000)
    assert "Shortening the run from 8000 to 8 steps" in runs.attempt("run").notices[-1]
    assert len(runs.metrics("run")) == 8


def test_a_model_whose_checkpoints_were_deleted_is_never_trained_over(runs):
    runs.finish("run", steps=2)
    shutil.rmtree(runs.folder / "run" / "checkpoints")
    assert runs.attempt("run", steps=2).finished.exported_step is None
    runs.refused("run", "has a model but no checkpoint")


def test_the_way_to_resume_a_run_that_started_over_is_told(runs):
    assert "without --start-over" in str(stop(runs, "run", 1, Fault("sigterm", step=3), start_over=True))


def test_a_branch_keeps_its_place_in_the_data_only_if_the_training_rows_are_the_same(runs):
    runs.finish("run", steps=2)
    branch = {"from_": f"{runs.folder / 'run'}@2", "steps": 3}
    assert runs.finish("same rows", **branch, eval_data=())[-1]["epoch"] == pytest.approx(15 / 22)
    assert runs.finish("fewer rows", **branch, eval_data=(), eval_share=0.1)[-1]["epoch"] == pytest.approx(5 / 20)


def test_a_deleted_model_is_exported_again(runs):
    lines = runs.finish("run")
    expected = weights(runs.folder / "run" / "model")
    shutil.rmtree(runs.folder / "run" / "model")
    assert runs.finish("run") == lines
    torch.testing.assert_close(weights(runs.folder / "run" / "model"), expected, rtol=0, atol=0)


def test_what_defines_a_run_may_move_but_not_change(runs):
    stop(runs, "run", 1, Fault("sigterm", step=3))
    runs.refused("run", "--lr was 0.003 and is now 0.01; --seed was 0 and is now 4", 2, lr=0.01, seed=4)
    runs.refused("run", "--model has other contents", model=save_tiny_model(runs.folder / "other", seed=1))
    runs.refused("run", "--chat-template has other contents", chat_template="plain")
    runs.refused("run", "lies in --out", model=shutil.copytree(runs.folder / "tiny", runs.folder / "run" / "inner"))
    moved = {"model": shutil.copytree(runs.folder / "tiny", runs.folder / "moved")}
    moved["data"] = shutil.copy(runs.folder / "train.jsonl", runs.folder / "moved.jsonl")
    runs.refused("run", "run: --eval-data has other contents[^;]*$", eval_data=moved["data"])
    write_rows(runs.folder / "train.jsonl", conversations(22, seed=5))
    runs.refused("run", "run: --data has other contents than before[^;]*--start-over")
    assert len(runs.finish("run", **moved, eval_every=2, save_every=1)) == 8

    (runs.folder / "run" / "notes.txt").write_text("mine")
    assert [line["step"] for line in runs.finish("run", start_over=True, steps=2)] == [1, 2]
    assert runs.steps("run") == [2] and (runs.folder / "run" / "notes.txt").exists()


def test_a_branch_with_the_same_settings_is_the_same_run(runs):
    runs.finish("run", save_every=3, keep_checkpoints=9)
    runs.finish("branch", from_=f"{runs.folder / 'run'}@3")
    runs.assert_identical("run", "branch")


def test_a_branch_takes_changed_settings_and_leaves_its_source_alone(runs):
    source = runs.finish("run", save_every=3, keep_checkpoints=9)
    before = contents(runs.folder / "run")
    changed = {"from_": f"{runs.folder / 'run'}@3", "lr": 0.01, "schedule": "constant", "batch_size": 4}
    changed |= {"steps": None, "epochs": 1}
    stop(runs, "branch", 2, Fault("sigterm", step=4, phase="reduce"), **changed)
    lines = runs.finish("branch", **changed)
    assert lines[:3] == source[:3] and [(line["lr"], line["epoch"] == 1) for line in lines[3:]] == [
        (0.01, 0),
        (0.01, 1),
    ]
    assert sum(line["tokens"] for line in lines) == sum(line["tokens"] for line in source[:5])
    assert contents(runs.folder / "run") == before
    runs.refused("other", "no checkpoint of step 4. It has: 3, 6, 8", from_=f"{runs.folder / 'run'}@4")
    runs.refused("other", "would end at step 8, but starts at 8", from_=f"{runs.folder / 'run'}@8")
    runs.refused("run", "--out of its own", from_=f"{runs.folder / 'run'}@3", start_over=True)


def test_the_best_checkpoint_survives_pruning_and_resume_and_patience_ends_the_run(runs):
    # The held-out replies are unlike any trained one, so their loss soon rises.
    other = [{"prompt": f"{number}?", "completion": "QQZZ QZQ"} for number in range(4)]
    settings = {"eval_data": write_rows(runs.folder / "other.jsonl", other), "eval_every": 1, "steps": 40, "lr": 0.02}
    settings |= {"keep_best": "eval_loss", "patience": 5, "save_every": 1, "keep_checkpoints": 1}
    calm = runs.finish("calm", 2, **settings)
    best = min(calm, key=lambda line: line["eval_loss"])["step"]
    assert len(calm) == best + 5 < 40

    stop(runs, "run", 2, Fault("sigterm", step=best + 3), **settings)
    finished = runs.attempt("run", 2, **settings).finished
    assert (finished.step, finished.exported_step) == (best + 5, best) and runs.steps("run") == [best, best + 5]
    step, folder = export(str(runs.folder / "run"), "best", out=None, model=None)
    assert step == best
    saved = load_file(runs.folder / "calm" / "checkpoints" / f"step-{best:06d}" / "model.weights.safetensors")
    for exported in (weights(folder), weights(finished.model)):
        assert torch.equal(exported["model.norm.weight"], saved["weights/model.norm.weight"])
    assert runs.attempt("run", **settings).finished.exported_step is None


def test_saving_by_the_clock(runs):
    runs.finish("often", 2, save_minutes=1e-9, keep_checkpoints=9)
    runs.finish("never", 2, save_minutes=0, keep_checkpoints=9)
    assert (runs.steps("often"), runs.steps("never")) == (list(range(1, 9)), [8])


def test_a_full_disk_stops_all_ranks_and_the_same_command_continues(runs):
    error = runs.attempt("run", 2, [Fault("full-disk", step=4, phase="save")], save_every=2).error
    assert "No space left on device. The checkpoint of step 2 is whole" in str(error)
    runs.finish("run", 2)
    runs.finish("calm", 2)
    runs.assert_identical("run", "calm")


def test_two_jobs_cannot_share_a_folder_but_exporting_needs_no_lock(runs):
    runs.finish("run", steps=4, save_every=2)
    run = RunFolder(runs.folder / "run")
    with run.claimed():
        runs.refused("run", r"Another job is using .* \(process \d+ on", 2)
        assert export(str(run.path), "2", out=None, model=None) == (2, run.path / "exports" / "step-2")
    assert len(runs.finish("run")) == 8


def test_the_summary_gives_the_size_that_a_batch_really_has(runs):
    argv = ["sft", *flags(runs.settings | {"batch_size": 64, "steps": 1}), "--out", runs.folder / "run"]
    assert "1 of 22 rows" in runs.ranks(1).run(in_process, argv)[0]


def test_export_refuses_what_would_lose_or_mislead(runs):
    runs.finish("run", steps=2)
    run, tiny = str(runs.folder / "run"), runs.folder / "tiny"
    for arguments, words in [
        ((run, "7", None), "no checkpoint of step 7"),
        ((run, "best", None), "takes --keep-best"),
        ((run, None, str(tiny)), "already holds something"),
        ((run, None, str(tiny / "config.json" / "model")), "Can't export to"),
        ((str(tiny), None, None), "is not a run folder"),
    ]:
        with pytest.raises(InputError, match=words):
            export(*arguments[:2], out=arguments[2], model=None)
    copy = shutil.copytree(tiny, runs.folder / "copy")
    save_tiny_model(tiny, seed=1)
    with pytest.raises(InputError, match="no longer the model that this run began with"):
        export(run, None, out=None, model=None)
    _, folder = export(run, None, out=str(runs.folder / "elsewhere"), model=str(copy))
    torch.testing.assert_close(weights(folder), weights(runs.folder / "run" / "model"), rtol=0, atol=0)


def as_released(folder, **settings):
    """Make a run's record one that release 0.1.0 could have written."""
    run = RunFolder(folder)
    record = run.require_record()
    findings = {name: value for name, value in record.findings.items() if name != "model_files"}
    run.write_record(replace(record, settings={**record.settings, **settings}, findings=findings))
    shutil.rmtree(run.ledger.folder)


def test_a_released_run_resumes_with_the_answer_that_gives_its_rows(runs):
    data = write_rows(runs.folder / "rated.jsonl", [row | {"rating": 3} for row in conversations(22)])
    stop(runs, "rated", 1, Fault("sigterm", step=3), data=data, columns={"label": ""})
    runs.refused("rated", "--columns was", data=data, columns={"label": "", "mask": ""})
    as_released(runs.folder / "rated", columns={})
    runs.refused("rated", "unclear whether", data=data)
    runs.refused("rated", "--columns was", data=data, columns={"label": "", "system": ""})
    outcome = runs.attempt("rated", data=data, columns={"label": ""})
    assert outcome.error is None and "other rows" not in str(outcome.notices)
    assert_same_run(runs.metrics("rated"), runs.finish("unrated"))


def test_rows_that_an_upgrade_reads_otherwise_are_announced_once(runs):
    rows = [row | {"label": number > 1} for number, row in enumerate(conversations(22))]
    data = write_rows(runs.folder / "labelled.jsonl", rows)
    stop(runs, "labelled", 1, Fault("sigterm", step=3), data=data, columns={"label": ""})
    as_released(runs.folder / "labelled", columns={})
    assert "now gives other rows or tokens" in str(runs.attempt("labelled", data=data).notices)
    assert "other rows" not in str(runs.attempt("labelled", data=data, steps=9).notices)


def test_a_template_argument_that_a_run_took_as_text_stays_text(runs):
    runs.finish("spelled", steps=1, template_args={"enable_thinking": "no"})
    runs.refused("spelled", "--template-args was", template_args={"enable_thinking": True})
    outcome = runs.attempt("spelled", steps=2, template_args={"enable_thinking": False})
    assert outcome.error is None and "began with the text 'no'" in str(outcome.notices)
    assert RunFolder(runs.folder / "spelled").require_record().settings["template_args"] == {"enable_thinking": "no"}

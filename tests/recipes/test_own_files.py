"""A run deletes or replaces only what it has recorded writing, and verifies its own files when it reads them."""

import json
import os
import shutil

import pytest

from instep import InputError
from instep.cli.main import run as command
from instep.errors import StoppedError
from instep.model_source import find_model
from instep.testing.faults import Fault
from instep.workflows.export import export
from tests.planting import Planted
from tests.recipes.runs import Runs, contents
from tests.tiny import conversations, pairs, write_rows

SAMPLING = {"reward": ("regex:[a-m]",), "max_new_tokens": 4, "group_size": 2, "batch_size": 4}


def stop(runs, step, **changes):
    assert isinstance(runs.attempt("run", 1, [Fault("sigterm", step=step)], **changes).error, StoppedError)


def said(runs, **changes):
    outcome = runs.attempt("run", **changes)
    assert outcome.error is None
    return " ".join(outcome.notices)


@pytest.mark.parametrize(
    ("seed", "recipe", "size", "settings"),
    [
        (0, "sft", 1, {"lora_rank": 2, "profile": True}),
        (1, "sft", 2, {"strategy": "shard"}),
        pytest.param(2, "dpo", 1, {}, marks=pytest.mark.sweep),
        (3, "grpo", 1, SAMPLING),
    ],
)
def test_files_planted_under_every_name_outlive_all_that_deletes(tmp_path, ranks, seed, recipe, size, settings):
    runs = Runs(tmp_path, ranks, recipe, pairs if recipe == "dpo" else conversations)
    runs.settings |= settings | {"save_every": 1, "steps": 2}
    run, planted = tmp_path / "run", Planted(tmp_path / "run", seed)
    runs.finish("run", size)
    export(str(run), None, out=None, model=None)
    planted.beside_everything()

    export(str(run), None, out=None, model=None)
    runs.finish("run", size, steps=3, keep_checkpoints=1)  # which prunes, and exports again
    assert not planted.lost() and runs.steps("run") == [3]
    runs.finish("run", size, steps=3, merge="lora_rank" not in settings, keep_best="loss" if recipe == "sft" else None)
    assert not planted.lost()

    planted.over_some(share=0.4)
    assert [line["step"] for line in runs.finish("run", size, start_over=True)] == [1, 2]
    assert not planted.lost() and runs.steps("run") == [1, 2]
    assert not (run / "exports/step-2/model.safetensors").exists()
    assert runs.attempt("run", size).finished.exported_step is None, "the new export is whole"


def test_a_copied_config_makes_no_folder_a_runs(runs):
    runs.finish("run", steps=1)
    project = runs.folder / "project"
    Planted(project, 0).over("checkpoints/step-000001/weights.pt", "tokenizer/tokenizer.json", "samples.jsonl")
    shutil.copy(runs.folder / "run/config.yaml", project)
    for start_over in (False, True):
        runs.refused("project", "something other than an instep run", start_over=start_over)
    assert not (project / ".lock").exists()


def test_an_input_inside_the_folder_is_kept_or_refused(runs):
    runs.finish("run", steps=1)
    run = runs.folder / "run"
    template = str(run / "tokenizer/chat_template.jinja")
    runs.refused("run", "--chat-template reads .* Copy it out", start_over=True, chat_template=template)
    mine = shutil.copyfile(runs.settings["data"], run / "samples.jsonl")
    runs.finish("run", steps=1, start_over=True, data=mine)
    assert mine.read_bytes() == (runs.folder / "train.jsonl").read_bytes()

    online = Runs(runs.folder, runs.ranks, "grpo")
    online.settings |= SAMPLING | {"steps": 1}
    online.finish("online")
    for name in ("samples.jsonl", "sam*.jsonl"):
        online.refused("online", "--data reads .*samples.jsonl", start_over=True, data=runs.folder / "online" / name)


def test_an_added_file_an_edited_card_and_links_outlive_a_longer_run_and_a_new_one(runs):
    runs.finish("run", steps=2)
    run, disk = runs.folder / "run", runs.folder / "disk"
    disk.mkdir()
    for name in ("checkpoints", "model"):
        (run / name).symlink_to((run / name).rename(disk / name))
    card = (run / "model/README.md").read_text() + "My own words."
    (run / "model/README.md").write_text(card)
    (run / "model/model.gguf").write_text("mine")
    export(str(run), None, out=None, model=None)

    stop(runs, 4, steps=5)
    with pytest.raises(InputError, match="has no model yet"):
        find_model(str(run))
    assert find_model(str(run / "model-earlier"))
    assert "kept, and not updated: README.md, model.gguf" in said(runs, steps=5)
    assert "after step 5" in (run / "model/README.instep.md").read_text() and not (run / "model-earlier").exists()

    runs.finish("run", steps=1, start_over=True)
    assert (run / "model/README.md").read_text() == card and (run / "model/model.gguf").read_text() == "mine"
    assert (run / "checkpoints").is_symlink() and os.listdir(disk / "checkpoints") == ["step-000001"]
    assert (run / "model").is_symlink() and find_model(str(disk / "model")) and not (run / "exports").exists()

    shutil.rmtree(disk / "checkpoints")
    runs.refused("run", "a link to no folder")


def test_damage_to_a_finished_run_is_mended_or_named(runs):
    runs.settings["steps"] = 4
    runs.finish("run")
    run = runs.folder / "run"
    exported = contents(run / "model")

    def is_mended():
        return all(path.read_bytes() == whole for path, whole in exported.items())

    (run / "model/generation_config.json").write_text('{"temperature": 0.5}')
    assert runs.attempt("run").finished.exported_step is None, "an edit is no damage"
    for name in ("model.safetensors", "config.json"):
        (run / "model" / name).write_bytes(exported[run / "model" / name][:100])
        assert "Exporting it again" in said(runs) and is_mended()

    (run / "tokenizer/chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"chat_template\.jinja is missing"):
        export(str(run), None, out=None, model=None)
    assert "tokenizer is written again" in said(runs) and is_mended()

    for status in ([], {"finished": "soon"}, {"starts": [3], "memory_plans": 3}):
        (run / "status.json").write_text(json.dumps(status))
        assert command(["report", str(run), "--out", str(runs.folder / "report.html")]) == 0
        assert runs.attempt("run").finished.step == 4 and is_mended()

    write_rows(run / "metrics.jsonl", runs.metrics("run")[:2])
    for steps in (4, 5):
        assert "has lost the lines of 2 steps, from step 3 to 4" in said(runs, steps=steps)

    record = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(record[:100])
    runs.refused("run", "config.yaml is missing or damaged", steps=5)
    (run / "config.yaml").write_text(record)
    shutil.rmtree(run / "checkpoints")
    (run / "model/model.safetensors").write_bytes(b"cut")
    runs.refused("run", "model.safetensors has changed. There is no checkpoint", steps=5)


def test_a_stopped_run_names_its_lost_checkpoints_and_exports_its_own_tokenizer_only(runs):
    stop(runs, 3, steps=3)
    run = runs.folder / "run"
    template = (run / "tokenizer/chat_template.jinja").read_text()
    (run / "tokenizer/chat_template.jinja").write_text("")
    shutil.rmtree(run / "checkpoints")
    assert "had reached step 2, but" in said(runs, steps=3)
    assert (run / "model/chat_template.jinja").read_text() == template and not list(run.glob("model/*.kept"))


def test_an_out_that_is_not_utf8_gets_one_message(runs):
    runs.refused(os.fsdecode(b"caf\xe9"), "is not UTF-8")
    runs.finish("run", steps=1)
    with pytest.raises(InputError, match="is not UTF-8"):
        export(str(runs.folder / "run"), None, out=str(runs.folder / os.fsdecode(b"caf\xe9")), model=None)


def test_an_export_elsewhere_goes_through_a_link_and_is_then_the_users(runs):
    runs.finish("run", steps=1)
    run, link = runs.folder / "run", runs.folder / "link"
    (runs.folder / "disk").mkdir()
    link.symlink_to("disk")
    for out in (link, run / "release"):
        export(str(run), None, out=str(out), model=None)
    runs.finish("run", steps=1, start_over=True)
    assert link.is_symlink() and find_model(str(runs.folder / "disk")) and find_model(str(run / "release"))

"""Each export is measured against the trained model, and one that is not that model does not pass for it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import instep
from instep.cli.main import run as command
from instep.recipes.export import measurement, writing
from instep.recipes.export.gap import Gap
from instep.workflows.export import export
from tests.hearing import notices
from tests.recipes.export.kit import change_json, save_source
from tests.recipes.runs import Runs, attempt
from tests.tiny import TEMPLATE, pairs

pytestmark = pytest.mark.usefixtures("cpu_alone")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, ranks):
    """With a finished LoRA run on a base in bf16."""
    runs = Runs(tmp_path_factory.mktemp("gap"), ranks)
    runs.settings |= {"model": save_source(runs.folder / "bf16", "qwen3", torch.bfloat16), "steps": 3, "lr": 0.02}
    runs.finish("lora", lora_rank=4)
    return runs


def recorded(folder):
    return json.loads((folder / "export_gap.json").read_text())


def exported(runs, out, **options):
    return export(str(runs.folder / "lora"), None, out=str(out), model=None, **options)[1]


def test_the_gap_is_what_plain_transformers_finds_and_is_recorded_and_printed(runs, tmp_path, capsys):
    run = runs.folder / "lora"
    assert command(["export", str(run), "--out", str(tmp_path / "exact"), "--dtype", "fp32"]) == 0
    assert capsys.readouterr().out.count("differs from the trained model by") == 2
    assert recorded(tmp_path / "exact")["gap"] < 1e-5 and recorded(run / "adapter")["gap"] < 1e-5

    def log_probs(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows = map(torch.tensor, json.loads((run / "export_sample.json").read_text())["rows"])
        return torch.cat([model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]) for ids in rows])

    trained, found = log_probs(tmp_path / "exact"), recorded(run / "model")
    assert found["gap"] == pytest.approx((log_probs(run / "model") - trained).abs().mean().item(), rel=0.01)
    assert found["training"] == pytest.approx(
        (log_probs(runs.settings["model"]) - trained).abs().mean().item(), rel=0.01
    )
    assert found["rounding"] / 3 < found["gap"] < found["rounding"] * 2
    assert f"{found['gap']:.2g} in log-probability a token, on 3 held-out rows" in (run / "model/README.md").read_text()


def change_tensors(path, change):
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path, {"format": "pt"})


def swap_tokens(path):
    definition = json.loads(path.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["e"], vocabulary["o"] = vocabulary["o"], vocabulary["e"]
    path.write_text(json.dumps(definition))


NORM = "model.norm.weight"
BREAKAGES = {
    "base weights": ("model.safetensors", None, "did before training"),
    "a wrong weight": (
        "model.safetensors",
        lambda p: change_tensors(p, lambda t: t | {NORM: 2 * t[NORM]}),
        "bf16 explains",
    ),
    "a NaN": ("model.safetensors", lambda p: change_tensors(p, lambda t: t | {NORM: t[NORM] * torch.nan}), "nan away"),
    "a lost weight": ("model.safetensors", lambda p: change_tensors(p, lambda t: {NORM: t[NORM]}), "its files lack"),
    "a wrong config": ("config.json", lambda p: change_json(p, hidden_act="relu"), "bf16 explains"),
    "a stop token": ("generation_config.json", lambda p: change_json(p, eos_token_id=3), "it stops at 3"),
    "a template": ("chat_template.jinja", lambda p: p.write_text("<|start|>" + p.read_text()), "its chat template"),
    "a tokenizer": ("tokenizer.json", swap_tokens, "its tokenizer gives other tokens"),
    "an adapter's scale": ("adapter/adapter_config.json", lambda p: change_json(p, lora_alpha=6), "fp32 explains"),
    "an adapter's names": (
        "adapter/adapter_model.safetensors",
        lambda p: change_tensors(p, lambda t: {name.replace("layers", "blocks"): t[name] for name in t}),
        "did before training",
    ),
}


def break_exports(monkeypatch, damage):
    write = writing._write_weights

    def write_and_damage(model, folders, options):
        loaders = write(model, folders, options)
        damage(folders["model"])
        return loaders

    monkeypatch.setattr(writing, "_write_weights", write_and_damage)


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_an_export_that_is_broken_on_purpose_is_refused(runs, tmp_path, monkeypatch, breakage):
    name, damage, words = BREAKAGES[breakage]
    damage = damage or (lambda path: shutil.copy(runs.folder / "bf16" / name, path))
    break_exports(monkeypatch, lambda folder: damage(folder / name))
    with pytest.raises(instep.InstepError, match=words):
        exported(runs, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_with_a_wrong_export_fails_and_keeps_its_checkpoint(runs, tmp_path, monkeypatch):
    run, settings = tmp_path / "run", runs.settings | {"out": tmp_path / "run"}
    with instep.start("cpu") as world:
        with monkeypatch.context() as patch:
            break_exports(patch, lambda folder: shutil.copy(runs.folder / "bf16/model.safetensors", folder))
            error = attempt(world, settings).error
            assert error.exit_status == 1 and "is not the model that was trained" in str(error)
            assert not (run / "model").exists()
            _, unchecked = export(str(run), None, out=None, model=None, check=False)
            assert "It was not measured." in (unchecked / "README.md").read_text()
        assert attempt(world, settings).finished.gaps["model"].fault() is None


def test_a_small_gap_that_rounding_does_not_explain_is_a_warning(runs, tmp_path, monkeypatch):
    break_exports(monkeypatch, lambda folder: change_json(folder / "config.json", rms_norm_eps=1e-4))
    with notices() as said:
        exported(runs, tmp_path / "out", dtype="fp32")
    assert len(said) == 1 and "model is further from the trained model than rounding explains" in said[0]
    assert "than rounding explains" in (tmp_path / "out/README.md").read_text()


def test_updates_smaller_than_the_rounding_are_reported_with_a_way_out(runs):
    said = runs.attempt("gentle", lr=1e-6, eval_data=(), eval_share=0).notices
    assert any("--dtype fp32" in text for text in said)
    assert recorded(runs.folder / "gentle/model")["rows"] == "3 training rows"


def test_the_gap_of_qlora_is_reported_with_its_cause(runs):
    outcome = runs.attempt("nf4", lora_rank=4, quantize="nf4")
    gap = outcome.finished.gaps["adapter"]
    assert gap.gap > 0.01 and gap.unquantized_gap < 1e-5
    assert sum("trained on 4-bit ones" in text for text in outcome.notices) == 2


def test_a_reward_model_on_two_ranks_is_measured_by_its_scores(tmp_path, ranks):
    source = save_source(tmp_path / "source", "gemma3", torch.bfloat16)  # bf16 rounds its embedding's scale
    gaps = Runs(tmp_path, ranks, "reward", pairs).attempt("run", 2, model=source, lora_rank=4, steps=2).finished.gaps
    assert gaps["adapter"].gap < 1e-5 < gaps["model"].gap < gaps["model"].training / 10
    assert gaps["model"].quantity == "score"


def test_a_run_that_kept_no_sample_is_measured_on_a_fixed_text(runs, tmp_path):
    shutil.copytree(runs.folder / "lora", tmp_path / "old")
    (tmp_path / "old/export_sample.json").unlink()
    found = recorded(export(str(tmp_path / "old"), None, out=None, model=None)[1])
    assert found["rows"] == "a fixed text" and 0 < found["gap"] < found["training"] / 10


def test_a_template_with_a_date_and_arguments_is_held_against_the_runs_own(runs):
    template = "{{ strftime_now('%Y %f') }}{{ mood }}" + TEMPLATE  # only a frozen date has the same microseconds twice
    outcome = runs.attempt("dated", chat_template=template, template_args={"mood": "calm"}, steps=1)
    assert outcome.error is None and "model" in outcome.finished.gaps


def test_an_export_that_cant_be_measured_says_so(runs, tmp_path, monkeypatch):
    def run_out(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(measurement.Loader, "load", run_out)
    with notices() as said:
        folder = exported(runs, tmp_path / "out")
    assert "could not be measured" in said[0] and not (folder / "export_gap.json").exists()


def test_the_limits_on_a_gap():
    figures = {"gap": 0.02, "largest": 0.1, "rounding": 0.01, "training": 1.0, "from_untrained": 1.0}
    sound = Gap(quantity="score", rows="1 row", tokens=9, dtype="bf16", unquantized_gap=None, **figures)
    assert (sound.fault(), sound.warnings()) == (None, [])
    assert replace(sound, gap=0.04).warnings() and not replace(sound, gap=0.04).fault()
    assert replace(sound, gap=0.07).fault()
    assert (
        replace(sound, gap=0.5, unquantized_gap=0.07).fault() and not replace(sound, gap=0.5, unquantized_gap=0).fault()
    )

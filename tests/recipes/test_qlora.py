"""Runs on 4-bit weights and on bases that are stored quantized, with their exports."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from instep.errors import InputError, StoppedError
from instep.testing.faults import Fault
from instep.workflows.evaluate import evaluate
from instep.workflows.export import export
from tests.agreement import assert_same_run
from tests.quantized import in_bitsandbytes, in_fp8, in_mxfp4, save_wide, store
from tests.recipes.export.kit import follow_card, held_out_loss
from tests.recipes.runs import Runs

pytest.importorskip("bitsandbytes")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, ranks):
    runs = Runs(tmp_path_factory.mktemp("qlora"), ranks)
    runs.settings |= {"lora_rank": 4, "lr": 0.02, "steps": 3, "warmup": 0}
    return runs


@pytest.fixture(scope="module")
def mixture(runs):
    """The settings of the finished run "mixture"."""
    model = save_wide(runs.folder / "qwen3_moe", "qwen3_moe")
    settings = {"model": model, "quantize": "nf4", "double_quant": True, "merge_into": "quantized"}
    runs.finish("mixture", **settings)
    return settings


def final_loss(runs, name):
    return pytest.approx(runs.metrics(name)[-1]["eval_loss"], rel=1e-5)


def evaluated(world, run):
    return evaluate(str(run), world, precision="fp32")["eval_loss"]


def test_a_qlora_run_agrees_across_strategies_and_resumes(runs, mixture):
    stopped = runs.attempt("moved", 2, [Fault("sigterm", step=2)], strategy="shard", **mixture).error
    assert isinstance(stopped, StoppedError)
    assert_same_run(runs.finish("moved", merge=False, **mixture), runs.metrics("mixture"))
    runs.refused("mixture", "--double-quant was", **mixture | {"double_quant": False})
    runs.refused("mixture", "--quantize-experts was", quantize_experts=False, **mixture)


def test_merged_into_its_4_bit_weights_the_export_is_the_run(runs, mixture):
    run = runs.folder / "mixture"
    assert held_out_loss(*follow_card(run / "model")) == final_loss(runs, "mixture")
    gap = json.loads((run / "model/export_gap.json").read_text())
    assert gap["gap"] < 1e-4 and gap["unquantized_gap"] is None
    _, original = export(str(run), None, out=None, model=None, merge_into="original")
    assert json.loads((original / "export_gap.json").read_text())["gap"] > 0.01
    assert "transformers can't make" in (run / "adapter/README.md").read_text()


def test_eval_runs_a_qlora_run_on_its_4_bit_weights(runs, mixture):
    assert runs.ranks(1).run(evaluated, runs.folder / "mixture") == [final_loss(runs, "mixture")]


def test_a_run_from_before_4_bit_experts_resumes_without_them(runs, mixture):
    settings = {"model": mixture["model"], "quantize": "nf4", "merge": False}
    expected = runs.finish("plain experts", quantize_experts=False, **settings)
    assert expected[0]["loss"] != pytest.approx(runs.metrics("mixture")[0]["loss"], rel=1e-4)
    runs.attempt("earlier", faults=[Fault("sigterm", step=2)], quantize_experts=False, **settings)
    assert runs.steps("earlier") in ([1], [2])
    path = runs.folder / "earlier/config.yaml"
    new = ("quantize_experts:", "double_quant:", "merge_into:")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith(new)))
    assert "quantize_experts" not in yaml.safe_load(path.read_text())
    assert_same_run(runs.finish("earlier", **settings), expected)


def in_fp8_blocks():
    return in_fp8(32, 32, "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 32]})


@pytest.mark.parametrize(
    ("family", "form", "changes"),
    [
        ("llama", in_bitsandbytes, {}),
        ("llama", in_fp8_blocks, {}),
        ("gpt_oss", in_mxfp4, {"lora_rank": None, "lr": 0.003}),
    ],
)
def test_a_run_on_a_quantized_base_is_that_on_the_plain_one(runs, tmp_path, family, form, changes):
    stored, decoded = store(save_wide(tmp_path / "plain", family), tmp_path, *form())
    name, run = form.__name__, runs.folder / form.__name__
    outcome = runs.attempt(name, model=stored, **changes)
    assert_same_run(runs.metrics(name), runs.finish(f"{name}-plain", model=decoded, **changes))
    assert any("are dequantized" in text for text in outcome.notices) == (form is not in_bitsandbytes)
    assert all(gap.gap < 1e-4 for gap in outcome.finished.gaps.values()) and outcome.finished.gaps

    assert "quantization_config" not in (run / "model/config.json").read_text()
    exported, plain = (load_file(f"{folder}/model.safetensors") for folder in (run / "model", decoded))
    assert {key: each.dtype for key, each in exported.items()} == dict.fromkeys(plain, torch.float32)
    assert held_out_loss(*follow_card(run / "model")) == final_loss(runs, name)
    assert "weights are dequantized" in (run / "model/README.md").read_text()
    if not changes:  # bitsandbytes may compute in bf16
        assert held_out_loss(*follow_card(run / "adapter")) == pytest.approx(final_loss(runs, name).expected, abs=5e-3)
        shutil.rmtree(run / "model")
        assert runs.ranks(1).run(evaluated, run) == [final_loss(runs, name)]


@pytest.mark.parametrize("changes", [{"double_quant": True}, {"quantize_experts": True}, {"merge_into": "quantized"}])
def test_the_settings_of_qlora_are_refused_without_it(runs, changes):
    runs.refused("refused", "works only with QLoRA", **changes)


def test_only_a_qlora_run_is_merged_into_4_bit_weights(runs):
    runs.finish("lora", steps=1, merge=False)
    with pytest.raises(InputError, match="had no 4-bit weights"):
        export(str(runs.folder / "lora"), None, out=None, model=None, merge_into="quantized")

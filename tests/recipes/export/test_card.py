"""A model card's code gives the run's numbers, and the card shows users' text as it was typed."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import transformers
import yaml

from instep.recipes.export.loader import Loader
from instep.recipes.export.model_card import write_model_card
from instep.training.run.folder import RunFolder
from tests.recipes.export.kit import follow_card, held_out_loss, held_out_pair_loss, python_blocks, save_source
from tests.recipes.runs import Runs
from tests.tiny import pairs, tiny_tokenizer, write_rows

MANUAL = Path(__file__).parents[3] / "docs/exports.md"
LORA = {"lora_rank": 4, "lr": 0.02, "steps": 2, "warmup": 0}


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("qwen3_5", ()),
        pytest.param("llama4", (), marks=pytest.mark.sweep),
        pytest.param("mistral3", (), marks=pytest.mark.sweep),
        ("llava", ("sun",)),
        ("gemma2", ("sun",)),
    ],
)
def test_the_snippets_of_a_language_model_give_the_runs_loss(runs, family, tokens):
    lines = runs.finish("runs/lora", model=save_source(runs.folder / "source", family), add_tokens=tokens, **LORA)
    expected = pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    assert abs(lines[0]["eval_start_loss"] - lines[-1]["eval_loss"]) > 0.01
    for part in ("adapter", "model"):
        assert held_out_loss(*follow_card(runs.folder / "runs/lora" / part)) == expected
    if not tokens:
        names = {}
        with chdir(runs.folder):
            exec(python_blocks(MANUAL)[0], names)
        assert held_out_loss(names["model"], tiny_tokenizer()) == expected
    if family in ("qwen3_5", "llama4"):  # this class has only the language model, under other names
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.AutoPeftModelForCausalLM.from_pretrained(runs.folder / "runs/lora/adapter")


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        pytest.param("mistral3", marks=pytest.mark.sweep),
        "mamba",
        "llama4",
        pytest.param("llama4 text", marks=pytest.mark.sweep),
    ],
)
def test_the_snippets_of_a_reward_model_give_the_runs_loss(tmp_path, ranks, family):
    """transformers has a class only for the first, and gives its tokenizer a pad token that the model lacks."""
    runs = Runs(tmp_path, ranks, "reward", pairs)
    lines = runs.finish("run", model=save_source(tmp_path / "source", family), **LORA)
    assert abs(lines[0]["eval_start_loss"] - lines[-1]["eval_loss"]) > 1e-3
    for part in ("adapter", "model"):
        found = held_out_pair_loss(*follow_card(tmp_path / "run" / part))
        assert found == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


def test_the_card_of_a_qlora_adapter_also_loads_it_on_4_bit_weights(runs):
    lines = runs.finish("run", model=save_source(runs.folder / "source", "wide llama"), quantize="nf4", **LORA)
    unquantized, quantized = (held_out_loss(*follow_card(runs.folder / "run/adapter", block)) for block in (0, 1))
    assert quantized == pytest.approx(lines[-1]["eval_loss"], abs=5e-3)  # bitsandbytes may compute in bf16
    assert unquantized != pytest.approx(lines[-1]["eval_loss"], abs=1e-2)


def test_the_card_seeds_an_adapter_whose_base_peft_changes_at_random(runs):
    base = transformers.AutoModelForCausalLM.from_pretrained(runs.settings["model"])
    config = peft.LoraConfig(r=4, init_lora_weights="pissa_niter_4", task_type="CAUSAL_LM")
    peft.get_peft_model(base, config).save_pretrained(runs.folder / "pissa")
    lines = runs.finish("run", model=str(runs.folder / "pissa"), steps=1)
    assert held_out_loss(*follow_card(runs.folder / "run/adapter")) == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


def test_users_text_is_shown_whole_and_stays_text(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "grpo")
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n} + 1?"} for n in range(4)])
    pattern, system = r"regex:<answer>\d+</answer>", "It's café\n```\n<script>\u202e\U0001f600"
    runs.settings |= {"data": prompts, "eval_data": prompts, "steps": 1, "max_new_tokens": 2, "group_size": 2}
    runs.attempt("run", reward=(pattern,), system_prompt=system, batch_size=4)
    record = RunFolder(tmp_path / "run").require_record()
    rewards = [pattern, "regex:a/b", "someone/reward-model", f"{tmp_path}/mine.py:score"]
    rewards += ["judge:https://judge.example/team/v1", f"judge:{tmp_path}/stern.yaml"]
    record = replace(record, settings={**record.settings, "reward": rewards})
    shutil.copytree(runs.settings["model"], tmp_path / "export")
    write_model_card(tmp_path / "export", record, [], 1, Loader(transformers.AutoModelForCausalLM, {}), None)

    card = (tmp_path / "export/README.md").read_text()
    assert pattern in card and "café" in card and "\u202e" not in card and str(tmp_path) not in card
    assert sum(line.startswith("```") for line in card.splitlines()) == 4
    settings = yaml.safe_load(card.split("```yaml\n")[1].split("\n```")[0])
    assert settings["reward"] == [*rewards[:3], "mine.py:score", "judge:URL", "judge:stern.yaml"]
    assert (settings["system_prompt"], settings["data"]) == (system, ["prompts.jsonl"])
    follow_card(tmp_path / "export")

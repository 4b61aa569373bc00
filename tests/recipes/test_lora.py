"""Runs that train adapters, and what they export."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from instep.errors import InputError, StoppedError
from instep.lm.building import ModelSpec, build_model
from instep.model_source import find_model
from instep.testing.faults import Fault
from instep.workflows.export import export
from tests.adapters import assert_same_model, base_model, loaded_by_peft, logits, save_adapter
from tests.agreement import assert_same_run
from tests.hearing import notices
from tests.recipes.runs import Runs
from tests.tiny import VOCABULARY, conversations, gemma4_config, pairs, save_tiny_model, tiny_tokenizer

SHORT = {"steps": 3, "lr": 0.02, "warmup": 0}
GROWN = {"vocabulary": VOCABULARY + 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, ranks):
    """With one finished run, "first", which adds a token."""
    runs = Runs(tmp_path_factory.mktemp("lora"), ranks)
    runs.settings |= {"lora_rank": 4, "add_tokens": ("sun",), "lr": 0.02, "steps": 6, "save_every": 2}
    runs.finish("first")
    return runs


def on_pairs(runs, tmp_path, command):
    later = Runs(tmp_path, runs.ranks, command, pairs)
    later.settings |= {"model": str(runs.folder / "first"), **SHORT}
    return later


def held_out_loss(model):
    """Of the replies and their end tokens, with the added token."""
    tokenizer, total, count = tiny_tokenizer(), 0, 0
    tokenizer.add_tokens(["sun"])
    for row in conversations(29, seed=1)[22:]:
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                text = tokenizer.apply_chat_template(row["messages"][:turn], add_generation_prompt=True, tokenize=False)
                prompt, reply = tokenizer.encode(text), tokenizer.encode(message["content"] + "<|end|>")
                log_probs = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
                total, count = total - log_probs[range(len(reply)), reply].sum().item(), count + len(reply)
    return total / count


def test_the_merged_model_is_base_plus_adapter_and_is_what_trained(runs):
    run, base = runs.folder / "first", runs.settings["model"]
    merged = base_model(run / "model")
    assert_same_model(merged, loaded_by_peft(run / "adapter", base, **GROWN))
    assert held_out_loss(merged) == pytest.approx(runs.metrics("first")[-1]["eval_loss"], rel=1e-5)
    assert held_out_loss(merged) < runs.metrics("first")[0]["loss"] - 0.5
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert torch.equal(merged.lm_head.weight[:VOCABULARY], base_model(base).lm_head.weight)

    saved = load_file(run / "checkpoints/step-000006/model.weights.safetensors")
    assert all(".lora_" in name or name.endswith(".row_changes") for name in saved)
    assert saved["weights/model.embed_tokens.row_changes"].abs().min() > 0


def test_a_run_agrees_across_processes_devices_and_resumes(runs):
    for step, size, device in [(2, 3, "cpu"), (4, 1, "sim")]:
        stopped = runs.attempt("moved", size, [Fault("sigterm", step=step)], device).error
        assert isinstance(stopped, StoppedError)
    assert_same_run(runs.finish("moved", 2), runs.metrics("first"))


def test_dpo_continues_the_adapter_from_a_loss_of_ln_2(runs, tmp_path):
    later, base = on_pairs(runs, tmp_path, "dpo"), runs.settings["model"]
    losses = [line["loss"] for line in later.finish("dpo")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert abs(losses[1] - math.log(2)) > 1e-3
    adapter, final = tmp_path / "dpo/adapter", base_model(tmp_path / "dpo/model")
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == base
    assert_same_model(final, loaded_by_peft(adapter, base, **GROWN))
    assert not torch.allclose(logits(final), logits(base_model(runs.folder / "first/model")), atol=0.01)


def test_a_reward_model_continues_the_adapter_and_carries_its_head_in_it(runs, tmp_path):
    on_pairs(runs, tmp_path, "reward").finish("reward")
    expected = loaded_by_peft(tmp_path / "reward/adapter", runs.settings["model"], scorer=True, **GROWN)
    assert_same_model(base_model(tmp_path / "reward/model", scorer=True), expected)
    trained = load_file(tmp_path / "reward/checkpoints/step-000003/model.weights.safetensors")["weights/score.weight"]
    assert torch.equal(expected.score.weight, trained)


def test_a_lora_rank_of_0_trains_all_weights_of_the_merged_model(runs):
    lines = runs.finish("whole", model=str(runs.folder / "first"), lora_rank=0, steps=1)
    assert lines[0]["eval_start_loss"] == pytest.approx(runs.metrics("first")[-1]["eval_loss"], rel=1e-5)
    assert not (runs.folder / "whole/adapter").exists()
    assert "weights/model.norm.weight" in load_file(
        runs.folder / "whole/checkpoints/step-000001/model.weights.safetensors"
    )


def test_a_run_that_merges_nothing_is_a_model_all_the_same(runs):
    run = runs.folder / "unmerged"
    assert runs.attempt("unmerged", merge=False, quantize="nf4", steps=1).finished.model == run / "adapter"
    assert not (run / "model").exists()
    assert find_model(str(run)).trained_in_4_bits

    _, alone = export(str(run), None, out=str(runs.folder / "alone"), model=None, merge=False)
    _, both = export(str(run), None, out=None, model=None)
    for adapter in (alone, both / "adapter"):
        assert_same_model(base_model(both), loaded_by_peft(adapter, runs.settings["model"], **GROWN))


def test_an_adapter_follows_its_base_and_notices_another(runs, tmp_path):
    for name in ("tiny", "first"):
        shutil.copytree(runs.folder / name, tmp_path / name)
    config = tmp_path / "first/adapter/adapter_config.json"
    config.write_text(config.read_text().replace(str(runs.folder), "/where/it/was"))
    assert find_model(str(tmp_path / "first")).base.location == str(tmp_path / "tiny")

    save_tiny_model(tmp_path / "tiny", seed=1)
    with pytest.raises(InputError, match="has changed since the adapter"):
        find_model(str(tmp_path / "first/adapter"))
    with notices() as said:
        assert find_model(str(tmp_path / "first")).location == str(tmp_path / "first/model")
    assert "Using the merged model" in said[0]


def test_the_rows_of_template_tokens_train_only_if_they_are_new_to_the_model(runs, tmp_path):
    def trained(name, model=runs.settings["model"], **changes):
        runs.finish(name, model=model, add_tokens=(), steps=1, **changes)
        config = json.loads((runs.folder / name / "adapter/adapter_config.json").read_text())
        return config["trainable_token_indices"]

    assert trained("known") is None
    template = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|spare1|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    assert trained("other template", chat_template=template + prompt) == {"model.embed_tokens": [2]}

    path = f"{save_tiny_model(tmp_path, 'qwen3')}/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.embed_tokens.weight"][1] = 0
    tensors["lm_head.weight"][0] = tensors["lm_head.weight"][3]
    save_file(tensors, path, {"format": "pt"})
    assert trained("never updated", str(tmp_path)) == {"model.embed_tokens": [0, 1], "lm_head": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora_targets": ("q_proj", "vproj")}, "no layer of this model is named vproj. Did you mean v_proj"),
        ({"lora_rank": None, "quantize": "nf4"}, "--quantize works only with LoRA"),
        ({"lora_rank": None, "merge": False}, "--no-merge works only with LoRA"),
        ({"model": "first", "lora_rank": 8}, "an adapter with --lora-rank 4, which can't change"),
        ({"model": "first", "lora_targets": ("q_proj",)}, "an adapter with --lora-targets down_proj"),
    ],
)
def test_settings_that_cant_work_are_refused_before_anything_is_written(runs, changes, words):
    runs.refused("refused", words, **changes | ({"model": str(runs.folder / "first")} if "model" in changes else {}))


def test_lora_settings_define_the_run(runs):
    runs.refused("first", "--lora-alpha was 8.0 and is now 4.0", lora_alpha=4)


def assert_exports_are_the_run(runs, name, base):
    run, trained = runs.folder / name, runs.metrics(name)[-1]["eval_loss"]
    assert trained < runs.metrics(name)[0]["eval_start_loss"] - 0.05
    assert held_out_loss(base_model(run / "model")) == pytest.approx(trained, rel=1e-5)
    if (run / "adapter").exists():
        assert held_out_loss(build_model(ModelSpec(find_model(str(run)), seed=7))) == pytest.approx(trained, rel=1e-5)
    if base:
        assert held_out_loss(loaded_by_peft(run / "adapter", base, **GROWN)) == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "targets", "layout"),
    [
        ("llama", "embed_tokens", {}),
        ("llama", "embed_tokens lm_head q_proj", {"size": 2, "strategy": "shard"}),
        ("qwen3", "embed_tokens v_proj", {"size": 2}),
        ("gemma2", "embed_tokens", {}),
    ],
)
def test_an_adapter_on_the_embedding_trains_and_is_exported(runs, tmp_path, architecture, targets, layout):
    base, name = save_tiny_model(tmp_path, architecture), tmp_path.name
    runs.finish(name, model=base, lora_targets=targets, **layout)
    assert_exports_are_the_run(runs, name, base)


def test_an_adapter_on_the_embedding_trains_on_in_bf16_and_is_sampled_from(runs, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", runs.settings["model"], {"target_modules": ["embed_tokens"]})
    later = Runs(tmp_path, runs.ranks, "ppo")
    later.settings |= {"model": adapter, "reward": ("regex:[a-m]",), "max_new_tokens": 4, "batch_size": 4, "steps": 2}
    assert all(math.isfinite(line["loss"]) for line in later.finish("run", precision="bf16"))
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in (adapter, tmp_path / "run/adapter"))
    key = "base_model.model.model.embed_tokens.lora_embedding_A"
    assert not torch.equal(before[key], after[key])


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_token_is_added_to_per_layer_embeddings_repeatably(runs, tmp_path, lora_rank):
    base, names = save_tiny_model(tmp_path, config=gemma4_config()), [f"gemma4-{lora_rank}-{n}" for n in (1, 2)]
    for name in names:
        torch.seed()
        runs.finish(name, model=base, lora_rank=lora_rank, **SHORT)
    runs.assert_identical(*names)
    assert_exports_are_the_run(runs, names[0], base if lora_rank else None)


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_an_lm_head_that_the_config_calls_tied_is_kept(runs, tmp_path, lora_rank):
    honest = save_tiny_model(tmp_path / "honest", "qwen3")
    config = shutil.copytree(honest, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    names = [f"{kind}-{lora_rank}" for kind in ("untied", "called-tied", "no-tokens")]
    runs.finish(names[0], model=honest, lora_rank=lora_rank, **SHORT)
    outcome = runs.attempt(names[1], model=str(config.parent), lora_rank=lora_rank, **SHORT)
    assert any("has an LM head of its own" in text for text in outcome.notices)
    runs.assert_identical(*names[:2])
    assert_exports_are_the_run(runs, names[1], None)

    runs.finish(names[2], model=str(config.parent), lora_rank=lora_rank, add_tokens=(), steps=1)
    for name in names[1:]:
        assert json.loads((runs.folder / name / "model/config.json").read_text())["tie_word_embeddings"] is False


def test_a_run_adds_tokens_to_an_earlier_runs_adapter(runs):
    lines = runs.finish("more-tokens", model=str(runs.folder / "first"), add_tokens=("never-seen",), **SHORT)
    # The new token takes a little of every prediction.
    assert lines[0]["eval_start_loss"] == pytest.approx(runs.metrics("first")[-1]["eval_loss"], abs=0.01)
    merged = base_model(runs.folder / "more-tokens/model")
    assert merged.config.vocab_size == VOCABULARY + 2
    assert held_out_loss(merged) == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)

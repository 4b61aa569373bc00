"""Runs of `sft`: against a plain loop, their exports, and under faults and bad input."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from safetensors.torch import load_file

from instep import batches
from instep.lm.hf.loading import load_model
from instep.model_source import find_model
from instep.testing.faults import Fault
from tests.agreement import assert_same_run
from tests.tiny import ARCHITECTURES, VOCABULARY, conversations, save_tiny_model, tiny_model, tiny_tokenizer, write_rows


def by_hand(row):
    """The tokens of a conversation under the tiny template, and their loss mask."""
    tokenizer = tiny_tokenizer()
    ids, loss_mask = [], []
    for turn in row["messages"]:
        pieces = (f"<|start|>{turn['role']}\n", f"{turn['content']}<|end|>", "\n")
        for piece, counts in zip(pieces, (False, turn["role"] == "assistant", False), strict=True):
            tokens = tokenizer.encode(piece)
            ids += tokens
            loss_mask += [counts] * len(tokens)
    return torch.tensor(ids), torch.tensor(loss_mask)


def mean_loss(model, rows):
    losses = [F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[on[1:]] for ids, on in rows]
    return torch.cat(losses).mean()


def test_a_run_equals_a_plain_loop_on_every_layout(runs):
    model, rows = tiny_model(), [by_hand(row) for row in conversations(22)]
    held_out = [by_hand(row) for row in conversations(29, seed=1)[22:]]
    optimizer, expected = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0), []
    before = mean_loss(model, held_out).item()
    for lr_factor, batch in zip([1, 1, 0.853553, 0.5, 0.146447], batches(rows, 5, seed=0), strict=True):
        optimizer.param_groups[0]["lr"] = 0.003 * lr_factor
        optimizer.zero_grad()
        loss = mean_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        counts = {"tokens": sum(len(ids) for ids, _ in batch), "trained_tokens": sum(int(on.sum()) for _, on in batch)}
        expected.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "lr": 0.003 * lr_factor, "retries": 0, **counts}
        )
    after = mean_loss(model, held_out).item()

    for size, micro_tokens in [(1, 300), (1, 60), (2, 300), (3, 60)]:
        lines = runs.finish(f"{size}-{micro_tokens}", size, steps=None, micro_tokens=micro_tokens)
        assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
        for line, reference in zip(lines, expected, strict=True):
            assert {key: line[key] for key in reference} == pytest.approx(reference, rel=1e-4)
        assert lines[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
        assert ["eval_loss" in line for line in lines] == [False, False, False, True, True]
        assert (lines[0]["eval_start_loss"], lines[-1]["eval_loss"]) == pytest.approx((before, after), rel=1e-4)
        assert lines[-1]["eval_perplexity"] == pytest.approx(math.exp(after), rel=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_export_is_the_trained_model_with_the_sources_architecture_names_and_dtype(runs, architecture):
    source = runs.folder / "source"
    save_tiny_model(source, architecture, dtype=torch.bfloat16)
    lines = runs.finish("run", model=source, steps=2, lr=0.02, weight_decay=0.1)
    export = runs.folder / "run" / "model"
    before, after = (load_file(folder / "model.safetensors") for folder in (source, export))
    assert {k: (v.shape, v.dtype) for k, v in after.items()} == {k: (v.shape, v.dtype) for k, v in before.items()}
    assert len({path.stat().st_mode for path in export.iterdir()}) == 1
    configs = [json.loads((folder / "config.json").read_text()) for folder in (source, export)]
    for part in ("text_config", "vision_config"):
        assert configs[1].get(part, {}).pop("dtype", "bfloat16") == "bfloat16"
    assert configs[0] == configs[1]
    towers = [name for name in before if "vision" in name or "projector" in name]
    assert bool(towers) == (architecture == "gemma3")
    assert all(torch.equal(before[name], after[name]) for name in towers)

    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, attn_implementation="eager")
    held_out = [by_hand(row) for row in conversations(29, seed=1)[22:]]
    assert mean_loss(model, held_out).item() == pytest.approx(lines[-1]["eval_loss"], abs=0.01)
    assert lines[0]["eval_start_loss"] - lines[-1]["eval_loss"] > 0.05


def test_a_multimodal_model_with_a_text_only_class_is_still_exported_whole(runs):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=ARCHITECTURES["qwen3_5"]().to_dict(), vision_config=vision)
    source = runs.folder / "source"
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    runs.finish("run", model=source, steps=1)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, runs.folder / "run" / "model"))
    assert before.keys() == after.keys()
    assert {"visual" in name for name in before if not torch.equal(before[name], after[name])} == {False}
    assert (runs.folder / "run" / "model" / "preprocessor_config.json").exists()


@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("qwen3", False), ("gemma3", True)])
def test_new_tokens_grow_the_embeddings_and_reach_the_export(runs, architecture, tied):
    base = save_tiny_model(runs.folder / "base", architecture, template=None)
    settings = {"model": base, "add_tokens": ("green", "<tool>"), "eos_token": "<|stop|>", "steps": 3}
    assert_same_run(runs.finish("two", 2, **settings), runs.finish("one", 1, **settings))

    export = runs.folder / "two" / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert len(embeddings) == len(head) == len(tokenizer) == VOCABULARY + 3
    assert (embeddings is head) == tied
    assert tokenizer.encode("green<tool><|stop|>") == [260, 261, 262] and tokenizer.eos_token == "<|stop|>"
    assert 262 in torch.tensor(model.generation_config.eos_token_id).flatten()
    assert tokenizer.apply_chat_template(conversations(2)[1]["messages"], tokenize=False).rstrip().endswith("<|stop|>")


def test_the_record_holds_everything_resolved(runs):
    runs.finish("run", lr=None, steps=None, precision="auto")
    record = yaml.safe_load((runs.folder / "run" / "config.yaml").read_text())
    assert (record["lr"], record["epochs"], record["max_length"], record["resolved"]["steps"]) == (0.00094, 1, 512, 5)
    assert record["resolved"]["precision"] in ("fp32", "bf16")
    assert record["resolved"]["versions"]["transformers"] == transformers.__version__


def test_a_run_folder_serves_as_a_model(runs):
    first = runs.finish("first")
    second = runs.finish("second", model=runs.folder / "first", steps=1)
    assert second[0]["eval_start_loss"] == pytest.approx(first[-1]["eval_loss"], rel=1e-5)


def test_dropout_is_off_with_a_notice(runs):
    outcome = runs.attempt("run", model=save_tiny_model(runs.folder / "gpt2", "gpt2"), steps=1)
    assert any("attn_pdrop" in text and "stay off" in text for text in outcome.notices)


@pytest.mark.parametrize("phase", ["forward", "backward", "accumulate"])
def test_out_of_memory_on_one_rank_is_only_a_retry_whose_size_a_resume_reuses(runs, phase):
    oom = Fault("oom", rank=1, step=3, phase=phase)
    runs.attempt("run", 2, [oom, Fault("sigterm", rank=0, step=6)], micro_tokens=900)
    found = json.loads((runs.folder / "run" / "status.json").read_text())["memory_plans"]
    lines = runs.finish("run", 2, micro_tokens=900)
    assert_same_run(lines, runs.finish("calm", 2))
    assert [line["retries"] for line in lines] == [0, 0, 1, 0, 0, 0, 0, 0]
    assert [plans["model"]["step_cost"] < 900 for plans in found] == [False, True]
    assert json.loads((runs.folder / "run" / "status.json").read_text())["memory_plans"] == found


def test_out_of_memory_in_evaluation_is_only_a_retry(runs):
    lines = runs.finish("run", 2, [Fault("oom", rank=1, step=4, phase="map")])
    assert_same_run(lines, runs.finish("calm", 2))
    assert [line["retries"] for line in lines] == [0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("save_every", [0, 2])
def test_out_of_memory_inside_the_update_goes_back_to_the_checkpoint_with_smaller_micro_batches(runs, save_every):
    outcome = runs.attempt("run", 2, [Fault("oom", rank=1, step=6, phase="update")], save_every=save_every)
    said = " ".join(outcome.notices)
    assert outcome.error is None and "with smaller micro-batches" in said
    assert ("It trains again from step 1." in said) == (save_every == 0)
    assert_same_run(runs.metrics("run"), runs.finish("calm", 2))
    plans = json.loads((runs.folder / "run" / "status.json").read_text())["memory_plans"]
    assert [own["model"]["step_cost"] for own in plans] == [150, 150]


def test_a_row_that_never_fits_stops_all_ranks_by_its_line_and_keeps_what_was_trained(runs):
    error = runs.attempt("run", 2, [Fault("oom", rank=1, step=3, times=99)]).error
    assert error.exit_status == 2
    line = int(str(error).partition("train.jsonl, line ")[2].partition(":")[0])
    assert f"row of {len(by_hand(conversations(22)[line - 1])[0])} tokens" in str(error)
    assert "--max-length" in str(error) and runs.steps("run") == [2]


def test_a_non_finite_step_is_skipped_counted_and_still_valid_json(runs):
    runs.finish("run", 2, [Fault("nan", rank=1, step=2, phase="accumulate")])
    text = (runs.folder / "run" / "metrics.jsonl").read_text()
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert [(line["skipped"], line["grad_norm"] is None) for line in lines[:3]] == [(0, False), (1, True), (0, False)]


def test_bad_input_is_refused_on_all_ranks_and_leaves_no_trace(runs):
    folder = runs.folder
    (folder / "occupied").mkdir()
    (folder / "occupied" / "config.yaml").write_text("thesis: draft\n")
    (folder / "broken.jsonl").write_text(json.dumps(conversations(1)[0]) + '\n{"messages": [\n')
    silent = write_rows(folder / "silent.jsonl", [{"prompt": "Hello", "completion": ""}])
    # The weights are damaged, so an error about anything else shows that they were never read.
    (folder / "tiny" / "model.safetensors").write_bytes(b"damaged")
    runs.refused("new/run", "nowhere.jsonl", 2, data=folder / "nowhere.jsonl")
    runs.refused("run", "no model folder", 2, model=folder / "tny")
    runs.refused("run", "broken.jsonl, line 2", 2, data=folder / "broken.jsonl")
    runs.refused("run", "Nothing to train on", 2, data=silent)
    runs.refused("occupied", "something other than an instep run", 2)
    runs.refused("occupied", "something other than an instep run", 2, start_over=True)
    runs.refused("train.jsonl", "is a file", 2)
    runs.refused("train.jsonl/run", "Can't write to --out", 2)
    runs.refused("run", "takes eval_loss or eval_perplexity", 2, keep_best="accuracy")
    runs.refused("run", "needs something to evaluate on", 2, keep_best="loss", eval_data=())
    runs.refused("run", "Can't load the model", 2)


def test_pickled_weights_and_a_models_own_code_are_never_run(runs):
    model = runs.folder / "tiny"
    torch.save(tiny_model().state_dict(), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    runs.refused("run", "pickles, which instep never opens")
    (model / "own.py").write_text(f"open({str(runs.folder / 'ran')!r}, 'w')")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    runs.refused("run", "Can't load the model")


def test_a_model_without_its_lm_head_is_refused(runs):
    config = ARCHITECTURES["qwen3"]()
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(runs.folder / "tiny")
    runs.refused("run", "is a reward model")
    transformers.AutoModel.from_config(ARCHITECTURES["qwen3"]()).save_pretrained(runs.folder / "tiny")
    runs.refused("run", "lacks 1 weight .* lm_head.weight")


def test_no_kernel_is_fetched_from_the_hub(runs):
    model = runs.settings["model"]
    assert transformers.AutoModelForCausalLM.from_pretrained(model).use_kernels
    assert not load_model(find_model(model)).use_kernels

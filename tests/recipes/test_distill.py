"""Distillation against whole logits, and on every layout. INSTEP_TEST_ALL_LAYOUTS=1 tries more of them."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import instep
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import prepare
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.memory.layout import Layout
from instep.model_source import find_model
from instep.recipes.config import DistillConfig
from instep.recipes.distillation.distill import ALGORITHM
from instep.recipes.harness.algorithm import Setup
from instep.testing.faults import Fault
from instep.workflows.evaluate import evaluate
from instep.workflows.plan.config import plan_config_class
from instep.workflows.plan.run import plan
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.recipes.rendering import rendered
from tests.recipes.runs import Runs
from tests.recipes.strategies import SETTINGS, assert_agree, traced
from tests.tiny import ARCHITECTURES, TEMPLATE, VOCABULARY, conversations, save_tiny_model, tiny_model, write_rows

IS_SWEEP = bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS"))
ROWS = conversations(7)


def shape(architecture="llama", **changes):
    config = ARCHITECTURES[architecture]()
    for name, value in changes.items():
        setattr(config, name, value)
    return config


def one_step(world, config, plain):
    """A step on all rows, with chunks that are shorter than a micro-batch. The models in `plain` give whole logits."""
    source = find_model(config.model)
    tokenizer, spec = load_tokenizer(source, config), ModelSpec(source)
    setup = Setup(config, world, tokenizer, prepare(config, tokenizer, seed=0), spec, Layout())
    engine = setup.add_model(spec, lr=0.0).engine
    recipe = ALGORITHM.make(setup)
    for role, lm in zip(("student", "teacher"), setup.models, strict=True):
        lm.forward._chunk = 64
        if role in plain:
            lm.forward.fast_paths = replace(lm.forward.fast_paths, chunked_head=False)
    return recipe.step(list(range(len(ROWS)))), gradients(engine.parameters())


def whole_logits(model, shift=0):
    """The logits that predict each row's last reply, and its tokens."""
    rows = [rendered(row, "messages") for row in ROWS]
    logits = [model(ids[None]).logits[0, start - 1 - shift : -2 - shift] for ids, start in rows]
    return torch.cat(logits), torch.cat([ids[start:-1] for ids, start in rows])


def found_step(ranks, folder, student, teacher, plain=(), **options):
    config = DistillConfig(
        model=save_tiny_model(folder / "student", config=student),
        teacher=save_tiny_model(folder / "teacher", config=teacher, seed=1),
        data=write_rows(folder / "rows.jsonl", ROWS),
        out="unused",
        precision="fp32",
        max_grad_norm=0,
        micro_tokens=300,
        train_on="last",
        **options,
    )
    return ranks(1).run(one_step, config, plain)[0]


def with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.item(), gradients(model.named_parameters())


MIXED = {"reverse_kl": 0.3, "temperature": 2.0, "sft_weight": 0.5}
CASES = {
    "soft caps and a padded student": (shape("gemma2", vocab_size=VOCABULARY + 24), shape("granite"), (), MIXED),
    "a padded teacher's own logits": (shape(), shape("gemma2", vocab_size=VOCABULARY + 8), ("teacher",), {}),
    "the student's own logits": (shape(), shape("qwen3", hidden_size=48), ("student",), MIXED | {"reverse_kl": 1.0}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_agrees_with_whole_logits(ranks, tmp_path, case):
    *shapes, plain, options = CASES[case]
    metrics, found = found_step(ranks, tmp_path, *shapes, plain, **options)
    student, teacher = (tiny_model(config=config, seed=seed) for seed, config in enumerate(shapes))
    share, temperature = options.get("reverse_kl", 0), options.get("temperature", 1)

    def expected(shift):
        logits, targets = whole_logits(student)
        q, p = (
            torch.distributions.Categorical(logits=each[:, :VOCABULARY] / temperature)
            for each in (logits, whole_logits(teacher, shift)[0].detach())
        )
        terms = {"forward_kl": torch.distributions.kl_divergence(p, q).mean()}
        terms |= {"reverse_kl": torch.distributions.kl_divergence(q, p).mean()}
        terms |= {"cross_entropy": F.cross_entropy(logits, targets)}
        loss = temperature**2 * ((1 - share) * terms["forward_kl"] + share * terms["reverse_kl"])
        return terms, with_gradients(student, loss + options.get("sft_weight", 0) * terms["cross_entropy"])

    terms, step = expected(0)
    assert_same_step((metrics["loss"], found), step)
    assert {name: metrics[name] for name in terms} == pytest.approx({k: v.item() for k, v in terms.items()}, rel=1e-5)
    assert gradient_error(found, expected(1)[1][1]) > 0.01


@pytest.mark.skipif(not IS_SWEEP, reason="TRL takes seconds to import")
@pytest.mark.parametrize("share", [0.0, 1.0])
def test_the_two_kls_are_the_ends_of_trls_generalised_jsd(ranks, tmp_path, share):
    jsd = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    metrics, found = found_step(ranks, tmp_path, shape(), shape(), reverse_kl=share, temperature=2.0)
    student = tiny_model()
    (logits, targets), (taught, _) = whole_logits(student), whole_logits(tiny_model(seed=1))
    loss = 2.0**2 * jsd(logits, taught.detach(), targets, beta=share, temperature=2.0)
    assert_same_step((metrics["loss"], found), with_gradients(student, loss))


@pytest.fixture
def runs(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "distill")
    teacher = save_tiny_model(tmp_path / "teacher", config=shape("qwen3", hidden_size=48), seed=1)
    runs.settings |= SETTINGS | {"teacher": teacher}
    return runs


LAYOUTS = {
    "a sharded teacher": {"size": 3, "teacher_strategy": "shard", "faults": [Fault("oom", 1, 1, "backward")]},
    "shard, with divided rows": {"size": 2, "strategy": "shard", "context_parallel": 2},
    "the simulated device": {"size": 1, "device": "sim"},
}
if IS_SWEEP:
    LAYOUTS |= {
        "two": {"size": 2},
        "shard": {"size": 3, "strategy": "shard"},
        "a whole teacher": {"size": 2, "strategy": "shard", "teacher_strategy": "replicate"},
        "offload": {"size": 2, "device": "sim", "strategy": "shard-optimizer", "offload": True},
    }
OWN_REPLIES = {"replies": "student", "max_new_tokens": 6, "reverse_kl": 1.0, "lora_rank": 2}


@pytest.mark.parametrize("options", [MIXED, *[OWN_REPLIES] * IS_SWEEP], ids=lambda each: each.get("replies", "data"))
def test_every_layout_gives_the_same_run(runs, options):
    runs.settings |= options
    expected = traced(runs, "alone", 1)
    for name, layout in LAYOUTS.items():
        assert_agree(traced(runs, name, **layout), expected)


def test_a_run_on_its_own_replies_resumes_and_is_evaluated_as_it_was(runs):
    prompts = [{"prompt": row["messages"][-2]["content"] + str(n)} for n, row in enumerate(conversations(8))]
    runs.settings |= OWN_REPLIES | {"data": write_rows(runs.folder / "prompts.jsonl", prompts), "steps": 3}
    runs.finish("resumed", steps=1)
    lines = runs.finish("resumed", 2, strategy="shard")
    for line, whole in zip(lines, runs.finish("whole"), strict=True):
        assert line["trained_tokens"] == whole["trained_tokens"] == 2 * line["reply_length"]
        assert line["loss"] == pytest.approx(whole["loss"], rel=1e-4) == line["reverse_kl"]
    out = runs.folder / "resumed"
    assert {json.loads(line)["step"] for line in (out / "samples.jsonl").read_text().splitlines()} == {1, 2, 3}
    [measured] = runs.ranks(1).run(lambda world: evaluate(str(out), world, precision="fp32"))
    assert measured["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-3)
    card = (out / "adapter/README.md").read_text()
    assert "trained by distillation" in card and "teacher: 'teacher'" in card

    save_tiny_model(runs.folder / "teacher", seed=2)
    runs.refused("resumed", "--teacher has other contents than before", steps=4)


def test_a_teacher_that_cannot_teach_this_student_is_refused(runs):
    runs.refused("run", "is the same model as --model", teacher=runs.settings["model"])
    runs.refused("run", r"differ in 1 token: '<new>' is missing in the teacher", add_tokens=["<new>"])
    file = Path(runs.settings["teacher"], "tokenizer.json")
    definition = json.loads(file.read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(definition))
    runs.refused("run", f"differ in 2 tokens: 'a' is id {ids['a']} in the teacher and id {ids['b']} in the student")


@pytest.mark.parametrize("options", [{}, pytest.param({"replies": "student"}, marks=pytest.mark.sweep)], ids=str)
def test_an_adapter_teaches_the_tokens_that_were_added_with_it(runs, options):
    runs.settings |= {"add_tokens": ["cat", "dog"], "steps": 1}
    own = {name: runs.settings[name] for name in ("data", "add_tokens", "steps", "precision")}
    out = runs.folder / "adapted"
    merged = instep.sft(model=runs.settings["teacher"], out=out, lora_rank=2, progress=False, **own).model
    runs.settings |= options | ({"max_new_tokens": 4} if options else {})
    (found,), (expected,) = runs.finish("a", teacher=str(out)), runs.finish("b", teacher=str(merged))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_another_template_in_the_teacher_is_reported(runs):
    teacher = save_tiny_model(runs.folder / "other", template="Note. " + TEMPLATE, seed=1)
    assert any("differs from its own" in text for text in runs.attempt("run", teacher=teacher, steps=1).notices)


@pytest.mark.parametrize(
    "options", [{"replies": "student", "sft_weight": 1}, {"max_new_tokens": 5}, {"reverse_kl": 2}, {"temperature": 0}]
)
def test_settings_that_cannot_apply_are_refused(options):
    with pytest.raises(InputError, match=list(options)[-1].replace("_", "-")):
        DistillConfig(model="a", teacher="b", data="c", out="d", **options)


def test_the_plan_holds_the_teacher_in_its_own_layout(runs):
    def planned(**changes):
        models = {name: runs.settings[name] for name in ("model", "teacher")}
        return plan("distill", plan_config_class("distill")(**models, devices=4, device_memory="8GB", **changes))

    whole, sharded = planned(), planned(teacher_strategy="shard", replies="student")
    size = 2 * whole.needs[1].whole.frozen
    assert whole.taken.estimate.weights - sharded.taken.estimate.weights == pytest.approx(size * 3 / 4)
    assert whole.kv_cache is None and sharded.kv_cache is not None

"""KTO against a plain loop over the unmodified model, and on every layout. INSTEP_TEST_ALL_LAYOUTS=1 tries more."""

import os

import pytest
import torch

from instep.data.chat.render import prompt_hash
from instep.errors import InputError
from instep.recipes.config import KtoConfig
from instep.recipes.preference.kto import ALGORITHM
from instep.workflows.evaluate import evaluate
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.recipes.rendering import rendered
from tests.recipes.runs import Runs
from tests.recipes.strategies import SETTINGS, assert_agree, traced
from tests.recipes.test_pair_losses import one_step
from tests.tiny import TEMPLATE, conversations, save_tiny_model, tiny_model, tiny_tokenizer, write_rows

IS_SWEEP = bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS"))


def feedback(count, seed=0):
    return [row | {"label": number % 5 < 3} for number, row in enumerate(conversations(count, seed))]


def log_prob(model, asking, replying):
    """Of one row's last reply, after another's prompt."""
    (prompt, end), (reply, start) = rendered(asking, "messages"), rendered(replying, "messages")
    ids = torch.cat([prompt[:end], reply[start:-1]])
    return model(ids[None]).logits[0, end - 1 : -1].log_softmax(1).gather(1, ids[end:, None]).sum()


ROWS = sorted(feedback(7), key=lambda row: prompt_hash(row["messages"]))
"""In this order, each prompt is mismatched with the reply before its own."""


def moved_policy():
    """A step from the reference towards all replies, so that the baseline is above 0."""
    model = tiny_model()
    sum(log_prob(model, row, row) for row in ROWS).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(parameter.grad, alpha=3e-5)
    model.zero_grad()
    return model


def steps_from(model, ranks, folder, size=1, device="cpu", tokens=2000):
    """Each rank's metrics and gradients of one step on all rows."""
    settings = {"model": save_tiny_model(folder / "model"), "data": write_rows(folder / "rows.jsonl", ROWS)}
    settings |= {"out": "unused", "precision": "fp32", "max_grad_norm": 0, "beta": 0.3, "desirable_weight": 1.5}
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return ranks(size, device).run(one_step, ALGORITHM, KtoConfig(**settings, micro_tokens=tokens), len(ROWS), weights)


@pytest.mark.skipif(not IS_SWEEP, reason="TRL takes seconds to import")
def test_a_step_agrees_with_trl(ranks, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = tiny_tokenizer()
    # TRL would also count the newline after the end token.
    tokenizer.chat_template = f"{{% set t %}}{TEMPLATE}{{% endset %}}{{{{ t if add_generation_prompt else t | trim }}}}"
    rows = datasets.Dataset.from_list(
        [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": row["label"]} for row in ROWS]
    )
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 7}
    config = trl.KTOConfig(tmp_path / "trl", **settings, report_to=[], beta=0.3, desirable_weight=1.5)
    [(metrics, found)] = steps_from(model := moved_policy(), ranks, tmp_path)
    trainer = trl.KTOTrainer(
        model, tiny_model(), config, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.eval_dataset)))  # which keeps its order
    loss.backward()
    assert metrics["kl"] > 0.1
    assert_same_step((metrics["loss"], found), (loss.item(), gradients(model.named_parameters())))


def test_a_step_agrees_with_separate_rows(ranks, tmp_path):
    rows, reference, model = ROWS, tiny_model(), moved_policy()

    def log_ratio(asking, replying):
        return log_prob(model, asking, replying) - log_prob(reference, asking, replying).detach()

    def plain_step(kl):
        ratios = {label: torch.stack([log_ratio(r, r) for r in rows if r["label"] == label]) for label in (True, False)}
        values = torch.cat([1.5 * torch.sigmoid(0.3 * (ratios[True] - kl)), torch.sigmoid(0.3 * (kl - ratios[False]))])
        loss = (1.5 * len(ratios[True]) + len(ratios[False]) - values.sum()) / len(rows)
        model.zero_grad()
        loss.backward()
        chosen, rejected = (0.3 * each.mean().item() for each in ratios.values())
        right = ((ratios[True] > kl).sum() + (ratios[False] < kl).sum()).item() / len(rows)
        metrics = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected, "accuracy": right}
        return metrics | {"loss": loss.item(), "kl": kl}, gradients(model.named_parameters())

    kl = torch.stack([log_ratio(row, rows[place - 1]) for place, row in enumerate(rows)]).mean().item()
    expected, expected_gradients = plain_step(kl)
    assert kl > 0.1 and gradient_error(plain_step(0.0)[1], expected_gradients) > 0.01

    for layout in [(1, "cpu", 2000), (2, "cpu", 60), (3, "cpu", 2000), (1, "sim", 2000)]:
        for metrics, found in steps_from(model, ranks, tmp_path, *layout):
            assert_same_step((metrics["loss"], found), (expected["loss"], expected_gradients))
            assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


@pytest.fixture
def runs(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "kto", feedback)
    runs.settings |= SETTINGS
    return runs


LAYOUTS = {"shard": {"size": 3, "strategy": "shard"}}
if IS_SWEEP:
    LAYOUTS |= {
        "two": {"size": 2},
        "divided rows": {"size": 2, "strategy": "shard", "context_parallel": 2},
        "offload": {"size": 2, "device": "sim", "strategy": "shard-optimizer", "offload": True},
    }


def test_every_layout_gives_the_same_run(runs):
    expected = traced(runs, "alone", 1)
    for name, layout in LAYOUTS.items():
        assert_agree(traced(runs, name, **layout), expected)


def test_a_run_with_adapters_resumes_and_is_evaluated_as_it_was(runs):
    runs.settings |= {"lora_rank": 2, "steps": 4, "batch_size": 7}  # the epoch ends in a batch of one
    runs.finish("resumed", steps=1)
    lines = runs.finish("resumed", 2)
    for line, whole in zip(lines, runs.finish("whole"), strict=True):
        assert [line[name] for name in ("loss", "kl")] == pytest.approx([whole["loss"], whole["kl"]], abs=1e-4)
    assert lines[0]["loss"] == pytest.approx(0.5) != lines[1]["loss"]
    assert "margin" in lines[0] and len(lines[-1].keys() & {"margin", "chosen_reward", "rejected_reward"}) == 1
    out = runs.folder / "resumed"
    [measured] = runs.ranks(1).run(lambda world: evaluate(str(out), world, precision="fp32"))
    for name in ("eval_loss", "eval_margin", "eval_kl"):
        assert measured[name] == pytest.approx(lines[-1][name], abs=1e-4)


def test_only_a_desirable_reply_is_the_answer_for_an_eval_reward(runs):
    replies = [("a", "wrong", 0), ("a", "right", 1), ("b", "wrong", 0)]
    rows = [{"prompt": prompt, "completion": reply, "label": label} for prompt, reply, label in replies]
    settings = {"eval_data": write_rows(runs.folder / "judged.jsonl", rows), "eval_max_new_tokens": 2, "steps": 1}
    said = runs.attempt("run", eval_reward="exact", **settings).notices
    assert any("will skip 1 of 2 rows" in text and "line 3" in text for text in said)


def test_lopsided_labels_are_refused_or_reported(runs):
    misread = {"columns": {"label": "label", "good": "yes"}, "steps": 1}
    runs.refused("run", "None of the 22 training replies is labelled as desirable", **misread)
    one_kind = write_rows(runs.folder / "good.jsonl", feedback(2, seed=1))
    runs.refused("run", "held out are all of one kind", eval_data=one_kind, keep_best="margin")
    said = runs.attempt("run", steps=1).notices
    assert any("14 are desirable and 8 undesirable" in text and "--undesirable-weight 1.75" in text for text in said)
    with pytest.raises(InputError, match="--train-on has no meaning for feedback"):
        KtoConfig(model="a", data="b", out="c", train_on="last")

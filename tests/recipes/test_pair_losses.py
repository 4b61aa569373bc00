"""One step of `reward` and of `dpo` against a plain loop over the unmodified model, a side at a time."""

import math
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from instep.config.parser import from_keywords
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import prepare
from instep.lm.building import ModelSpec
from instep.lm.memory.layout import Layout
from instep.model_source import find_model
from instep.recipes.config import DpoConfig, RewardConfig
from instep.recipes.harness.algorithm import Setup
from instep.recipes.preference import dpo, reward_model
from instep.recipes.preference.pair_losses import orpo_losses, sigmoid_losses
from instep.training.run.branch import branched_config
from instep.workflows.evaluate import evaluate
from tests.agreement import assert_same_step, gradient_error, gradients
from tests.recipes.rendering import rendered
from tests.recipes.runs import Runs
from tests.tiny import pairs, save_tiny_model, tiny_model, write_rows

ROWS = pairs(7)
# The last has fewer pairs than ranks.
LAYOUTS = [(1, "cpu", 2000, 7), (2, "cpu", 60, 7), (1, "sim", 2000, 7), (3, "cpu", 2000, 2)]


def one_step(world, algorithm, config, count, weights):
    """The recipe is made on the model in the config, and then takes a step from the given weights."""
    source = find_model(config.model)
    tokenizer = load_tokenizer(source, config)
    data = prepare(config, tokenizer, seed=0, kind=algorithm.row_format)
    spec = ModelSpec(source, head=algorithm.head)
    setup = Setup(config, world, tokenizer, data, spec, Layout(), planned_rows=lambda: torch.arange(count).numpy())
    engine = setup.add_model(spec, lr=0.0).engine
    recipe = algorithm.make(setup)
    engine.load_state_dict(engine.state_dict() | {"weights": weights})
    return recipe.step(list(range(count))), gradients(engine.parameters())


def check_layouts(ranks, algorithm, config_class, settings, model, plain_step, layouts):
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for size, device, tokens, count in layouts:
        config = config_class(**settings, out="unused", precision="fp32", max_grad_norm=0, micro_tokens=tokens)
        expected, expected_gradients = plain_step(ROWS[:count])
        for metrics, found in ranks(size, device).run(one_step, algorithm, config, count, weights):
            assert_same_step((metrics["loss"], found), (expected["loss"], expected_gradients))
            assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert gradient_error(found, plain_step(ROWS[:count], shift=1)[1]) > 0.01


def reply_log_probs(model, row, side, shift=0):
    ids, start = rendered(row, side)
    every = model(ids[None]).logits[0, :-1].log_softmax(1)[torch.arange(len(ids) - 1), ids[1:]]
    return every[start - 1 - shift : -1 - shift]


def finished(model, loss, chosen, rejected):
    model.zero_grad()
    loss.backward()
    metrics = {"loss": loss, "chosen_reward": chosen.mean(), "rejected_reward": rejected.mean()}
    metrics |= {"margin": (chosen - rejected).mean(), "accuracy": (chosen > rejected).float().mean()}
    return {name: value.item() for name, value in metrics.items()}, gradients(model.named_parameters())


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return {"model": save_tiny_model(folder / "model"), "data": write_rows(folder / "pairs.jsonl", ROWS)}


@pytest.mark.parametrize(("margin", "centring"), [(0, 0), (0.7, 0.05)])
def test_the_reward_step_agrees_with_separate_rows(ranks, settings, margin, centring):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(settings["model"], num_labels=1).eval()
    torch.nn.init.normal_(model.score.weight, std=0.3)

    def plain_step(rows, shift=0):
        chosen, rejected = (
            torch.stack([model(rendered(row, side)[0][None, : -shift or None]).logits[0, 0] for row in rows])
            for side in ("chosen", "rejected")
        )
        losses = torch.log(1 + torch.exp(rejected + margin - chosen)) + centring * (chosen + rejected) ** 2
        return finished(model, losses.mean(), chosen, rejected)

    settings = settings | {"margin": margin, "centring": centring}
    check_layouts(
        ranks, reward_model.ALGORITHM, RewardConfig, settings, model, plain_step, LAYOUTS[: 4 if margin else 1]
    )


@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.3, "label_smoothing": 0.2, "sft_weight": 0.5}, {"loss": "ipo", "beta": 0.5}], ids=str
)
def test_the_dpo_step_agrees_with_separate_rows(ranks, settings, options):
    reference, model = tiny_model(), tiny_model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    beta, smoothing = options.get("beta", 0.1), options.get("label_smoothing", 0)

    def plain_step(rows, shift=0):
        log_probs = partial(reply_log_probs, shift=shift)

        def ratios(side, total):
            return torch.stack(
                [total(log_probs(model, r, side) - log_probs(reference, r, side).detach()) for r in rows]
            )

        chosen, rejected = beta * ratios("chosen", torch.sum), beta * ratios("rejected", torch.sum)
        if options.get("loss") == "ipo":
            loss = ((ratios("chosen", torch.mean) - ratios("rejected", torch.mean) - 0.5 / beta) ** 2).mean()
        else:
            right = 1 / (1 + torch.exp(rejected - chosen))
            loss = -((1 - smoothing) * right.log() + smoothing * (1 - right).log()).mean()
            assert abs(loss.item() - math.log(2)) > 0.003
        loss = loss - options.get("sft_weight", 0) * torch.cat([log_probs(model, r, "chosen") for r in rows]).mean()
        return finished(model, loss, chosen, rejected)

    layouts = LAYOUTS if "sft_weight" in options else LAYOUTS[:1]
    check_layouts(ranks, dpo.ALGORITHM, DpoConfig, settings | options, model, plain_step, layouts)


@pytest.mark.parametrize("options", [{"loss": "orpo"}, {"loss": "simpo", "label_smoothing": 0.1}], ids=str)
def test_the_losses_without_a_reference_agree_with_separate_rows(ranks, settings, options):
    model = tiny_model(seed=1)

    def plain_step(rows, shift=0):
        tokens = {side: [reply_log_probs(model, r, side, shift) for r in rows] for side in ("chosen", "rejected")}
        chosen, rejected = (torch.stack([reply.mean() for reply in replies]) for replies in tokens.values())
        if options["loss"] == "simpo":
            right = torch.sigmoid(2 * (chosen - rejected) - 0.5)
            return finished(model, -(0.9 * right.log() + 0.1 * (1 - right).log()).mean(), 2 * chosen, 2 * rejected)
        odds, other_odds = (p / (1 - p) for p in (chosen.exp(), rejected.exp()))
        loss = -torch.cat(tokens["chosen"]).mean() - 0.1 * (odds / (odds + other_odds)).log().mean()
        return finished(model, loss, 0.1 * chosen, 0.1 * rejected)

    check_layouts(ranks, dpo.ALGORITHM, DpoConfig, settings | options, model, plain_step, LAYOUTS[1:3])


@pytest.mark.sweep  # TRL takes seconds to import
def test_orpos_and_simpos_losses_are_trls():
    means = -3 * torch.rand(9, 2, generator=torch.Generator().manual_seed(0))
    trainer = SimpleNamespace(accelerator=SimpleNamespace(device="cpu"), beta=0.7, label_smoothing=0.1)
    theirs = pytest.importorskip("trl.experimental.orpo").ORPOTrainer.odds_ratio_loss(trainer, *means.T)[0]
    torch.testing.assert_close(orpo_losses(means, beta=0.7), -theirs)
    vars(trainer).update(loss_type="simpo", simpo_gamma=0.5, alpha=0.0)
    theirs = pytest.importorskip("trl.experimental.cpo").CPOTrainer.cpo_loss(trainer, *means.T)[0]
    torch.testing.assert_close(sigmoid_losses(0.7 * means, margin=0.5, label_smoothing=0.1), theirs)


def test_the_odds_of_a_certain_reply_stay_finite():
    means = torch.tensor([[0.0, -1.0], [-1.0, 0.0], [0.0, 0.0]], requires_grad=True)
    losses = orpo_losses(means, beta=1.0)
    losses.sum().backward()
    assert losses.isfinite().all() and means.grad.isfinite().all() and losses[0] < losses[2] < losses[1]


def test_orpo_computes_no_reference_and_is_evaluated_without_one(ranks, tmp_path):
    runs = Runs(tmp_path, ranks, "dpo", pairs)
    lines, out = runs.finish("run", loss="orpo", steps=1), tmp_path / "run"
    assert not (out / "reference.safetensors").exists() and "(ORPO)" in (out / "model/README.md").read_text()
    shutil.rmtree(runs.settings["model"])
    [measured] = ranks(1).run(lambda world: evaluate(str(out), world, precision="fp32"))
    assert measured["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("sigmoid", "ipo", (0.3, 0.5)),
        ("sigmoid", "orpo", (0.3, 1)),
        ("sigmoid", "simpo", (2, 0.5)),
        ("orpo", "ipo", (0.3, 0)),
    ],
)
def test_a_branch_to_another_loss_takes_the_defaults_that_differ(tmp_path, before, after, expected):
    (tmp_path / "config.yaml").write_text(f"model: m\ndata: d\nloss: {before}\nbeta: 0.3\nsft_weight: 0.5\n")
    given = {"from_": f"{tmp_path}@1", "out": "branch", "loss": after}
    config = from_keywords(DpoConfig, given, call="dpo", inherited=branched_config)
    assert (config.beta, config.sft_weight) == expected

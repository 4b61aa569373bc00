"""GRPO's --loss on any layout and through a resume, and a loss of one's own."""

import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import instep
from instep import InputError
from instep.config import parser
from instep.data.tokenized.sequence import TokenSequence
from instep.errors import StoppedError
from instep.recipes.online.config import GrpoConfig
from instep.rl.tool_use.transcript import Transcript
from instep.testing.faults import Fault
from instep.training.run.branch import branched_config
from instep.workflows.evaluate import evaluate
from tests.agreement import gradient_error
from tests.recipes.runs import attempt
from tests.rl.kit import assert_same_rollouts, watched

OWN = """
import torch

def by_token(log_probs, old_log_probs, advantages):
    ratios = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.28) * advantages)

def by_reply(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).mean().exp()
    return -torch.minimum(ratio * advantages[0], ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages[0])

def likelihood(log_probs, old_log_probs, advantages):
    return -log_probs

def detached(log_probs, old_log_probs, advantages):
    return -old_log_probs

def a_number(log_probs, old_log_probs, advantages):
    return 1.0

def raises(log_probs, old_log_probs, advantages):
    return log_probs[7]

def changes_shape(log_probs, old_log_probs, advantages, calls=[]):
    calls.append(1)
    return log_probs.sum() if len(calls) > 22 and torch.distributed.get_rank() == 1 else -log_probs

def only_the_worse(log_probs, old_log_probs, advantages):
    return -advantages * log_probs if advantages[0] < 0 else torch.zeros_like(log_probs)
"""


@pytest.fixture
def short(grpo):
    """Runs of one step, whose four updates have masked replies and flat groups that are not computed."""
    (grpo.folder / "own.py").write_text(OWN)
    grpo.settings |= {"reward": grpo.reward("equal_for_odd_rows"), "kl_weight": 0, "mask_unended": True, "steps": 1}
    grpo.settings |= {"batch_size": 20, "max_new_tokens": 5, "eval_data": ()}
    grpo.own = lambda name: f"{grpo.folder / 'own.py'}:{name}"
    return grpo


LAYOUTS = [("gspo", 2, "cpu"), ("by_reply", 1, "sim")]
if os.environ.get("INSTEP_TEST_ALL_LAYOUTS"):
    LOSSES = ("grpo", "dr_grpo", "rloo", "gspo", "cispo", "by_reply")
    LAYOUTS = [(loss, *layout) for loss in LOSSES for layout in ((3, "cpu"), (1, "sim"))]


@pytest.mark.parametrize(("loss", "size", "device"), LAYOUTS)
def test_each_loss_agrees_on_another_layout_with_other_micro_batches(short, loss, size, device):
    loss = short.own(loss) if loss == "by_reply" else loss
    alone, other = short.watch("alone", loss=loss), short.watch("other", size, device, loss=loss, micro_tokens=50)
    assert_same_rollouts(other, alone)
    assert gradient_error(other[0].updates[0][1], alone[0].updates[0][1]) < 1e-5
    assert 0 < alone[1][0]["flat_groups"] < 1 and 0 < alone[1][0]["ended"] < 1


@pytest.mark.parametrize("loss", ["gspo", "rloo"])
def test_a_reply_is_all_of_an_episodes_own_tokens_in_however_many_sequences(short, loss):
    def in_two_sequences(world, settings):
        """The second has the first's token again, untrained, as after a template has rewritten a turn."""
        of_reply = Transcript.of_reply

        def divided(*arguments):
            (whole,) = (transcript := of_reply(*arguments)).sequences
            cut = whole.weights.argmax() + 1
            first = TokenSequence(whole.ids[:cut], whole.weights[:cut])
            second = TokenSequence(whole.ids, whole.weights * (np.arange(len(whole.ids)) >= cut))
            return replace(transcript, sequences=[first, second] if second.weights.any() else [first])

        with patch.object(Transcript, "of_reply", divided):
            return watched(world, "grpo", settings)

    short.settings |= {"loss": loss, "mask_unended": False, "minibatches": 1}
    (seen,) = short.ranks(1).run(in_two_sequences, short.settings | {"out": short.folder / "two"})
    (expected, (line,)), (found,) = short.watch("one"), short.metrics("two")
    assert found["tokens"] > line["tokens"] and found["clip_fraction"] == pytest.approx(line["clip_fraction"])
    assert line["clip_fraction"] > 0 and gradient_error(seen.updates[1][1], expected.updates[1][1]) < 1e-3


@pytest.mark.parametrize(("own", "built_in"), [("by_token", "dapo"), ("by_reply", "gspo")])
def test_an_own_loss_is_a_mean_over_tokens_or_over_replies_by_its_shape(short, own, built_in):
    (found,), (expected,) = short.finish("own", loss=short.own(own)), short.finish("built-in", loss=built_in)
    for key in ("loss", "grad_norm"):
        assert found[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6)


def test_an_own_loss_also_trains_flat_groups(short):
    (line,) = short.finish("run", loss=short.own("likelihood"), reward=short.reward("equal"), mask_unended=False)
    assert line["loss"] == pytest.approx(line["entropy"], rel=0.3) and line["grad_norm"] > 0.1


def test_an_own_loss_may_leave_out_the_better_replies(short):
    assert short.finish("run", loss=short.own("only_the_worse"))[0]["grad_norm"] > 0


def test_an_own_loss_that_goes_wrong_on_one_rank_ends_the_run_on_all(short):
    settings = short.settings | {"out": short.folder / "run", "loss": short.own("changes_shape"), "steps": 9}
    outcomes = short.ranks(2).run(attempt, settings | {"minibatches": 1, "grpo_epochs": 1}, (), "grpo")
    assert all("must always give" in str(outcome.error) for outcome in outcomes) and short.metrics("run")
    assert [outcome.error.exit_status for outcome in outcomes] == [2, 2]
    assert short.steps("run") == [len(short.metrics("run"))]


def test_an_own_loss_resumes_unless_it_was_edited_and_is_not_run_by_an_evaluation(short):
    settings = {"loss": short.own("by_reply"), "steps": 2, "eval_data": short.settings["data"], "eval_replies": 1}
    assert isinstance(short.attempt("run", 1, [Fault("sigterm", step=2)], **settings).error, StoppedError)
    (short.folder / "own.py").write_text(OWN.replace("3e-4", "2e-4"))
    short.refused("run", "--loss has other contents", **settings)
    (short.folder / "own.py").write_text(OWN)
    short.finish("run", **settings)
    short.finish("calm", **settings)
    short.assert_identical("run", "calm")
    (short.folder / "own.py").write_text("raise SystemExit")
    run, reward = str(short.folder / "run"), short.settings["reward"]
    assert "eval_reward" in short.ranks(1).run(lambda world: evaluate(run, world, reward=reward))[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("detached", "has no gradient"),
        ("a_number", "For 3 tokens it gave a float"),
        ("raises", r"raised IndexError: .* \(line 22 of own.py\)"),
        ("absent", "is not in its file, which defines by_token"),
    ],
)
def test_a_wrong_own_loss_is_refused_before_the_run_starts(short, name, words):
    short.refused("run", words, loss=short.own(name))


def test_a_function_from_python_defines_the_run_by_its_source(short, cpu_alone):
    def reinforce(log_probs, old_log_probs, advantages):
        return -(log_probs * advantages).sum()

    settings = short.settings | {"out": short.folder / "run", "minibatches": 1, "grpo_epochs": 1, "progress": False}
    instep.grpo(**settings, loss=reinforce, scale_advantages=False)
    (expected,) = short.finish("rloo", loss="rloo", minibatches=1, grpo_epochs=1)
    assert short.metrics("run")[0]["grad_norm"] == pytest.approx(expected["grad_norm"] * 3 / 4, rel=1e-4)

    def reinforce(log_probs, old_log_probs, advantages):
        return -torch.mean(log_probs * advantages)

    with pytest.raises(InputError, match="--loss has other contents"):
        instep.grpo(**settings, loss=reinforce, scale_advantages=False)


def test_the_clips_follow_the_loss_also_in_a_branch(tmp_path):
    def clips(*flags):
        argv = ["--model", "m", "--data", "d", "--out", "o", "--reward", "number", *flags]
        config = parser.parse(GrpoConfig, argv, command="grpo", inherited=branched_config)
        return config.clip_low, config.clip_high, config.scale_advantages

    (tmp_path / "config.yaml").write_text("clip_low: 0.1\nclip_high: 0.28\nscale_advantages: true\n")
    branch = "--from", f"{tmp_path}@1"
    assert clips() == (0.2, 0.28, True) and clips("--loss", "dr_grpo", "--clip-high", "1") == (0.2, 1, False)
    assert clips(*branch) == clips(*branch, "--loss", "dapo") == (0.1, 0.28, True)
    assert clips(*branch, "--loss", "gspo") == (3e-4, 4e-4, True)
    with pytest.raises(InputError, match="Did you mean dr_grpo"):
        clips("--loss", "dr-grpo")
    with pytest.raises(InputError, match="--clip-low does not reach a loss of your own"):
        clips("--loss", "own.py:f", "--clip-low", "0.1")


def test_a_runs_config_with_another_loss_takes_that_losss_defaults_and_a_written_one_does_not(short):
    short.finish("run", steps=1)
    recorded, written = short.folder / "run/config.yaml", short.folder / "written.yaml"
    written.write_text(recorded.read_text().partition("resolved:")[0])

    def clip(file, *flags):
        return parser.parse(GrpoConfig, ["--config", str(file), *flags], command="grpo").clip_high

    assert clip(recorded, "--loss", "gspo") < 0.01 < clip(recorded) == clip(written, "--loss", "gspo")

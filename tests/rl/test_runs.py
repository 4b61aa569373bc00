"""Runs of `ppo` and `grpo`: on any layout, through stops and faults, and with rewards that misbehave."""

import hashlib
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import instep
from instep import InputError
from instep.console.progress import showing_progress
from instep.errors import StoppedError
from instep.recipes.harness.run import run_recipe
from instep.recipes.online.config import GrpoConfig
from instep.recipes.online.learning import LearningWatch
from instep.rl.rewards.combined import Scores
from instep.testing.faults import Fault
from instep.training.run.folder import RunFolder
from instep.workflows.evaluate import evaluate
from tests.agreement import gradient_error
from tests.ranks import Pool, RankFailure
from tests.recipes.runs import attempt
from tests.rl.kit import assert_same_rollouts, prompts, save_policy, save_reward_model
from tests.tiny import conversations, read_metrics, tiny_tokenizer, write_rows

QUICK = {"eval_data": (), "minibatches": 1}


def everything(runs):
    rewards = {"reward": (save_reward_model(runs.folder / "scorer"), runs.reward("spread"))}
    supervised = {"sft_data": write_rows(runs.folder / "sft.jsonl", conversations(5)), "sft_batch_size": 2}
    return rewards | (supervised | {"average_decay": 0.5} if runs.command == "ppo" else {})


def assert_finite(runs, name):
    """Where all returns are equal, there is no variance to explain."""
    assert {key for line in runs.metrics(name) for key, value in line.items() if value is None} <= {
        "explained_variance"
    }
    assert all(tensor.isfinite().all() for tensor in load_file(runs.folder / name / "model/model.safetensors").values())


def test_any_layout_samples_the_same_replies_and_agrees_for_three_steps(runs):
    settings = everything(runs) | {f"{runs.command}_epochs": 1, "eval_replies": 1}
    alone = runs.watch("alone", **settings)
    assert len({len(reply.ids) for _, group in alone[0].rollouts[0] for reply in group}) > 2
    for size, device, tokens in [(2, "cpu", 70), (3, "cpu", 300), (1, "sim", 300)]:
        other = runs.watch(f"{device}{size}", size, device, micro_tokens=tokens, **settings)
        assert_same_rollouts(other, alone)
        assert gradient_error(other[0].updates[0][1], alone[0].updates[0][1]) < 1e-5
    with pytest.raises(AssertionError):
        assert_same_rollouts((other[0], other[1][::-1]), alone)

    logged = {"reward", "reward/model", "reward/spread", "kl", "entropy", "clip_fraction", "reply_length", "ended"}
    logged |= {"sampler_gap", "seconds_sample", "seconds_reward", "seconds_reference", "seconds_update"}
    logged |= {"explained_variance", "seconds_critic"} if runs.command == "ppo" else {"flat_groups"}
    lines = read_metrics(runs.folder / "alone")
    assert all(logged <= line.keys() for line in lines)
    assert lines[0]["eval_start_kl"] == 0 and {"eval_reward", "eval_reward_error", "eval_kl"} <= lines[2].keys()
    places = [(0, True)] * 7 + [(step, False) for step in (1, 1, 2, 2, 3, 3)] + [(3, True)] * 7
    assert [(sample["step"], sample["held_out"]) for sample in runs.samples("cpu2")] == places

    measured = runs.ranks(1).run(
        lambda world, run: evaluate(run, world, precision="fp32", reward=settings["reward"]), str(runs.folder / "alone")
    )
    for key in ("eval_reward", "eval_reward_error", "eval_kl"):
        assert measured[0][key] == pytest.approx(lines[2][key], rel=1e-4, abs=1e-5)


def test_a_run_killed_between_two_updates_of_a_rollout_equals_one_never_stopped(ppo):
    settings = everything(ppo) | {"save_every": 1}
    with Pool(1) as pool, pytest.raises(RankFailure, match="its process ended"):
        kill = Fault("kill", step=10, phase="update")  # the second update of the third rollout
        pool.run(attempt, ppo.settings | settings | {"out": ppo.folder / "run"}, [kill], "ppo")
    assert len(ppo.metrics("run")) == 2
    ppo.finish("run", **settings)
    ppo.finish("calm", **settings)
    ppo.assert_identical("run", "calm")
    assert ppo.samples("run") == ppo.samples("calm")
    exported = [load_file(ppo.folder / "run" / name / "model.safetensors") for name in ("model", "model-average")]
    assert not torch.equal(*(weights["model.norm.weight"] for weights in exported))


def test_a_stop_signal_within_a_rollouts_updates_waits_for_their_end(grpo):
    error = grpo.attempt("run", 2, [Fault("sigterm", rank=1, step=6)]).error
    assert isinstance(error, StoppedError) and grpo.steps("run") == [2]
    grpo.finish("run", 2)
    grpo.finish("calm", 2)
    grpo.assert_identical("run", "calm")


def test_a_group_that_runs_out_of_memory_is_divided(grpo):
    faults = [Fault("oom", step=1, times=6)]
    lines, calm = grpo.finish("run", 1, faults, steps=1, minibatches=3), grpo.finish("calm", steps=1, minibatches=3)
    assert [lines[0][key] for key in ("loss", "grad_norm")] == pytest.approx(
        [calm[0][key] for key in ("loss", "grad_norm")], rel=1e-4
    )


def test_empty_replies_and_empty_local_batches(runs):
    """First one rank has only empty replies. Then all are empty, and one of three ranks has no reply at all."""
    small = {"batch_size": 2 if runs.command == "ppo" else 8, "minibatches": 1, "steps": 2, **everything(runs)}
    small |= {f"{runs.command}_epochs": 1, "eval_data": ()}

    def first_is_empty(groups):
        return [[replace(r, ids=[0], log_probs=r.log_probs[:1], ended=True) for r in groups[0]], *groups[1:]]

    assert_same_rollouts(*(runs.watch(f"some{size}", size, edit=first_is_empty, **small) for size in (2, 1)))
    assert_finite(runs, "some2")
    silent = save_policy(runs.folder / "silent", urge_to_end=60)
    tiny = {"batch_size": 2} | ({"group_size": 2} if runs.command == "grpo" else {})
    lines = runs.finish("all", 3, model=silent, **small | tiny)
    assert [(line["reply_length"], line["ended"], line["skipped"]) for line in lines] == [(1, 1, 0)] * 2
    assert_finite(runs, "all")


def test_a_flat_trial_leaves_grpos_weights_as_they_were_and_says_so_early_and_at_the_end(grpo):
    outcome = grpo.attempt("run", 2, reward=grpo.reward("equal"), kl_weight=0, steps=4, **QUICK)
    early, last = (text for text in outcome.notices if "every group was flat" in text)
    assert "nothing so far" in early and "learned nothing from its rewards in 4 steps" in last
    assert [(line["flat_groups"], line["loss"], line["skipped"]) for line in grpo.metrics("run")] == [(1, 0, 0)] * 4
    before, after = (load_file(grpo.folder / name / "model.safetensors") for name in ("policy", "run/model"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_longer_flat_run_is_not_exported_even_if_it_was_resumed(runs):
    settings = {"reward": runs.reward("equal"), "steps": 20, "batch_size": 4, "max_new_tokens": 1, **QUICK}
    settings |= {f"{runs.command}_epochs": 1, "kl_weight": 0}
    assert isinstance(runs.attempt("run", 1, [Fault("sigterm", step=10)], **settings).error, StoppedError)
    for size in (2, 1):
        error = runs.attempt("run", size, **settings).error
        assert isinstance(error, InputError) and "taught nothing in all 20 steps" in str(error) and "flat" in str(error)
    assert runs.steps("run")[-1] == 20 and not (runs.folder / "run/model").exists()


def test_rewards_that_a_clip_or_a_mask_takes_away_are_named(runs):
    cause = {"reward": (runs.reward("spread"), runs.reward("equal")), "reward_weights": (1, 1000)}
    if runs.command == "grpo":
        cause = {"mask_unended": True, "model": save_policy(runs.folder / "endless", urge_to_end=-60)}
    said = runs.attempt("run", steps=1, **cause, **QUICK).notices[-1]
    assert "learned nothing" in said and {"ppo": "--score-clip 5", "grpo": "--mask-unended"}[runs.command] in said


def test_a_run_in_which_nothing_is_scored_stops_at_the_same_step_on_any_layout_and_through_a_resume(grpo):
    settings = {"reward": grpo.reward("nothing"), "steps": 100, **QUICK}
    error = grpo.attempt("alone", **settings).error
    assert isinstance(error, InputError) and "for 6 steps (18 prompts)" in str(error) and "gave None" in str(error)
    assert "in the run's 2 steps" in str(grpo.attempt("run", **settings | {"steps": 2}).error)
    assert str(grpo.attempt("run", 2, **settings).error) == str(error)
    for name in ("alone", "run"):
        assert len(grpo.metrics(name)) == 5 and not (grpo.folder / name / "model").exists()


def test_a_short_run_or_branch_in_which_nothing_is_scored_is_not_exported(ppo):
    assert not any("nothing" in text for text in ppo.attempt("good", steps=1, **QUICK).notices)
    branch = {"from_": f"{ppo.folder / 'good'}@1", "reward": ppo.reward("nothing"), "steps": 2, "strategy": "shard"}
    error = ppo.attempt("run", 2, **branch, **QUICK).error
    assert isinstance(error, InputError) and "No reply got a reward in the run's 1 step" in str(error)
    assert ppo.metrics("run")[1]["reward"] is None and not (ppo.folder / "run/model").exists()


def test_time_outs_stop_a_run_sooner_than_a_reward_that_seldom_applies():
    watch = LearningWatch(steps=50, has_learned=True, first_reward=1.0)
    skipped = Scores(np.full(8, np.nan), {}, 0, ["It was slow."], {}, {})
    for _ in range(31):
        watch = watch.after_scoring(skipped, 8)
    with pytest.raises(InputError, match="256 prompts"):
        watch.after_scoring(skipped, 8)
    with pytest.raises(InputError, match=r"3 steps.*It was slow"):
        replace(watch, unscored_steps=2, unscored_prompts=16).after_scoring(replace(skipped, timed_out=8), 8)


def test_a_function_in_trls_form_gets_the_ids_and_the_state_and_may_log(grpo):
    lines = grpo.finish("run", 2, reward=grpo.reward("trl"), steps=2, **QUICK)
    assert [line["reward/trl/progress"] for line in lines] == [0, 0.5]
    assert all(line["reward/trl/length"] == pytest.approx(line["reply_length"]) for line in lines)
    assert all(sample["extra"] == {"number": int(sample["prompt"].split()[0])} for sample in grpo.samples("run"))
    error = grpo.attempt("other", reward=lambda completions, numbr, **_: None).error
    assert "Did you mean number?" in str(error) and not (grpo.folder / "other/config.yaml").exists()


def test_a_stop_signal_on_one_rank_does_not_wait_for_slow_rewards(grpo):
    settings = {"reward": grpo.reward("slow_in_step_2"), "reward_timeout": 1000, "steps": 2, **QUICK}
    (slow := grpo.folder / "rewards.py.slow").touch()
    assert isinstance(grpo.attempt("run", 2, **settings).error, StoppedError) and grpo.steps("run") == [1]
    slow.unlink()
    grpo.finish("run", 2, **settings)
    grpo.finish("calm", 2, **settings)
    grpo.assert_identical("run", "calm")


def test_progress_leads_with_the_reward(grpo, capsys):
    [line] = grpo.finish("run", steps=1, **QUICK)
    with showing_progress() as display:
        display.started({}, 0, 1)
        display.stepped(line)
    shown = "".join(capsys.readouterr())
    assert f"step 1/1  reward {line['reward']:.4f}" in shown and "flat_groups" in shown and "loss" not in shown


def test_nan_on_one_rank_skips_those_replies(runs):
    lines = runs.finish("run", 2, reward=runs.reward("nan_on_rank_1"), steps=2)
    assert lines[0]["skipped_replies"] == (6 if runs.command == "ppo" else 4) and lines[0]["grad_norm"] > 0
    assert_finite(runs, "run")


def test_a_function_that_raises_on_one_rank_stops_all_and_the_run_resumes(grpo):
    settings = {"reward": grpo.reward("raises_on_rank_1"), "eval_data": ()}
    error = grpo.attempt("run", 2, reward_retries=0, **settings).error
    assert isinstance(error, InputError) and grpo.steps("run") == [2]
    assert "train.jsonl, line" in str(error) and "raised ValueError: no luck (line 22 of rewards.py)" in str(error)
    grpo.finish("run", 2, **settings)
    grpo.finish("calm", 2, **settings)
    grpo.assert_identical("run", "calm")


def test_an_edit_of_the_rewards_file_is_accepted_once_when_asked_and_recorded(grpo):
    file = grpo.folder / "rewards.py"
    grpo.finish("run", steps=1, **QUICK)
    file.write_text("def spread(completions, **_): return [100] * len(completions)")
    grpo.refused("run", "--reward has other contents.*--accept-reward-edit", steps=2, **QUICK)
    grpo.refused("run", "--reward has other contents", reward="exact", accept_reward_edit=True, steps=2, **QUICK)
    assert grpo.finish("run", 2, accept_reward_edit=True, steps=2, **QUICK)[1]["reward"] == 100
    assert len(grpo.finish("run", steps=3, **QUICK)) == 3
    [edit] = json.loads((grpo.folder / "run/status.json").read_text())["accepted_edits"]
    assert (edit["setting"], edit["after_step"]) == ("reward", 1) and edit["before"] != edit["after"]


def test_a_reward_model_with_another_tokenizer_reads_the_text_in_its_own_template(ppo):
    folder = save_reward_model(ppo.folder / "scorer", other_tokenizer=True)
    seen, _ = ppo.watch("run", reward=folder, steps=1)
    assert any("critic starts from the policy" in text and "another tokenizer" in text for text in seen.notices)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert tokenizer.encode("a") != tiny_tokenizer().encode("a")
    for sample in (sample for sample in ppo.samples("run") if "<|" not in sample["reply"]):
        ids = tokenizer.encode(f"[user] {sample['prompt']}<|end|>[assistant] {sample['reply']}<|end|>")
        assert sample["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)
    assert "is inside --out" in str(ppo.attempt("run", reward=folder, critic=ppo.folder / "run").error)
    assert "it has another tokenizer" in str(ppo.attempt("other", reward=folder, critic=folder).error)


def test_lora_trains_only_adapters_and_its_reference_is_the_model_as_it_began(runs):
    settings = {"lora_rank": 2, "lr": 0.01, "steps": 2, "minibatches": 1, "eval_data": (), **everything(runs)}
    seen, lines = runs.watch("alone", **settings)
    assert all("lora" in name or name == "score.weight" for weights, _ in seen.updates for name in weights)
    assert abs(lines[0]["kl"]) < 1e-5 < abs(lines[1]["kl"]) and (runs.folder / "alone/adapter").is_dir()


def test_a_single_update_makes_no_forward_pass_that_it_does_not_need(grpo):
    """Besides the sampler's, there is one forward pass: it holds the group's prompt once."""

    def body(world, settings):
        lengths = []

        def note(module, arguments):
            if isinstance(module, torch.nn.Embedding) and started:
                lengths.append((torch.is_grad_enabled(), arguments[0].numel()))

        class Observer:
            def started(self, *_):
                started.append(True)

            def stepped(self, line):
                started.clear()  # what follows measures the export

        started = []
        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            run_recipe("grpo", GrpoConfig(**settings), world, Observer())
        return lengths

    changes = {"kl_weight": 0, "minibatches": 1, "grpo_epochs": 1, "steps": 1, "batch_size": 4, "eval_data": ()}
    lengths = grpo.ranks(1).run(body, grpo.settings | changes | {"out": grpo.folder / "run"})[0]
    [line] = grpo.metrics("run")
    once = (line["tokens"] - line["sampled_tokens"]) // 4 + line["sampled_tokens"]
    assert [length <= once for trains, length in lengths if trains] == [True]
    assert sum(length for trains, length in lengths if not trains) < once + 4 * 8


def test_bad_input_is_refused_by_its_cause(grpo):
    for words, changes in {
        "multiple of --group-size 4": {"batch_size": 10},
        "at most the number of prompts in a step, 3": {"minibatches": 4},
        "--temperature is 0": {"temperature": 0},
        "leaves no room for a prompt": {"max_new_tokens": 512},
        "Nothing to train on.*no room for --max-new-tokens 8": {"max_length": 20},
        "Did you mean number": {"reward": "numbers"},
        "no trained reward head": {"reward": grpo.settings["model"]},
        "Can't read the reward function's file": {"reward": "missing.py:f"},
    }.items():
        grpo.refused("run", words, **changes)
    unanswered = write_rows(grpo.folder / "bare.jsonl", [{"prompt": row["question"]} for row in prompts(4)])
    assert "line 1 has no answer" in str(grpo.attempt("run", reward="number", data=unanswered).error)


def test_a_partials_arguments_define_the_run(grpo):
    def scaled(completions, factor, words, **_):
        return [factor * len(text) for text in completions]

    def reward(factor):
        return partial(scaled, factor=factor, words={"a", "b", object()})

    settings = grpo.settings | QUICK | {"out": grpo.folder / "run"}

    def attempt(world, factor, steps):
        try:
            return instep.grpo(**settings | {"reward": reward(factor), "steps": steps}, progress=False).step
        except InputError as error:
            return str(error)

    assert [grpo.ranks(1).run(attempt, 2, steps)[0] for steps in (1, 2)] == [1, 2]
    assert "--reward has other contents" in grpo.ranks(1).run(attempt, 3, 3)[0]
    run = RunFolder(grpo.folder / "run")
    record = run.require_record()
    released = hashlib.sha256(b"python:partial").hexdigest()
    run.write_record(replace(record, contents={**record.contents, "reward": released}))
    assert grpo.ranks(1).run(attempt, 2, 3) == [3]

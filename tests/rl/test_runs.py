"""Runs of `ppo` and `grpo`: on any layout, through stops and faults, and with rewards that misbehave."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from instep import InputError
from instep.errors import StoppedError
from instep.recipes.harness.run import run_recipe
from instep.recipes.online.config import GrpoConfig
from instep.testing.faults import Fault
from instep.workflows.evaluate import evaluate
from tests.agreement import gradient_error
from tests.ranks import Pool, RankFailure
from tests.recipes.runs import attempt
from tests.rl.kit import assert_same_rollouts, prompts, save_policy, save_reward_model
from tests.tiny import conversations, read_metrics, tiny_tokenizer, write_rows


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
    faults = [Fault("oom", step=1, times=4)]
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


@pytest.mark.parametrize("reward", ["equal", "nothing"])
def test_rewards_that_say_nothing_leave_grpos_weights_as_they_were(grpo, reward):
    lines = grpo.finish("run", 2, reward=grpo.reward(reward), kl_weight=0, steps=2)
    assert [(line["flat_groups"], line["loss"], line["skipped"]) for line in lines] == [(1, 0, 0)] * 2
    assert lines[0]["skipped_replies"] == (12 if reward == "nothing" else 0)
    before, after = (load_file(grpo.folder / name / "model.safetensors") for name in ("policy", "run/model"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_ppo_goes_on_when_every_reply_is_skipped(ppo):
    outcome = ppo.attempt("run", 2, reward=ppo.reward("nothing"), steps=1, strategy="shard")
    assert outcome.error is None and any("every reply was skipped" in text for text in outcome.notices)
    assert ppo.metrics("run")[0]["reward"] is None


def test_nan_on_one_rank_skips_those_replies(runs):
    lines = runs.finish("run", 2, reward=runs.reward("nan_on_rank_1"), steps=2)
    assert lines[0]["skipped_replies"] == (6 if runs.command == "ppo" else 4) and lines[0]["grad_norm"] > 0
    assert_finite(runs, "run")


def test_a_function_that_raises_on_one_rank_stops_all_and_the_run_resumes(grpo):
    settings = {"reward": grpo.reward("raises_on_rank_1"), "eval_data": ()}
    error = grpo.attempt("run", 2, **settings).error
    assert isinstance(error, InputError) and grpo.steps("run") == [2]
    assert "train.jsonl, line" in str(error) and "raised ValueError: no luck (line 22 of rewards.py)" in str(error)
    grpo.finish("run", 2, **settings)
    grpo.finish("calm", 2, **settings)
    grpo.assert_identical("run", "calm")
    (grpo.folder / "rewards.py").write_text("def raises_on_rank_1(**_): ...")
    grpo.refused("run", "--reward has other contents", **settings)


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

            def stepped(self, line): ...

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

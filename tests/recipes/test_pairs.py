"""Whole runs of `reward` and `dpo`, and the commands that look at their results."""

import json
import math
import shutil

import pytest
import torch
import transformers

from instep.distributed.hooks import Event
from instep.errors import InputError
from instep.lm.hf.score_head import choose_pad_token
from instep.recipes.preference import reference
from instep.rl.rewards.model import RewardModel
from tests.agreement import assert_same_run
from tests.commands import in_process
from tests.recipes.rendering import rendered
from tests.recipes.runs import Runs, attempt
from tests.tiny import conversations, pairs, save_tiny_model, tiny_tokenizer, write_rows

ENDS_AT_ONCE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + (
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def trained(command, folder, ranks):
    runs = Runs(folder, ranks, command, pairs)
    runs.settings |= {"steps": 6, "eval_every": 3, "save_every": 2, "lr": 0.001}
    runs.finish("whole")
    return runs


@pytest.fixture(scope="module")
def rewards(tmp_path_factory, ranks):
    return trained("reward", tmp_path_factory.mktemp("reward"), ranks)


@pytest.fixture(scope="module")
def dpos(tmp_path_factory, ranks):
    return trained("dpo", tmp_path_factory.mktemp("dpo"), ranks)


@pytest.fixture(params=["rewards", "dpos"])
def both(request):
    return request.getfixturevalue(request.param)


def printed(ranks, *argv, size=1, device="cpu"):
    output = ranks(size, device).run(in_process, [*argv, "--device", device, "--precision", "fp32", "--json"])
    assert not any(output[1:])
    return [json.loads(line) for line in output[0].splitlines()]


def refusal(ranks, *argv):
    def body(world):
        with pytest.raises(InputError) as caught:
            in_process(world, argv)
        return str(caught.value)

    return ranks(1).run(body)[0]


def until_killed(world, settings, command, at):
    def kill(event):
        if (event.phase, event.step) == at:
            raise SystemExit

    with world.hooks.listening(Event, kill), pytest.raises(SystemExit):
        attempt(world, settings, (), command)


def test_it_learns_which_side_is_better(both):
    first, *_, last = both.finish("longer", steps=30, lr=0.005, eval_every=0, save_every=0)
    assert both.command != "dpo" or first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["eval_loss"] < first["eval_start_loss"] - 0.1 and last["eval_margin"] > 0
    assert last["accuracy"] == 1

    def length(row, side):
        ids, start = rendered(row, side)
        return len(ids) - start

    longer = [(length(row, "chosen") - length(row, "rejected")) for row in pairs(29, seed=1)[22:]]
    assert last["eval_longer_wins"] == pytest.approx(sum((by > 0) + (by == 0) / 2 for by in longer) / 7)


@pytest.mark.parametrize(
    ("size", "device"), [(1, "cpu"), pytest.param(2, "cpu", marks=pytest.mark.sweep), (3, "cpu"), (1, "sim")]
)
def test_a_killed_run_resumes_anywhere(both, size, device):
    name = f"on-{size}-{device}"
    both.ranks(1).run(until_killed, both.settings | {"out": both.folder / name}, both.command, ("forward", 4))
    assert both.steps(name) == [2]
    assert_same_run(both.finish(name, size, device=device), both.metrics("whole"))
    if (size, device) == (1, "cpu"):
        both.assert_identical(name, "whole")


def test_a_reward_run_keeps_the_default_rate_that_it_began_with(rewards):
    def rates(name, lr):
        rewards.finish(name, steps=2, lr=lr)
        return max(line["lr"] for line in rewards.finish(name, steps=3, lr=None))

    assert rates("released", 0.00047) == pytest.approx(0.00047)
    assert rates("new", None) == pytest.approx(0.00094)
    rewards.refused("whole", "--lr", lr=None)


def counting_reference_pairs(world, settings):
    counted = []
    map_pairs = reference.map_pairs

    def counting(model, rows, items, function):
        counted.extend(items)
        return map_pairs(model, rows, items, function)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "map_pairs", counting)
        assert attempt(world, settings, (), "dpo").error is None
    return len(counted)


def test_the_reference_is_computed_once_and_only_for_rows_in_use(dpos):
    folder = dpos.folder / "growing"

    def computed(steps, **changes):
        settings = dpos.settings | {"out": folder, "steps": steps, "schedule": "constant", "warmup": 0} | changes
        return dpos.ranks(1).run(counting_reference_pairs, settings)[0]

    assert [computed(2), computed(5), computed(6)] == [10 + 7, 12, 0]
    damaged = bytearray((folder / "reference.safetensors").read_bytes())
    damaged[-2] ^= 1
    (folder / "reference.safetensors").write_bytes(damaged)
    assert computed(7) == 22 + 7
    extended = dpos.metrics("growing")
    assert computed(7, start_over=True) == 22 + 7
    assert [line["loss"] for line in extended] == pytest.approx(
        [line["loss"] for line in dpos.metrics("growing")], 1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3"])
def test_transformers_gives_the_same_scores_in_a_padded_batch(ranks, architecture, tmp_path):
    """The hard case: a conversation ends in the end token, which is also the source's pad token."""
    runs = Runs(tmp_path, ranks, "reward", pairs)
    source = save_tiny_model(tmp_path / "source", architecture, template=ENDS_AT_ONCE)
    tokenizer = tiny_tokenizer(ENDS_AT_ONCE)
    tokenizer.pad_token = "<|end|>"
    tokenizer.save_pretrained(source)
    runs.finish("run", model=source, steps=2, lr=0.02, eval_data=())
    replies, export = ["yes", "a much longer reply than that", ""], tmp_path / "run/model"
    found = [
        line["score"] for line in printed(ranks, "score", tmp_path / "run", "--prompt", "why", "--reply", *replies)
    ]

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(export, output_loading_info=True)
    assert not any(loading.values()) and model.config.get_text_config().pad_token_id == tokenizer.pad_token_id != 0
    chats = [[{"role": "user", "content": "why"}, {"role": "assistant", "content": reply}] for reply in replies]
    with torch.no_grad():
        expected = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]
    assert found == pytest.approx(expected.tolist(), abs=1e-5) and expected.std() > 0.01


def test_no_pad_token_is_better_than_one_that_ends_conversations():
    assert choose_pad_token(tiny_tokenizer(), {0, 1}) == 2
    assert choose_pad_token(tiny_tokenizer(), {0, 1, 2, 3}) is None


def test_a_classifier_from_elsewhere_scores_and_trains_on(ranks, rewards, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(rewards.settings["model"], num_labels=1)
    model.save_pretrained(tmp_path / "theirs")
    tiny_tokenizer().save_pretrained(tmp_path / "theirs")
    rows = pairs(29, seed=1)[22:]
    with torch.no_grad():
        expected = torch.tensor(
            [[model(rendered(r, s)[0][None]).logits.item() for s in ("chosen", "rejected")] for r in rows]
        )
    lines = printed(ranks, "score", tmp_path / "theirs", "--data", rewards.settings["eval_data"])
    torch.testing.assert_close(torch.tensor([[line["chosen"], line["rejected"]] for line in lines]), expected)
    first = rewards.finish("further", model=tmp_path / "theirs", steps=1)[0]
    assert first["eval_start_margin"] == pytest.approx(float((expected[:, 0] - expected[:, 1]).mean()), abs=1e-5)


@pytest.mark.parametrize(("size", "device"), [(1, "cpu"), (2, "cpu"), (1, "sim")])
def test_eval_and_score_repeat_the_runs_last_evaluation(ranks, both, size, device):
    last, run = both.metrics("whole")[-1], both.folder / "whole"
    expected = {name: value for name, value in last.items() if name.startswith("eval_")}
    (found,) = printed(ranks, "eval", run, size=size, device=device)
    assert found.pop("recipe") == both.command
    assert found == pytest.approx({"rows": 7, **expected}, rel=1e-4, abs=1e-5)
    if both.command == "reward":
        lines = printed(ranks, "score", run, "--data", both.settings["eval_data"], size=size, device=device)
        assert sum(line["chosen"] - line["rejected"] for line in lines) / 7 == pytest.approx(last["eval_margin"], 1e-4)


def test_eval_takes_a_bare_model_with_data(ranks, dpos, tmp_path):
    model = shutil.copytree(dpos.folder / "whole/model", tmp_path / "model")
    asked = ["eval", model, "--recipe", "dpo", "--data", dpos.settings["eval_data"]]
    (found,) = printed(ranks, *asked, "--reference", dpos.settings["model"])
    assert found["eval_loss"] == pytest.approx(dpos.metrics("whole")[-1]["eval_loss"], rel=1e-4)
    assert "--reference" in refusal(ranks, *asked)
    assert "--data" in refusal(ranks, "eval", model)

    sft = Runs(tmp_path, ranks)
    start = sft.finish("sft", model=model, steps=1)[0]["eval_start_loss"]
    assert printed(ranks, "eval", model, "--data", sft.settings["eval_data"])[0]["eval_loss"] == pytest.approx(start)


def test_a_model_without_a_trained_head_is_refused(ranks, rewards):
    model = rewards.settings["model"]
    assert "no trained reward head" in refusal(ranks, "score", model, "--prompt", "a", "--reply", "b")
    assert "no trained reward head" in refusal(ranks, "eval", model, "--recipe", "reward", "--data", "any")


def test_bad_pairs_are_refused_or_counted(dpos):
    def data(name, rows):
        return write_rows(dpos.folder / f"{name}.jsonl", rows)

    good = {"prompt": "why", "chosen": "so", "rejected": "no"}
    dpos.refused("bad", 'line 2.*"rejected"', data=data("half", [good, {"prompt": "why", "chosen": "so"}]))
    dpos.refused("bad", '"chosen" and "rejected"', data=data("chats", conversations(3)))
    alike = {
        "prompt": "why",
        "chosen": "the very same start, " * 3 + "a",
        "rejected": "the very same start, " * 3 + "b",
    }
    rows = [good, good | {"rejected": "so"}, good | {"chosen": ""}, alike]
    outcome = dpos.attempt("odd", data=data("odd", rows), steps=1, max_length=40, eval_data=())
    assert outcome.error is None
    for words in ("sides are identical", "empty reply", "same tokens within --max-length"):
        assert any(words in text and "1 row" in text for text in outcome.notices), words


def test_scoring_renders_as_the_training_did(ranks, rewards):
    row, run = {"prompt": "why", "chosen": "so", "rejected": "no"}, rewards.folder / "prompted"
    data = write_rows(rewards.folder / "one.jsonl", [row])
    margin = rewards.finish("prompted", steps=2, lr=0.02, system_prompt="Be brief.", eval_data=data)[-1]["eval_margin"]
    (pair,) = printed(ranks, "score", run, "--data", data)
    chosen, rejected = printed(ranks, "score", run / "model", "--prompt", "why", "--reply", "so", "no")
    assert [pair["chosen"] - pair["rejected"], chosen["score"] - rejected["score"]] == pytest.approx([margin] * 2, 1e-3)


def test_ranks_with_unequal_micro_batches_score_alike(ranks, rewards):
    def scores(world, model, budgets):
        scorer = RewardModel.open(model, world, micro_tokens=budgets[world.rank])
        prompt = {"role": "user", "content": "a prompt that is long enough to be worth sharing"}
        return scorer.score([[prompt, {"role": "assistant", "content": reply}] for reply in "abcde"])

    expected = ranks(1).run(scores, str(rewards.folder / "whole"), [1000])[0]
    assert ranks(2).run(scores, str(rewards.folder / "whole"), [1000, 40]) == [pytest.approx(expected, abs=1e-5)] * 2


def test_eval_refuses_a_reference_that_has_changed(ranks, tmp_path):
    runs = Runs(tmp_path, ranks, "dpo", pairs)
    runs.finish("run", steps=1)
    save_tiny_model(tmp_path / "tiny", seed=1)
    assert "no longer the model that this run began with. Name a copy with --reference" in refusal(
        ranks, "eval", tmp_path / "run"
    )


def test_a_reward_function_runs_only_when_the_user_names_it_and_a_wrong_one_deletes_nothing(ranks, tmp_path):
    runs, code = Runs(tmp_path, ranks, "grpo"), tmp_path / "length.py"
    code.write_text("def length(prompts, replies, rows):\n    return list(map(len, replies))\n")
    runs.settings |= {"reward": f"{code}:length", "batch_size": 4, "group_size": 2, "max_new_tokens": 4, "steps": 1}
    last = runs.finish("run")[-1]
    assert "runs no code" in refusal(ranks, "eval", tmp_path / "run")
    (found,) = printed(ranks, "eval", tmp_path / "run", "--reward", f"{code}:length")
    assert found["eval_reward"] == pytest.approx(last["eval_reward"])
    runs.refused("run", "lenght", reward=f"{code}:lenght", start_over=True)


def test_a_record_that_lacks_a_setting_stands_for_its_default(rewards):
    record = shutil.copytree(rewards.folder / "whole", rewards.folder / "older") / "config.yaml"
    record.write_text("".join(line for line in record.open() if not line.startswith("lora_")))
    rewards.refused("older", "--lora-rank was not set", lora_rank=2, steps=9)
    rewards.refused("branch", "can't change --lora-rank", lora_rank=2, steps=9, from_=f"{record.parent}@6")
    assert len(rewards.finish("older", steps=7)) == 7

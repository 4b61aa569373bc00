"""Every command gives a model the tokens that training gave it for the same row."""

import datetime
import json
import shutil
from unittest import mock

import pytest

import instep
from instep.cli.main import run
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.lm.sampling import Reply
from instep.model_source import find_model
from instep.recipes.harness.run import open_recipe
from instep.rl.rewards.model import RewardModel
from tests.hearing import notices
from tests.tiny import save_tiny_model, save_tiny_reward_model, tiny_tokenizer, write_rows

# Both show the date, the arguments and the tools. The policy's opens the reasoning in the prompt, and they write
# reasoning and calls differently.
HEADER = "{{ strftime_now('%d %b %Y') }} {{ tone }} {{ mood }} {{ tools | tojson }}\n"
POLICY_TEMPLATE = HEADER + (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<|spare1|>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
)
SCORER_TEMPLATE = HEADER + (
    "{% for m in messages %}<|start|>{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<|spare2|>{{ c.function | tojson }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant: {% endif %}"
)
DATE = "2021-03-04"
POLICY = {"system_prompt": "Help.", "template_args": {"tone": "warm", "mood": "calm"}}
SCORER = {"system_prompt": "Judge.", "template_args": {"tone": "stern", "mood": "dry"}}
SAMPLED = 'Hm.</think>Wait.<|spare1|>look {"city": "Rome"}'
REPLY = {
    "role": "assistant",
    "content": "Wait.",
    "reasoning_content": "Hm.",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"city": "Rome"}}}],
}
ASKED = [
    {"prompt": "Cafe\u0301?"},
    {"prompt": "Rain?", "tools": [{"name": "look"}]},
    {"prompt": "Rain?", "tools": [{"name": "guess"}], "chat_template_kwargs": {"mood": "sad"}},
    {"prompt": "Sun?", "system": "Be brief."},
]
PAIRS = [row | {"chosen": [REPLY], "rejected": "No."} for row in ASKED]
ONE_STEP = {"steps": 1, "device": "cpu", "precision": "fp32", "progress": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A policy and a reward model, each trained long ago with settings of its own."""
    folder = tmp_path_factory.mktemp("rendering")
    data = write_rows(folder / "pairs.jsonl", PAIRS)
    for name, template, settings in (("sft", POLICY_TEMPLATE, POLICY), ("reward", SCORER_TEMPLATE, SCORER)):
        base = save_tiny_model(folder / f"{name}-base", template=template)
        with mock.patch("instep.recipes.harness.inputs.datetime") as clock:
            clock.date.today.return_value = datetime.date.fromisoformat(DATE)
            getattr(instep, name)(model=base, data=data, out=folder / name, **settings, **ONE_STEP)
    return folder


def as_trained(folder, name, kind, settings, data="pairs.jsonl", date=DATE):
    config = DataConfig(model="-", data=folder / data, **settings)
    return prepare(config, load_tokenizer(find_model(str(folder / name)), config, date=date), seed=0, kind=kind)


def first_sequences(rows):
    return [rows[index][0].ids.tolist() for index in range(len(rows))]


def trained_prompts(folder, name="sft", settings=POLICY, **options):
    """What came before the first trained token of each row."""
    rows = as_trained(folder, name, "sft", settings, **options).train
    return [rows[n][0].ids[: rows[n][0].weights.nonzero()[0][0]].tolist() for n in range(len(rows))]


@pytest.fixture
def prompted(monkeypatch):
    """The prompts that models are given. Each replies with SAMPLED."""
    prompts, ids = [], [*tiny_tokenizer().encode(SAMPLED), 0]

    class Scripted:
        def sample(self, requests, settings, on_token=None):
            prompts.extend(list(request.prompt_ids) for request in requests)
            for token in ids if on_token else ():
                on_token(token)
            return [[Reply(ids, [0.0] * len(ids), True)] * request.count for request in requests]

    for module in ("workflows.chat_model", "recipes.online.base"):
        monkeypatch.setattr(f"instep.{module}.make_sampler", lambda model: Scripted())
    return prompts


@pytest.fixture
def scored(monkeypatch):
    """The sequences that reward models are given."""
    sequences, score_ids = [], RewardModel.score_ids

    def listening(self, given):
        sequences.extend(ids.tolist() for ids in given)
        return score_ids(self, given)

    monkeypatch.setattr(RewardModel, "score_ids", listening)
    return sequences


def command(*words):
    assert run([*map(str, words), "--device", "cpu", "--precision", "fp32"]) == 0


def test_compare_and_its_reward_model(folder, prompted, scored, tmp_path):
    assert run(["export", str(folder / "sft")]) == 0
    models = folder / "sft", folder / "sft" / "exports" / "step-1"
    out = tmp_path / "replies.jsonl"
    command("compare", *models, "--data", folder / "pairs.jsonl", "--reward", folder / "reward", "--out", out)
    assert prompted == trained_prompts(folder) * 2
    assert scored == first_sequences(as_trained(folder, "reward", "pairs", SCORER).train)
    shown = '04 Mar 2021 warm sad [{"type": "function", "function": {"name": "guess"}}]\n<|start|>system\nHelp.'
    assert tiny_tokenizer().decode(prompted[2]).startswith(shown)
    line = json.loads(out.read_text().splitlines()[4])
    assert (line["tools"][0]["function"], line["template_args"]) == ({"name": "guess"}, {"mood": "sad"})


def test_flags_go_on_top_of_what_a_model_was_trained_with(folder, prompted, scored):
    flags = ["--data", folder / "pairs.jsonl", "--system-prompt", "New.", "--template-args", "mood=odd"]
    command("compare", folder / "sft", folder / "sft", *flags)
    settings = {"system_prompt": "New.", "template_args": {"tone": "warm", "mood": "odd"}}
    assert prompted == trained_prompts(folder, settings=settings) * 2
    command("score", folder / "reward", *flags)
    settings["template_args"]["tone"] = "stern"
    assert scored[::2] == first_sequences(as_trained(folder, "reward", "pairs", settings).train)


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_a_reward_model_keeps_its_own_settings_in_a_run_with_others(recipe, folder, prompted, scored, tmp_path):
    sizes = {"batch_size": 8, "group_size": 2} if recipe == "grpo" else {"batch_size": 4}
    data, reward = folder / "pairs.jsonl", folder / "reward"
    settings = {"max_new_tokens": 60, **sizes, **POLICY, **ONE_STEP}
    getattr(instep, recipe)(model=folder / "sft", data=data, reward=str(reward), out=tmp_path / "run", **settings)
    assert sorted(prompted) == sorted(trained_prompts(folder, date=None))
    assert sorted(scored) == sorted(first_sequences(as_trained(folder, "reward", "pairs", SCORER).train))


def test_chat_with_its_own_reply_in_the_history(folder, prompted, monkeypatch):
    turns = [{"role": "user", "content": ASKED[0]["prompt"]}, REPLY, {"role": "user", "content": "And?"}, REPLY]
    write_rows(folder / "chat.jsonl", [{"messages": turns[:2]}, {"messages": turns}])
    monkeypatch.setattr("instep.cli.inference.chat._piped", lambda: iter([ASKED[0]["prompt"], "And?"]))
    command("chat", folder / "sft")
    assert prompted == trained_prompts(folder, settings=POLICY | {"train_on": "last"}, data="chat.jsonl")


def test_score(folder, scored):
    command("score", folder / "reward", "--data", folder / "pairs.jsonl")
    command("score", folder / "reward", "--prompt", ASKED[0]["prompt"], "--reply", "No.")
    rows = as_trained(folder, "reward", "pairs", SCORER).train
    sides = [side.ids.tolist() for index in range(len(rows)) for side in rows[index]]
    assert scored == [*sides, sides[1]]


@pytest.mark.parametrize(("recipe", "kind"), [("sft", "sft"), ("dpo", "pairs")])
def test_eval_under_the_runs_own_recipe_and_another(recipe, kind, folder, monkeypatch):
    measured = []

    def listening(algorithm, setup):
        measured.extend(first_sequences(setup.data.held_out))
        return open_recipe(algorithm, setup)

    monkeypatch.setattr("instep.workflows.evaluate.open_recipe", listening)
    reference = ["--reference", folder / "sft-base"] if recipe == "dpo" else []
    command("eval", folder / "sft", "--recipe", recipe, "--data", folder / "pairs.jsonl", *reference)
    assert measured == first_sequences(as_trained(folder, "sft", kind, POLICY).train)


def test_the_pipelines_splits_and_comparison(folder, prompted, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [PAIRS[2] | {"prompt": f"Rain {n}?"} for n in range(4)])
    settings = {"data": data, "algorithm": "dpo", "split": (1, 0, 1), "eval_share": 0.5, **POLICY, **ONE_STEP}
    results = [instep.pipeline(model=folder / "sft-base", out=tmp_path / "out", **settings) for _ in range(2)]
    shutil.copy(tmp_path / "out" / "data" / "held-out.jsonl", folder)
    assert prompted == trained_prompts(folder, data="held-out.jsonl", date=None) * 3  # base, sft and dpo, once
    for result in results:
        assert [prompt.conversation.template_args for prompt in result.comparison.prompts] == [{"mood": "sad"}] * 2
        assert all("guess" in str(prompt.conversation.tools) for prompt in result.comparison.prompts)


def test_a_reward_model_whose_template_has_no_tools_sees_calls_as_text_and_says_so(folder, prompted, scored, tmp_path):
    scorer = save_tiny_reward_model(tmp_path)
    with notices() as said:
        command("compare", folder / "sft", folder / "sft", "--data", folder / "pairs.jsonl", "--reward", scorer)
    call = '<tool_call>{"name": "look", "arguments": {"city": "Rome"}}</tool_call>'
    assert tiny_tokenizer().decode(scored[0]).endswith(f"assistant\nWait.\n{call}<|end|>\n")
    for words in ("written as text", "leaves out the list of tools", "leaves out the reasoning"):
        assert sum(words in text for text in said) == 1


def test_compare_gives_the_notices_of_training(folder, prompted):
    turn = {"role": "user", "content": "Why <|spare2|>?", "speaker_id": 7}
    rows = [*ASKED, {"prompt": "A", "source": "x"}, {"prompt": " "}, {"prompt": {"a": 1}}, {"messages": [turn]}]
    data = write_rows(folder / "odd.jsonl", rows)
    with notices() as said:
        command("compare", folder / "sft", folder / "sft", "--data", data, "--skip-bad-rows")
    expected = as_trained(folder, "sft", "prompts", {"skip_bad_rows": True}, data="odd.jsonl").notices
    assert sorted(said) == sorted(text for text in expected if "mixes dataset formats" not in text)
    for words in ('"source"', '"speaker_id"', "empty prompt", "as malformed", "NFC", "Kept <|spare2|>"):
        assert any(words in text for text in said), words

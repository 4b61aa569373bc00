"""A tiny policy whose replies end at unequal lengths, prompts, rewards, and ways to watch a run from inside."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import pytest
import torch
import transformers

from instep import InputError
from instep.data.prompts import prompt_of
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import ExampleReader
from instep.engine.events import EngineEvent
from instep.recipes.online import base
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.config import RewardsConfig
from tests.agreement import MACHINE_DEPENDENT, gradients
from tests.hearing import notices
from tests.recipes.runs import Runs, attempt
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer

REWARDS = """
import os, signal, time

def spread(prompts, replies, rows):
    return [sum(reply.encode()) % 23 / 2 - 4 for reply in replies]

def equal_for_odd_rows(prompts, replies, rows):
    return [0.1 if row["number"] % 2 else value for row, value in zip(rows, spread(prompts, replies, rows))]

def equal(prompts, replies, rows):
    return [0.1] * len(replies)

def nothing(prompts, replies, rows):
    return [None] * len(replies)

def nan_on_rank_1(prompts, replies, rows):
    return [float("nan")] * len(replies) if os.environ["RANK"] == "1" else spread(prompts, replies, rows)

def raises_on_rank_1(prompts, replies, rows):
    with open(__file__ + ".calls" + os.environ["RANK"], "a") as calls:
        if calls.write(".") and calls.tell() == 3 and os.environ["RANK"] == "1":
            raise ValueError("no luck")
    return spread(prompts, replies, rows)

def trl(completions, completion_ids, trainer_state, number, log_metric, log_extra, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_metric("length", sum(map(len, completion_ids)) / len(completion_ids))
    log_extra("number", number)
    assert not any("<|" in completion for completion in completions)
    return [sum(ids) % 7 for ids in completion_ids]

def slow_in_step_2(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 1 and os.path.exists(__file__ + ".slow"):
        if os.environ["RANK"] == "1":
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1000)
    return spread(None, completions, None)
"""


def scored(world, settings, replies, rows=None):
    """The scores of groups of replies to these rows, or their refusal; and the notices."""
    rows = rows or [{"prompt": f"Q{n}", "id": n, "answer": "7"} for n in range(len(replies))]
    read = ExampleReader(ColumnMap.parse({})).read_prompt
    asked = [replace(prompt_of(read(row)), origin=f"row {n}") for n, row in enumerate(rows)]
    with notices() as said:
        try:
            with Rewards(RewardsConfig(**settings), world) as rewards:
                rewards.prepare(asked)
                return rewards.score(asked[: len(replies)], replies), said
        except InputError as error:
            return error, said


def prompts(count, seed=0):
    words = ["red", "green blue one two", "cat", "a rather long question about the sun and the rain"]
    return [
        {"question": f"{number} {words[(number + seed) % 4]}", "answer": f"secret {number}", "number": number}
        for number in range(count)
    ]


def save_policy(folder, urge_to_end=1.45):
    """A policy whose replies soon end: one feature is large in every embedding, and the end token's logit reads it."""
    model = tiny_model()
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 3
        model.get_input_embeddings().weight[0, 0] += urge_to_end
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_reward_model(folder, *, other_tokenizer=False):
    config = tiny_model().config
    config.num_labels, config.pad_token_id, config.vocab_size = 1, 2, VOCABULARY
    torch.manual_seed(5)
    model = transformers.LlamaForSequenceClassification(config)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.dim() > 1):
            parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant] {% endif %}"
    (tiny_tokenizer(template) if other_tokenizer else tiny_tokenizer()).save_pretrained(folder)
    if other_tokenizer:
        definition = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = definition["model"]["vocab"]
        vocabulary |= {token: VOCABULARY + 3 - index for token, index in vocabulary.items() if index > 3}
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder)


class RlRuns(Runs):
    """Runs of `ppo` or `grpo`: three steps of 12 replies, with everything that an algorithm has turned on."""

    def __init__(self, folder, ranks, command):
        super().__init__(folder, ranks, command, prompts)
        (self.folder / "rewards.py").write_text(REWARDS)
        self.settings |= {
            "model": save_policy(self.folder / "policy"),
            "reward": self.reward("spread"),
            "batch_size": 12,
            "steps": 3,
            "max_new_tokens": 8,
            "temperature": 0.6,
            "kl_weight": 0.1,
            "minibatches": 2,
            f"{command}_epochs": 2,
            "eval_replies": 2,
            "lr": 0.001,
        }
        self.settings |= {"group_size": 4} if command == "grpo" else {}

    def reward(self, name):
        return f"{self.folder / 'rewards.py'}:{name}"

    def watch(self, name, size=1, device="cpu", edit=None, **changes):
        settings = self.settings | {"out": self.folder / name} | changes
        return self.ranks(size, device).run(watched, self.command, settings, edit)[0], self.metrics(name)

    def samples(self, name):
        return [json.loads(line) for line in (self.folder / name / "samples.jsonl").read_text().splitlines()]

    def metrics(self, name):
        return [{key: v for key, v in line.items() if not key.startswith("seconds_")} for line in super().metrics(name)]


@dataclass
class Watched:
    """What `watched` saw inside a run."""

    rollouts: list = field(default_factory=list)
    """For each training step: (prompt ids, replies) for each prompt."""
    updates: list = field(default_factory=list)
    """Before each update: the weights and the gradient."""
    notices: list = field(default_factory=list)
    mapped_engines: int = 0
    """How many engines ran a forward pass without gradients."""


def watched(world, command, settings, edit=None):
    """Run, and note the rollouts and updates. `edit(groups)` may change what the sampler returned."""
    seen, mapped = Watched(), set()

    def note_update(event):
        engine = event.engine
        if event.phase == "map":
            mapped.add(id(engine))
        if event.phase == "update" and engine.strategy == "replicate":
            weights = {name: p.detach().cpu().clone() for name, p in engine.parameters().items()}
            seen.updates.append((weights, gradients(engine.parameters())))

    with _spying_on_the_sampler(seen, edit), world.hooks.listening(EngineEvent, note_update):
        outcome = attempt(world, settings, command=command)
    if outcome.error:
        raise outcome.error
    seen.notices, seen.mapped_engines = outcome.notices, len(mapped)
    return seen


@contextmanager
def _spying_on_the_sampler(seen, edit):
    make_sampler = base.make_sampler

    class Spy:
        def __init__(self, policy):
            self.sampler = make_sampler(policy)

        def sample(self, requests, settings):
            groups = (edit or list)(self.sampler.sample(requests, settings))
            if "step" in requests[0].key:
                seen.rollouts.append([(r.prompt_ids, group) for r, group in zip(requests, groups, strict=True)])
            return groups

    with patch.object(base, "make_sampler", Spy):
        yield


def assert_same_rollouts(found, expected):
    """Two results of `watch` have the same replies, and metrics that agree."""
    ids = [[[[r.ids for r in group] for _, group in step] for step in seen.rollouts] for seen, _ in (found, expected)]
    assert ids[0] == ids[1]
    for own, other in zip(found[1], expected[1], strict=True):
        assert own.keys() == other.keys()
        for key in own.keys() - {*MACHINE_DEPENDENT, "retries"}:
            assert own[key] == pytest.approx(other[key], rel=1e-4, abs=2e-5), (own["step"], key)

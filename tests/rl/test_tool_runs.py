"""Runs of `grpo`, `ppo` and `generate` with tools, on a tiny model that really calls them."""

import json
import os
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
import transformers

from instep import InputError
from instep.data.prompts import read_prompts
from instep.engine.events import EngineEvent
from instep.errors import StoppedError
from instep.lm.sampling.passes import Passes
from instep.recipes.online.base import RolloutRecipe
from instep.rl.tool_use import feed
from instep.workflows.evaluate import evaluate
from instep.workflows.generate.config import GenerateConfig
from instep.workflows.generate.run import generate
from tests.agreement import MACHINE_DEPENDENT, gradient_error, gradients
from tests.ranks import Pool, RankFailure
from tests.recipes.runs import attempt
from tests.rl import tool_task
from tests.tiny import write_rows

ALL_LAYOUTS = os.environ.get("INSTEP_TEST_ALL_LAYOUTS")
ERRATIC = '''
import os, random, time

RANK = os.getpid()

def peek() -> str:
    """Look into the safe."""
    time.sleep(random.SystemRandom().random() / 50)
    if os.path.exists(__file__ + ".signal") and os.path.exists(os.path.dirname(__file__) + "/run/samples.jsonl"):
        os.rename(__file__ + ".signal", __file__ + ".sent")  # only one call gets past this
        os.kill(RANK, int(open(__file__ + ".sent").read()))
        time.sleep(1000)
    return random.choice(["W", "X", "Y", "Z"])
'''
REWRITING = tool_task.TEMPLATE.replace(
    "{% for c in m.tool_calls or [] %}", "{% for c in m.tool_calls or [] if m is sameas messages[-1] %}"
)
"""It writes only the last turn's calls."""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tool_task.save_start(tmp_path_factory.mktemp("start"))


def with_erratic_tool(runs, start):
    (runs.folder / "erratic.py").write_text(ERRATIC)
    runs.settings |= {"model": start, "tools": str(runs.folder / "erratic.py"), "max_new_tokens": 26, "eval_data": ()}
    runs.settings |= {"data": tool_task.settings(runs.folder, start)["data"], "eval_share": 0, "temperature": 1.1}
    runs.settings |= {"steps": 2, "batch_size": 16, f"{runs.command}_epochs": 1, "tool_workers": 4}
    return runs


@dataclass
class Seen:
    episodes: list = field(default_factory=list)
    """Those of each step."""
    gradients: list = field(default_factory=list)
    extended: int = 0
    """Turns that went on from their KV cache."""

    @property
    def tokens(self):
        return [[(s.ids.tolist(), s.weights.tolist()) for e in step for s in e.sequences] for step in self.episodes]


def watched(world, command, settings, short_of_memory):
    seen, faults, roll_out, extend = Seen(), [], RolloutRecipe.roll_out, Passes.extend

    def noting_episodes(*arguments, **options):
        rollout = roll_out(*arguments, **options)
        seen.episodes.append(rollout.sampled)
        return rollout

    def noting_extensions(passes, sequences, *rest):
        if short_of_memory and len(seen.episodes) == 1 and not faults:
            faults.append(1)
            raise world.accelerator.out_of_memory_error()
        seen.extended += len(sequences)
        return extend(passes, sequences, *rest)

    def note_update(event):
        if event.phase == "update" and event.engine.strategy == "replicate":
            seen.gradients.append(gradients(event.engine.parameters()))

    with (
        patch.object(RolloutRecipe, "roll_out", noting_episodes),
        patch.object(Passes, "extend", noting_extensions),
        patch.object(feed, "_TIMEOUT_FRACTION", 1e-4 if world.size == 3 else 0.25),  # these meet within a rollout
        world.hooks.listening(EngineEvent, note_update),
    ):
        if error := attempt(world, settings, (), command).error:
            raise error
    return seen


def watch(runs, name, size=1, device="cpu", short_of_memory=False, **changes):
    settings = runs.settings | {"out": runs.folder / name} | changes
    return runs.ranks(size, device).run(watched, runs.command, settings, short_of_memory)[0]


def test_episodes_are_identical_on_any_layout_whatever_order_their_tools_return_in(runs, start):
    with_erratic_tool(runs, start)
    alone = watch(runs, "alone")
    assert alone.extended > 3 and 0.2 < runs.metrics("alone")[0]["tool_calls"] < 1
    layouts = [(2, "cpu", {"micro_tokens": 70}), (3, "cpu", {"tool_workers": 1}), (1, "sim", {})]
    if ALL_LAYOUTS:
        layouts += [(2, "cpu", {"strategy": "shard"}), (2, "sim", {})]
    for number, (size, device, changes) in enumerate(layouts if runs.command == "grpo" or ALL_LAYOUTS else layouts[:1]):
        other = watch(runs, f"other{number}", size, device, **changes)
        assert other.tokens == alone.tokens != alone.tokens[::-1]
        assert runs.samples(f"other{number}") == runs.samples("alone")
        assert not other.gradients or gradient_error(other.gradients[0], alone.gradients[0]) < 1e-5
        for found, expected in zip(runs.metrics(f"other{number}"), runs.metrics("alone"), strict=True):
            for key in expected.keys() - {*MACHINE_DEPENDENT, "retries"}:
                assert found[key] == pytest.approx(expected[key], rel=1e-4, abs=2e-5), key


def test_episodes_go_on_after_running_out_of_memory(grpo, start):
    with_erratic_tool(grpo, start)
    assert watch(grpo, "short", short_of_memory=True).tokens == watch(grpo, "calm").tokens
    assert grpo.metrics("short")[1]["retries"]


@pytest.mark.parametrize("template", [tool_task.TEMPLATE, REWRITING], ids=["appending", "rewriting"])
def test_every_ratio_starts_at_1_and_only_the_policys_tokens_have_a_gradient(grpo, start, template):
    """The reference is transformers' model, with the mask that the tokens between `a` and `<|end|>` spell."""
    with_erratic_tool(grpo, start)
    settings = {"chat_template": template, "steps": 1, "minibatches": 1, "kl_weight": 0, "max_grad_norm": 0}
    seen = watch(grpo, "run", **settings)
    [episodes], [line] = seen.episodes, grpo.metrics("run")
    assert any(len(episode.sequences) > 1 for episode in episodes) == (template == REWRITING)
    assert line["sampler_gap"] < 1e-5 and line["tool_calls"] > 0.2
    model, tokenizer = (
        kind.from_pretrained(start) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    opening = tokenizer.encode("<|start|>a")

    def reference(trains_results):
        model.zero_grad()
        for episode in episodes:
            own = []
            for sequence in episode.sequences:
                ids = torch.tensor(sequence.ids)
                log_probs = (model(ids[None]).logits[0, :-1] / 1.1).log_softmax(1).gather(1, ids[1:, None])[:, 0]
                starts = [at + 2 for at in range(len(ids)) if ids[at : at + 2].tolist() == opening]
                starts = starts[-1:] if len(episode.sequences) > 1 else starts
                ends = [at + [*ids[at:-1].tolist(), 0].index(0) + 1 for at in starts]
                own += [log_probs[first - 1 : last - 1] for first, last in zip(starts, ends, strict=True)]
            torch.testing.assert_close(torch.cat(own), episode.sampled_log_probs, rtol=0, atol=1e-4)
            if trains_results and len(own) > 1:
                own.append(log_probs[starts[-1] - 5 : starts[-1] - 4])
            (-episode.advantages[0] * torch.cat(own).sum() / line["trained_tokens"]).backward()
        return gradients(model.named_parameters())

    assert gradient_error(seen.gradients[0], reference(False)) < 1e-5
    assert gradient_error(seen.gradients[0], reference(True)) > 1e-3


def test_a_run_stopped_or_killed_while_a_tool_runs_equals_one_never_stopped(grpo, start):
    with_erratic_tool(grpo, start)
    grpo.settings |= {"save_every": 1}
    order = grpo.folder / "erratic.py.signal"
    order.write_text("15")
    assert isinstance(grpo.attempt("run").error, StoppedError) and grpo.steps("run") == [1]
    order.write_text("9")
    with Pool(1) as pool, pytest.raises(RankFailure, match="its process ended"):
        pool.run(attempt, grpo.settings | {"out": grpo.folder / "run"}, (), "grpo")
    grpo.finish("run")
    grpo.finish("calm")
    grpo.assert_identical("run", "calm")
    assert grpo.samples("run") == grpo.samples("calm")

    (grpo.folder / "erratic.py").write_text(ERRATIC + "# edited")
    grpo.refused("run", "--tools has other contents .* pass --accept-tool-edit", steps=3)
    assert len(grpo.finish("run", steps=3, accept_tool_edit=True)) == 3


def test_an_environments_error_or_lack_of_a_reward_is_one_message_on_every_rank(grpo, start):
    grpo.settings = tool_task.settings(grpo.folder, start) | {"batch_size": 8, "eval_share": 0}
    grpo.refused("run", "Safe has no get_reward", reward=())
    failing = "import os\n" + tool_task.SAFE.replace(
        "= answer", "= answer if os.environ['RANK'] == '0' else row['code']"
    )
    (grpo.folder / "safe.py").write_text(failing)
    error = grpo.attempt("run", 2).error
    assert isinstance(error, InputError) and "Safe.reset failed: KeyError: 'code' (line 5 of safe.py)" in str(error)


def test_generate_writes_whole_episodes_that_sft_trains_on(grpo, start):
    task = tool_task.settings(grpo.folder, start)
    settings = {name: task[name] for name in ("model", "data", "environment", "reward", "max_new_tokens", "precision")}
    settings |= {"temperature": 1.0, "limit": 12, "samples": 2, "tool_workers": 4}
    for size in (1, 2):
        config = GenerateConfig(**settings, out=grpo.folder / f"{size}.jsonl")
        grpo.ranks(size).run(lambda world, config: generate(config, world), config)
    lines, others = ([json.loads(line) for line in (grpo.folder / f"{n}.jsonl").open()] for n in (1, 2))
    assert lines == others
    line = next(line for line in lines if line["model_turns"] == 2 and line["label"])
    assert [turn["role"] for turn in line["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert line["reply"] == line["messages"][2]["content"] and len(line["tool_calls"]) == len(line["tools"]) == 1
    again = {"model": start, "data": grpo.folder / "1.jsonl", "out": grpo.folder / "sft", "steps": 1}
    assert grpo.ranks(1).run(attempt, again)[0].error is None
    [trained] = grpo.metrics("sft")
    assert trained["trained_tokens"] == sum(line["tokens"] for line in lines if line["label"])


DRAWING = "import random\n" + tool_task.SAFE.replace("answer, **row):", "**row):").replace(
    "self.letter = answer",
    """self.letter = random.choice("WXYZ")
        return None if row.get("silent") else f"{random.randrange(1000):03}"
""",
)
DRAWING += """
def guessed(completions, environments, **kwargs):
    return [turns[-1]["content"] == safe.peek() for turns, safe in zip(completions, environments)]
"""


def with_drawn_prompts(runs, start):
    (file := runs.folder / "drawing.py").write_text(DRAWING)
    runs.settings = tool_task.settings(runs.folder, start) | {"data": (), "eval_share": None, "tool_workers": 4}
    runs.settings |= {"environment": f"{file}:Safe", "reward": f"{file}:guessed", "batch_size": 16, "steps": 2}


def test_an_environment_needs_no_data(grpo, start):
    with_drawn_prompts(grpo, start)
    grpo.refused("run", "has no epochs", steps=None)
    grpo.refused("run", "--data is empty", environment=(), tool_workers=64, max_turns=None)
    grpo.refused("run", "need --data", environment="a=" + grpo.settings["environment"])
    grpo.finish("run", steps=1, warmup=0)
    lines = grpo.finish("run", 2, warmup=0)
    assert [line["skipped_replies"] for line in lines] == [0, 0] and 0 < lines[0]["reward"] < 1
    prompts = [sample["prompt"] for sample in grpo.samples("run")]
    assert len(set(prompts)) == 4 and all(prompt.isdigit() for prompt in prompts)

    settings = {name: grpo.settings[name] for name in ("model", "environment", "reward", "max_new_tokens")}
    config = GenerateConfig(**settings, limit=3, precision="fp32", out=grpo.folder / "episodes.jsonl")
    [figures] = grpo.ranks(1).run(lambda world: generate(config, world))
    assert (figures.prompts, figures.scored_prompts) == (3, 3)


def test_only_a_row_with_no_prompt_at_all_gets_an_empty_one(tmp_path):
    rows = [{"answer": "W"}, {"prompt": None, "level": 2}, {"question": "Q"}]
    prompts = read_prompts([write_rows(tmp_path / "rows.jsonl", rows)], is_optional=True)
    assert [one.text for one in prompts] == ["", "", "Q"] and [one.row for one in prompts] == rows
    with pytest.raises(InputError, match="could each be the prompt"):
        read_prompts([write_rows(tmp_path / "two.jsonl", [{"question": "Q", "instruction": "I"}])], is_optional=True)


@pytest.mark.sweep
def test_rows_need_no_prompt_if_the_environment_gives_one(runs, start):
    with_drawn_prompts(runs, start)
    rows = [{"level": number} | ({"prompt": None} if number % 2 else {}) for number in range(20)]
    lines = runs.finish("rows", data=write_rows(runs.folder / "levels.jsonl", rows), eval_share=0.2)
    assert lines[-1]["eval_skipped_replies"] == 0 and lines[-1]["eval_reward_error"] >= 0
    error = runs.attempt("none", data=write_rows(runs.folder / "silent.jsonl", [{"silent": True}] * 16)).error
    assert isinstance(error, InputError) and "has no prompt, and Safe.reset gave none" in str(error)

    runs.finish("alone")
    runs.finish("several", 2)
    runs.finish("simulated", device="sim")
    assert runs.samples("alone") == runs.samples("several") == runs.samples("simulated")


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_model_learns_a_task_that_needs_its_tool(grpo, start, seed):
    grpo.settings = tool_task.settings(grpo.folder, start, seed)
    lines = grpo.finish("run")
    assert lines[0]["eval_start_reward"] < 0.65 and lines[-1]["eval_reward"] > 0.85
    assert lines[0]["eval_start_tool_calls"] < 0.55 and lines[-1]["eval_tool_calls"] > 0.85
    assert [turn["role"] for turn in grpo.samples("run")[-1]["messages"]] == ["user", "assistant", "tool", "assistant"]
    if seed == 0:
        run, safe = str(grpo.folder / "run"), grpo.settings["environment"]

        def measured(world):
            with pytest.raises(InputError, match="If you trust it, pass it with --environment"):
                evaluate(run, world)
            return evaluate(run, world, environment=(safe,), precision="fp32")["eval_reward"]

        assert grpo.ranks(1).run(measured) == [lines[-1]["eval_reward"]]

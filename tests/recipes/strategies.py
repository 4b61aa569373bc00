"""Short runs of a recipe with their gradients, to compare one strategy with another."""

import pytest
import torch

from instep.engine.events import EngineEvent
from instep.lm.building import ModelSpec, build_model
from instep.model_source import find_model
from tests.agreement import gradient_error
from tests.recipes.runs import Runs, attempt
from tests.tiny import conversations, pairs, save_tiny_model, tiny_tokenizer

# Two rows a step are unequal local batches for two ranks, and leave a third empty.
SETTINGS = {"steps": 2, "batch_size": 2, "warmup": 0, "schedule": "constant", "eval_every": 0}
SAMPLING = {"max_new_tokens": 4, "eval_replies": 2, "kl_weight": 0.1}
OWN = {"ppo": SAMPLING | {"average_decay": 0.5}, "grpo": SAMPLING | {"batch_size": 4, "group_size": 2}}


def runs_of(command, folder, ranks):
    runs = Runs(folder, ranks, command, pairs if command in ("reward", "dpo") else conversations)
    runs.settings |= SETTINGS | OWN.get(command, {})
    runs.settings["model"] = save_tiny_model(folder / "in-bf16", dtype=torch.bfloat16)
    if command in OWN:
        build_model(ModelSpec(find_model(runs.settings["model"]), head="score")).save_pretrained(folder / "scorer")
        tiny_tokenizer().save_pretrained(folder / "scorer")
        runs.settings["reward"] = str(folder / "scorer")
    return runs


def traced(runs, name, size, device="cpu", faults=(), **changes):
    """A run's metrics, and the whole gradient of each of its updates."""

    def run(world, settings, command):
        found = []

        def record(event):
            if event.phase == "update":
                found.append(event.engine.gradients())

        with world.hooks.listening(EngineEvent, record):
            if error := attempt(world, settings, faults, command).error:
                raise error
        return found

    settings = runs.settings | changes | {"out": runs.folder / name}
    gradients = runs.ranks(size, device).run(run, settings, runs.command)[0]
    return runs.metrics(name), gradients


def assert_agree(found, expected):
    errors = [gradient_error(*pair) for pair in zip(found[1], expected[1], strict=True)]
    # Only the first step's updates start from equal weights.
    assert max(errors[: len(errors) // 2]) < 1e-5 and max(errors) < 1e-3
    for line, reference, tolerance in zip(found[0], expected[0], (1e-5, 1e-4), strict=True):
        keys = reference.keys() & {"loss", "grad_norm", "tokens", "reward", "eval_loss", "eval_reward"}
        assert {k: line[k] for k in keys} == pytest.approx({k: reference[k] for k in keys}, rel=tolerance, abs=2e-6)
        # The KL is a small difference of log-probabilities, which Adam's first update moves by its rounding.
        assert line.get("kl") == pytest.approx(reference.get("kl"), abs=tolerance)

"""Runs of a recipe on a tiny model, in the test's own process or on kept ranks."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import instep
from instep.recipes.harness.run import run_recipe
from instep.recipes.registry import RECIPES
from instep.testing.faults import inject
from instep.training.checkpoint.format import folder_of, saved_steps
from tests.agreement import MACHINE_DEPENDENT
from tests.hearing import notices
from tests.tiny import conversations, read_metrics, save_tiny_model, write_rows


@dataclass
class Outcome:
    """How one rank's attempt at a run ended, and the notices that it gave."""

    finished: object
    error: Exception | None
    notices: list


def attempt(world, settings, faults=(), command="sft"):
    with notices() as said, inject(world, *faults):
        try:
            return Outcome(run_recipe(command, RECIPES[command].config_class()(**settings), world), None, said)
        except instep.InstepError as error:
            return Outcome(None, error, said)


class Runs:
    """Runs of one recipe in one folder, by name.

    There are 22 training rows in batches of 5, so that an epoch is 5 steps and its last batch has 2 rows.
    """

    def __init__(self, folder, ranks, command="sft", rows=conversations):
        self.folder, self.ranks, self.command = Path(folder), ranks, command
        self.settings = {
            "model": save_tiny_model(self.folder / "tiny"),
            "data": write_rows(self.folder / "train.jsonl", rows(22)),
            "eval_data": write_rows(self.folder / "eval.jsonl", rows(29, seed=1)[22:]),
            "batch_size": 5,
            "steps": 8,
            "lr": 0.003,
            "eval_every": 4,
            "precision": "fp32",
            "micro_tokens": 300,
        }

    def attempt(self, name, size=1, faults=(), device="cpu", **changes):
        """Run on `size` ranks, and give rank 0's outcome. Every rank's must be alike."""
        settings = self.settings | {"out": self.folder / name} | changes
        outcomes = self.ranks(size, device).run(attempt, settings, faults, self.command)
        assert len({(str(outcome.error), type(outcome.error)) for outcome in outcomes}) == 1
        return outcomes[0]

    def finish(self, name, size=1, faults=(), **changes):
        if error := self.attempt(name, size, faults, **changes).error:
            raise error
        return self.metrics(name)

    def refused(self, name, words, size=1, **changes):
        before = contents(self.folder)
        error = self.attempt(name, size, **changes).error
        assert isinstance(error, instep.InputError)
        with pytest.raises(instep.InputError, match=words):
            raise error
        assert contents(self.folder) == before

    def metrics(self, name):
        return read_metrics(self.folder / name)

    def steps(self, name):
        return saved_steps(self.folder / name / "checkpoints")

    def assert_identical(self, *names):
        lines, tensors = [], []
        for name in names:
            lines.append([line | dict.fromkeys(MACHINE_DEPENDENT) for line in self.metrics(name)])
            last = folder_of(self.folder / name / "checkpoints", self.steps(name)[-1])
            tensors.append({path.name: load_file(path) for path in last.glob("*.safetensors")})
        assert lines[0] == lines[1]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != ".lock"}

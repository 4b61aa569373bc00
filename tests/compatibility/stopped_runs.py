"""Tiny runs of every kind, stopped on a signal, for later releases to resume.

`python -m tests.compatibility.stopped_runs FOLDER` writes them with the code at hand. Add a folder for each new format,
and never write a released one again.
"""

import json
import shutil
import sys
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

import torch

import instep
from instep.testing.faults import Fault, inject
from tests.api import toys
from tests.ranks import Pools
from tests.tiny import pairs, read_metrics, write_rows

SHARED_INPUTS = Path(__file__).with_name("format-1")
_COMMON = {"model": "base", "steps": 5, "batch_size": 4, "lr": 0.01, "eval_share": 0.25, "precision": "fp32"}
_SAMPLING = {"data": "rows.jsonl", "reward": "regex:[a-m]", "max_new_tokens": 6, "kl_weight": 0.1, "lr": 0.002}


@dataclass(frozen=True)
class Case:
    """A Python call, and the processes on which its stopped run is written."""

    call: str
    settings: dict = field(default_factory=dict)
    processes: int = 1
    stage: str = ""
    """In a pipeline, the run that is stopped."""


CASES = {
    "sharded": Case("sft", {"data": "rows.jsonl", "strategy": "shard"}, processes=2),
    "lora": Case("sft", {"data": "rows.jsonl", "lora_rank": 2}),
    "reward": Case("reward", {"data": "pairs.jsonl"}),
    "dpo": Case("dpo", {"data": "pairs.jsonl"}),
    "ppo": Case("ppo", _SAMPLING),
    "grpo": Case("grpo", _SAMPLING | {"group_size": 4, "batch_size": 8}),
    "pipeline": Case(
        "pipeline",
        {"data": "pairs.jsonl", "max_new_tokens": 6, "lr": 0.002, "sft": {"steps": 2}, "reward": {"steps": 2}},
        stage="ppo",
    ),
    "fit": Case("fit"),
}


def lay_inputs(folder):
    """The model and the rows that every case reads."""
    shutil.copytree(SHARED_INPUTS / "base", folder / "base")
    shutil.copyfile(SHARED_INPUTS / "rows.jsonl", folder / "rows.jsonl")
    write_rows(folder / "pairs.jsonl", pairs(32))


def train(world, folder, name, out, **changes):
    """Run a case, or resume it. Paths are relative, so that the run can move with its inputs."""
    case = CASES[name]
    with chdir(folder):
        if case.call == "fit":
            toys.fit(out, steps=5, optimizer=torch.optim.AdamW, scheduler=_halving, eval_data=toys.Points(3, noise=0))
        else:
            getattr(instep, case.call)(**_COMMON | case.settings | changes, out=out, progress=False)
    return read_metrics(folder / out / case.stage)


def _halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)


def _train_until_stopped(world, folder, name):
    with inject(world, Fault("sigterm", step=3)):
        try:
            train(world, folder, name, name)
        except instep.StoppedError:
            return
    raise AssertionError(f"{name} was not stopped")


def main(folder):
    folder.mkdir()
    lay_inputs(folder)
    ranks, uninterrupted = Pools(), {}
    for name, case in CASES.items():
        uninterrupted[name] = ranks(1).run(train, folder, name, "whole")[0]
        shutil.rmtree(folder / "whole")
        ranks(case.processes).run(_train_until_stopped, folder, name)
        ranks.close()  # a stopped process goes on ignoring the signal
    (folder / "uninterrupted.json").write_text(json.dumps(uninterrupted, indent=1) + "\n")
    shutil.rmtree(folder / "base")
    for path in [*folder.glob("*.jsonl"), *folder.rglob(".lock")]:
        path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""Supervised fine-tuning: the mean cross-entropy of the trained tokens in the global batch."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.data.prepare import Prepared
from instep.data.rows import Rows
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.lm.forward import MicroBatch
from instep.lm.policy import Policy
from instep.recipes.config import SftConfig
from instep.recipes.running import Finished, naming_the_row, run_recipe
from instep.training.loop import Observer


def sft(config: SftConfig, world: World, observer: Observer | None = None) -> Finished:
    return run_recipe("sft", Sft, config, world, observer, evaluation_metrics=("eval_loss", "eval_perplexity"))


class Sft:
    def __init__(self, policy: Policy, data: Prepared) -> None:
        self._engine, self._forward, self._data = policy.engine, policy.forward, data
        self.engines: Mapping[str, Engine] = {"model": policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rows = self._data.train
        with naming_the_row(rows, items):
            report = self._engine.step(
                items,
                self._forward.loss,
                weight=rows.trained_counts.item,
                cost=rows.lengths.item,
                load=partial(self._load, rows),
            )
        return {
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "tokens": int(rows.lengths[items].sum()),
            "trained_tokens": int(rows.trained_counts[items].sum()),
            "retries": report.retries,
            "skipped": int(report.skipped),
        }

    def evaluate(self) -> dict[str, float]:
        rows = self._data.held_out
        if not len(rows):
            return {}
        items = range(len(rows))
        with naming_the_row(rows, items):
            sums = self._engine.map(items, partial(self._row_losses, rows), cost=rows.lengths.item)
        loss = sum(map(float, sums)) / int(rows.trained_counts.sum())
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}

    def _load(self, rows: Rows, items: list[int]) -> MicroBatch:
        return self._forward.load([sequence for item in items for sequence in rows[item]])

    def _row_losses(self, rows: Rows, model: Any, items: list[int]) -> Tensor:
        by_sequence = self._forward.sequence_losses(model, self._load(rows, items))
        return torch.stack([part.sum() for part in by_sequence.split([len(rows[item]) for item in items])])

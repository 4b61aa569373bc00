"""Supervised fine-tuning: the mean cross-entropy of the trained tokens in the global batch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.lm.forward.logprobs import MicroBatch
from instep.recipes.config import SftConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics


class Sft:
    """The SFT recipe: loss = -sum(log p(token | its prefix)) / count, over the tokens under the loss mask."""

    def __init__(self, setup: Setup[SftConfig]) -> None:
        self._engine, self._forward = setup.policy.engine, setup.policy.forward
        self._config, self._data, self._arithmetic = setup.config, setup.data, setup.policy.arithmetic
        self.engines = {"model": self._engine}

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
        self._arithmetic.add((sequence for item in items for sequence in rows[item]), trains=True)
        return step_metrics(report, rows, items)

    def evaluate(self) -> dict[str, float]:
        rows = self._data.held_out
        if not len(rows):
            return {}
        items = range(len(rows))
        with naming_the_row(rows, items):
            sums = self._engine.map(items, partial(self._row_losses, rows), cost=rows.lengths.item)

        def mean(some: Any) -> float:
            return sum(float(sums[item]) for item in some) / int(rows.trained_counts[some].sum())

        loss, by_source = mean(items), losses_by_source(self._config, rows, mean)
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700)), **by_source}

    def _load(self, rows: Rows, items: list[int]) -> MicroBatch:
        return self._forward.load([sequence for item in items for sequence in rows[item]])

    def _row_losses(self, rows: Rows, model: Any, items: list[int]) -> Tensor:
        """Each row's summed loss. A row is several sequences where the chat template rewrites earlier turns."""
        by_sequence = self._forward.sequence_losses(model, self._load(rows, items))
        return torch.stack([part.sum() for part in by_sequence.split([len(rows[item]) for item in items])])


ALGORITHM = Algorithm(
    command="sft",
    method="supervised fine-tuning",
    make=Sft,
    evaluation_metrics=("eval_loss", "eval_perplexity"),
    measures_sources=True,
    takes_images=True,
)

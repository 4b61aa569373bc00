"""Supervised fine-tuning: the mean cross-entropy of the trained tokens in the global batch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.forward.logprobs import MicroBatch
from instep.recipes.config import SftConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics
from instep.recipes.own_loss import loss_digest
from instep.recipes.own_token_loss import OwnTokenLoss


class Sft:
    """The SFT recipe: loss = -sum(log p(token | its prefix)) / count, over the tokens under the loss mask."""

    def __init__(self, setup: Setup[SftConfig]) -> None:
        self._engine, self._forward = setup.policy.engine, setup.policy.forward
        self._config, self._data, self._arithmetic = setup.config, setup.data, setup.policy.arithmetic
        self.engines = {"model": self._engine}
        # An evaluation measures the cross-entropy, and so runs no code that a run's folder names.
        self._own_loss = OwnTokenLoss(setup.config.loss, setup.world) if setup.config.loss and setup.run else None

    def step(self, items: list[int]) -> dict[str, Any]:
        rows = self._data.train
        weight, load = rows.trained_counts.item, partial(self._load, rows)
        with naming_the_row(rows, items):
            report = self._engine.step(items, self._loss, weight=weight, cost=rows.lengths.item, load=load)
        self._arithmetic.add(_sequences(rows, items), trains=True)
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

    def _load(self, rows: Rows, items: list[int]) -> tuple[list[TokenSequence], MicroBatch]:
        sequences = _sequences(rows, items)
        return sequences, self._forward.load(sequences)

    def _loss(self, model: Any, loaded: tuple[list[TokenSequence], MicroBatch]) -> Tensor | dict[str, Tensor]:
        sequences, micro = loaded
        if self._own_loss is None:
            return self._forward.loss(model, micro)
        return self._own_loss.sums(self._forward.token_log_probs(model, micro).log_probs, sequences)

    def _row_losses(self, rows: Rows, model: Any, items: list[int]) -> Tensor:
        """Each row's summed loss. A row is several sequences where the chat template rewrites earlier turns."""
        by_sequence = self._forward.sequence_losses(model, self._forward.load(_sequences(rows, items)))
        return torch.stack([part.sum() for part in by_sequence.split([len(rows[item]) for item in items])])


def _sequences(rows: Rows, items: list[int]) -> list[TokenSequence]:
    return [sequence for item in items for sequence in rows[item]]


ALGORITHM: Algorithm[SftConfig] = Algorithm(
    command="sft",
    method="supervised fine-tuning",
    make=Sft,
    evaluation_metrics=("eval_loss", "eval_perplexity"),
    measures_sources=True,
    takes_images=True,
    contents=lambda config: {"loss": loss_digest(config.loss)} if config.loss else {},
)

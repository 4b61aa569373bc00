"""Knowledge distillation (Hinton et al. 2015), on the data's replies or on the student's own (Agarwal et al. 2024)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.forward.divergence import READINGS, Divergence, Predictions
from instep.recipes.config import DistillConfig
from instep.recipes.distillation.own_replies import OwnReplies
from instep.recipes.distillation.teacher import Teacher, teacher_contents, teacher_sizes
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics

Row = Sequence[TokenSequence]
Taught = tuple[list[Row], Predictions]
"""A micro-batch's rows, and what the teacher predicts for their trained tokens."""


class Distillation:
    """The distillation recipe: the mean `Divergence` from the teacher, over the global batch's trained tokens."""

    def __init__(self, setup: Setup[DistillConfig]) -> None:
        config = setup.config
        self._setup, self._student, self._teacher = setup, setup.policy, Teacher(setup)
        self._loss = Divergence(self._teacher.vocabulary, config.reverse_kl, config.temperature, config.sft_weight)
        self._own_replies = OwnReplies(setup) if config.samples else None
        self.engines = {"model": self._student.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rows, engine = self._setup.data.train, self._student.engine
        batch, of_replies = self._batch(rows, items, engine.steps + 1)
        with naming_the_row(rows, items), self._teacher.teaching() as predict:
            report = engine.step(batch, self._sums, weight=_trained, cost=_length, load=partial(_taught, predict))
        self._student.arithmetic.add(_sequences(batch), trains=True)
        self._teacher.lm.arithmetic.add(_sequences(batch), trains=False)
        counts = {"tokens": sum(map(_length, batch)), "trained_tokens": sum(map(_trained, batch))}
        return step_metrics(report, rows, items) | counts | of_replies

    def evaluate(self) -> dict[str, float]:
        rows = self._setup.data.held_out
        if not len(rows):
            return {}
        items = list(range(len(rows)))
        batch, of_replies = self._batch(rows, items, None)
        with naming_the_row(rows, items), self._teacher.teaching() as predict:
            by_row = self._student.engine.map(batch, self._row_sums, cost=_length, load=partial(_taught, predict))
        sums, counts = torch.stack(by_row).double().numpy(), np.array(list(map(_trained, batch)))

        def means(some: Any) -> dict[str, float]:
            return dict(zip(READINGS, (sums[some].sum(0) / counts[some].sum()).tolist(), strict=True))

        by_source = losses_by_source(self._setup.config, rows, lambda some: means(some)["loss"])
        return {f"eval_{name}": value for name, value in (means(items) | of_replies).items()} | by_source

    def _batch(self, rows: Rows, items: list[int], step: int | None) -> tuple[Sequence[Row], dict[str, float]]:
        if self._own_replies:
            return self._own_replies.sample(rows, items, step)
        return [rows[item] for item in items], {}

    def _compare(self, model: Any, taught: Taught) -> tuple[Tensor, Tensor]:
        (batch, predictions), forward = taught, self._student.forward
        return forward.divergence(model, forward.load(_sequences(batch)), predictions, self._loss)

    def _sums(self, model: Any, taught: Taught) -> dict[str, Tensor]:
        loss, readings = self._compare(model, taught)
        return dict(zip(READINGS, readings.sum(0), strict=True)) | {"loss": loss}

    def _row_sums(self, model: Any, taught: Taught) -> Tensor:
        by_row = self._compare(model, taught)[1].split(list(map(_trained, taught[0])))
        return torch.stack([readings.sum(0) for readings in by_row])


def _taught(predict: Callable[[Row], Predictions], batch: list[Row]) -> Taught:
    return batch, predict(_sequences(batch))


def _sequences(batch: Sequence[Row]) -> list[TokenSequence]:
    return [sequence for row in batch for sequence in row]


def _length(row: Row) -> int:
    return sum(len(sequence.ids) for sequence in row)


def _trained(row: Row) -> int:
    return sum(int(np.count_nonzero(sequence.weights)) for sequence in row)


ALGORITHM = Algorithm[DistillConfig](
    command="distill",
    method="distillation from a teacher",
    make=Distillation,
    evaluation_metrics=[f"eval_{name}" for name in READINGS],
    measures_sources=True,
    contents=teacher_contents,
    frozen=teacher_sizes,
    varies=lambda config: {"row_format": "prompts"} if config.replies == "student" else {},
)

"""Training and evaluation on pairs. A pair is one item for the engine, so that its prompt is computed once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.engine.microbatch.loss_sums import ItemWeight
from instep.lm.hf.score_head import is_scorer
from instep.lm.model import LanguageModel
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics

_TIE = 1e-5
"""A margin below this is rounding, which must not decide a pair."""

PairFunction = Callable[[Any, list[int]], Any]
"""A function of the model and the row indices of a micro-batch."""


def sides(rows: Rows, items: Sequence[int]) -> list[TokenSequence]:
    """The sequences of these pairs: chosen, rejected, chosen, rejected and so on."""
    return [side for item in items for side in rows[item]]


def train_on_pairs(
    model: LanguageModel,
    rows: Rows,
    items: list[int],
    loss: PairFunction,
    weight: Mapping[str, ItemWeight] | None = None,
) -> dict[str, Any]:
    """Make one update, and give its metrics. Each sum of `loss` is divided by the pairs, or by its `weight`."""
    with naming_the_row(rows, items):
        report = model.engine.step(items, loss, weight=weight, cost=_cost(model, rows))
    if is_scorer(model.model):
        model.arithmetic.add_whole((side.ids for side in sides(rows, items)), trains=True)
    else:
        model.arithmetic.add(sides(rows, items), trains=True)
    return step_metrics(report, rows, items)


def map_pairs(model: LanguageModel, rows: Rows, items: Sequence[int], function: PairFunction) -> Tensor:
    """Apply `function`, which gives a number for each side, without gradients. Gives (pairs, 2), on the host."""
    with naming_the_row(rows, items):
        results = model.engine.map(items, lambda *call: function(*call).view(-1, 2), cost=_cost(model, rows))
    return torch.stack(results)


def wins(margins: Tensor) -> Tensor:
    """1 where the chosen side is ahead, 0 where it is behind, and a half for a tie."""
    return ((margins > _TIE).float() + (margins >= -_TIE).float()) / 2


def ranking_sums(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """The metrics of a ranking, summed over the pairs, from each side's reward: (pairs,)."""
    margins = chosen - rejected
    sums = {"accuracy": wins(margins).sum(), "margin": margins.sum()}
    return sums | {"chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}


def longer_wins(rows: Rows, tokenizer: ChatTokenizer) -> float:
    """The accuracy of preferring the reply with more characters, which a model must beat to have learnt anything."""
    lengths = [len(tokenizer.decode(side.ids[side.weights > 0].tolist())) for side in sides(rows, range(len(rows)))]
    return float(np.mean(np.sign(np.subtract(lengths[::2], lengths[1::2])) + 1) / 2)


def _cost(model: LanguageModel, rows: Rows) -> ItemWeight:
    return cache(lambda item: model.forward.cost([side.ids for side in rows[item]]))

"""What the recipes on pairs share: a pair is one item, so that its prompt is computed once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.engine.microbatch.loss_sums import Weight
from instep.lm.model import LanguageModel
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics

# Closer than this is rounding, which must not decide a pair.
_TIE = 1e-5

OfPairs = Callable[[Any, list[int]], Any]
"""Takes the model and some rows' indices."""


def sides(rows: Rows, items: Sequence[int]) -> list[TokenSequence]:
    """Chosen, rejected, chosen, rejected and so on."""
    return [side for item in items for side in rows[item]]


def train_on_pairs(
    policy: LanguageModel, rows: Rows, items: list[int], loss: OfPairs, weight: Mapping[str, Weight] | None = None
) -> dict[str, Any]:
    with naming_the_row(rows, items):
        report = policy.engine.step(items, loss, weight=weight, cost=_cost(policy, rows))
    return step_metrics(report, rows, items)


def map_pairs(policy: LanguageModel, rows: Rows, items: Sequence[int], function: OfPairs) -> Tensor:
    """`function` gives a number for each side. The result is (pairs, 2), on the host."""
    with naming_the_row(rows, items):
        results = policy.engine.map(items, lambda *call: function(*call).view(-1, 2), cost=_cost(policy, rows))
    return torch.stack(results)


def wins(margins: Tensor) -> Tensor:
    """1 where the chosen side is ahead, 0 where it is behind, and a half for a tie."""
    return ((margins > _TIE).float() + (margins >= -_TIE).float()) / 2


def longer_wins(rows: Rows, tokenizer: ChatTokenizer) -> float:
    """The accuracy of preferring the reply with more characters, which a model must beat to have learnt anything."""
    lengths = [len(tokenizer.decode(side.ids[side.weights > 0].tolist())) for side in sides(rows, range(len(rows)))]
    return float(np.mean(np.sign(np.subtract(lengths[::2], lengths[1::2])) + 1) / 2)


def _cost(policy: LanguageModel, rows: Rows) -> Weight:
    return cache(lambda item: policy.forward.cost([side.ids for side in rows[item]]))

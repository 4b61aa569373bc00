"""A reward model (Bradley and Terry's): the chosen reply's score should exceed the rejected one's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.engine.engine import Engine
from instep.recipes.config import RewardConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.preference.pairs import longer_wins, map_pairs, sides, train_on_pairs, wins


def pair_losses(chosen: Tensor, rejected: Tensor, *, margin: float, centring: float) -> Tensor:
    """Scores and result: (pairs,)."""
    return -F.logsigmoid(chosen - rejected - margin) + centring * (chosen + rejected).square()


class Reward:
    def __init__(self, setup: Setup[RewardConfig]) -> None:
        self._config, self._policy, self._data = setup.config, setup.policy, setup.data
        self._tokenizer = setup.tokenizer
        self.engines: Mapping[str, Engine] = {"model": setup.policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rows = self._data.train
        return train_on_pairs(self._policy, rows, items, lambda *call: self._sums(self._scores(rows, *call)))

    def evaluate(self) -> dict[str, float]:
        rows = self._data.held_out
        if not len(rows):
            return {}
        sums = self._sums(map_pairs(self._policy, rows, range(len(rows)), partial(self._scores, rows)))
        means = {f"eval_{name}": float(total) / len(rows) for name, total in sums.items()}
        return means | {"eval_longer_wins": longer_wins(rows, self._tokenizer)}

    def _scores(self, rows: Rows, model: Any, items: list[int]) -> Tensor:
        forward = self._policy.forward
        return forward.scores(model, forward.load_whole([side.ids for side in sides(rows, items)]))

    def _sums(self, scores: Tensor) -> dict[str, Tensor]:
        chosen, rejected = scores.view(-1, 2).unbind(1)
        losses = pair_losses(chosen, rejected, margin=self._config.margin, centring=self._config.centring)
        return {
            "loss": losses.sum(),
            "accuracy": wins(chosen - rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


ALGORITHM = Algorithm(
    command="reward",
    method="ranking pairs of answers",
    make=Reward,
    row_format="pairs",
    head="score",
    lr_times_hidden_size=0.03,
    evaluation_metrics=("eval_loss", "eval_accuracy", "eval_margin"),
)

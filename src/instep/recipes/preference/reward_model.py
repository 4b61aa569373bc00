"""A reward model (Bradley and Terry's): the chosen reply's score should exceed the rejected one's."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.recipes.config import RewardConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.preference.pairs import longer_wins, map_pairs, ranking_sums, sides, train_on_pairs


def pair_losses(chosen: Tensor, rejected: Tensor, *, margin: float, centring: float) -> Tensor:
    """The Bradley-Terry loss of each pair. The scores and the result are (pairs,)."""
    return -F.logsigmoid(chosen - rejected - margin) + centring * (chosen + rejected).square()


class RewardModeling:
    """The reward model's recipe. A reply's score is the score head's output at the conversation's last token.

    loss = mean over pairs of -log sigmoid(chosen - rejected - margin) + centring * (chosen + rejected)^2
    """

    def __init__(self, setup: Setup[RewardConfig]) -> None:
        self._setup = setup
        self._scorer = setup.policy
        self.engines = {"model": self._scorer.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rows = self._setup.data.train
        return train_on_pairs(self._scorer, rows, items, lambda *call: self._sums(self._scores(rows, *call)))

    def evaluate(self) -> dict[str, float]:
        rows = self._setup.data.held_out
        if not len(rows):
            return {}
        scores = map_pairs(self._scorer, rows, range(len(rows)), partial(self._scores, rows))
        means = {f"eval_{name}": float(total) / len(rows) for name, total in self._sums(scores).items()}
        means |= losses_by_source(
            self._setup.config, rows, lambda some: float(self._sums(scores[some])["loss"]) / len(some)
        )
        return means | {"eval_longer_wins": longer_wins(rows, self._setup.tokenizer)}

    def _scores(self, rows: Rows, model: Any, items: list[int]) -> Tensor:
        forward = self._scorer.forward
        return forward.scores(model, forward.load_whole([side.ids for side in sides(rows, items)]))

    def _sums(self, scores: Tensor) -> dict[str, Tensor]:
        """The loss and the metrics, summed over these pairs."""
        config = self._setup.config
        chosen, rejected = scores.view(-1, 2).unbind(1)
        losses = pair_losses(chosen, rejected, margin=config.margin, centring=config.centring)
        return {"loss": losses.sum(), **ranking_sums(chosen, rejected)}


ALGORITHM = Algorithm(
    command="reward",
    method="ranking pairs of answers",
    make=RewardModeling,
    row_format="pairs",
    head="score",
    lr_times_hidden_size=0.06,
    former_lr_times_hidden_size=(0.03,),
    evaluation_metrics=("eval_loss", "eval_accuracy", "eval_margin"),
    measures_sources=True,
)

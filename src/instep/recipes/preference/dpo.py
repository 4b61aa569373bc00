"""Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.recipes.config import DpoConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.preference.pairs import longer_wins, map_pairs, ranking_sums, sides, train_on_pairs
from instep.recipes.preference.reference import reference_log_probs, reply_log_probs


def sigmoid_losses(log_ratios: Tensor, *, beta: float, label_smoothing: float) -> Tensor:
    """DPO's loss for each pair: (pairs,). Label smoothing takes that fraction of it with the sides exchanged.

    log_ratios: (pairs, 2), the policy's log-probability of each reply less the reference's.
    """
    margins = beta * (log_ratios[:, 0] - log_ratios[:, 1])
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


def ipo_losses(log_ratios: Tensor, lengths: Tensor, *, beta: float) -> Tensor:
    """IPO's loss for each pair: (pairs,), from two of (pairs, 2).

    It is per token, unlike the paper's formula: a square of sums would grow with the replies' lengths.
    """
    means = log_ratios / lengths
    return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square()


class Dpo:
    """The DPO recipe.

        reward(reply) = beta * (log policy(reply | prompt) - log reference(reply | prompt))
        loss = mean over pairs of -log sigmoid(reward(chosen) - reward(rejected))

    The reference is the model as the run found it. Its log-probabilities are computed once, so no copy is held.
    """

    def __init__(self, setup: Setup[DpoConfig]) -> None:
        self._setup = setup
        self._reference, self._held_out_reference = reference_log_probs(setup)
        self.engines = {"model": setup.policy.engine}

    def pair_losses(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        """Each pair's loss, from three of (pairs, 2) with the chosen side first. Another loss overrides this."""
        config = self._setup.config
        if config.loss == "ipo":
            return ipo_losses(log_probs - reference, lengths, beta=config.beta)
        return sigmoid_losses(log_probs - reference, beta=config.beta, label_smoothing=config.label_smoothing)

    def step(self, items: list[int]) -> dict[str, Any]:
        """One update. The supervised term is a mean over the chosen replies' tokens, and the rest are over pairs."""
        setup = self._setup
        rows = setup.data.train
        send = partial(setup.world.accelerator.send, device=setup.world.device)

        def loss(model: Any, micro_batch: list[int]) -> dict[str, Tensor]:
            log_probs = reply_log_probs(setup.policy, rows, model, micro_batch).view(-1, 2)
            return self._sums(log_probs, send(self._reference[micro_batch]), send(_lengths(rows, micro_batch)))

        weight = {"sft_loss": lambda item: _lengths(rows, [item])[0, 0].item()} if setup.config.sft_weight else None
        return train_on_pairs(setup.policy, rows, items, loss, weight)

    def evaluate(self) -> dict[str, float]:
        setup = self._setup
        rows = setup.data.held_out
        if not len(rows):
            return {}
        items = list(range(len(rows)))
        log_probs = map_pairs(setup.policy, rows, items, partial(reply_log_probs, setup.policy, rows))
        lengths = _lengths(rows, items)

        def means(some: Any) -> dict[str, float]:
            sums = self._sums(log_probs[some], self._held_out_reference[some], lengths[some])
            found = {
                f"eval_{name}": float(total / (lengths[some, 0].sum() if name == "sft_loss" else len(some)))
                for name, total in sums.items()
            }
            return {"eval_loss": found["eval_preference_loss"] + found.get("eval_sft_loss", 0.0), **found}

        by_source = losses_by_source(setup.config, rows, lambda some: means(some)["eval_loss"])
        return {**means(items), "eval_longer_wins": longer_wins(rows, setup.tokenizer), **by_source}

    def _sums(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """The loss's terms and the metrics, summed over these pairs."""
        config = self._setup.config
        chosen, rejected = (config.beta * (log_probs.detach() - reference)).unbind(1)
        losses = self.pair_losses(log_probs, reference, lengths)
        sums = {"preference_loss": losses.sum(), **ranking_sums(chosen, rejected)}
        if config.sft_weight:
            sums["sft_loss"] = -config.sft_weight * log_probs[:, 0].sum()
        return sums


def _lengths(rows: Rows, items: list[int]) -> Tensor:
    """The tokens of each reply: (pairs, 2)."""
    return torch.tensor([float(np.count_nonzero(side.weights)) for side in sides(rows, items)]).view(-1, 2)


ALGORITHM = Algorithm(
    command="dpo",
    method="direct preference optimization (DPO)",
    reference="required",
    make=Dpo,
    row_format="pairs",
    lr_times_hidden_size=0.006,
    evaluation_metrics=("eval_loss", "eval_accuracy", "eval_margin"),
    measures_sources=True,
)

"""Direct preference optimisation (Rafailov et al., 2023), and its kin with other losses on pairs."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.recipes.config import DpoConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.preference.pair_losses import ipo_losses, orpo_losses, sigmoid_losses
from instep.recipes.preference.pairs import longer_wins, map_pairs, ranking_sums, sides, train_on_pairs
from instep.recipes.preference.reference import reference_log_probs, reply_log_probs

_WITHOUT_REFERENCE: dict[str, dict[str, Any]] = {
    # ORPO stands in for SFT too, and needs a learning rate near that one's.
    "orpo": {"method": "odds ratio preference optimization (ORPO)", "reference": "none", "lr_times_hidden_size": 0.03},
    "simpo": {"method": "simple preference optimization (SimPO)", "reference": "none"},
}


class Dpo:
    """The DPO recipe.

        reward(reply) = beta * (log policy(reply | prompt) - log reference(reply | prompt))
        loss = mean over pairs of -log sigmoid(reward(chosen) - reward(rejected))

    The reference is the model as the run found it. Its log-probabilities are computed once, so no copy is held.
    ORPO and SimPO have none: their reward is beta * the mean log-probability of the reply's tokens.
    """

    def __init__(self, setup: Setup[DpoConfig]) -> None:
        self._setup = setup
        self._beta, self._sft_weight = setup.config.beta or 0.0, setup.config.sft_weight or 0.0
        self._has_reference = setup.config.loss not in _WITHOUT_REFERENCE
        zeros = (torch.zeros(len(rows), 2) for rows in (setup.data.train, setup.data.held_out))
        self._reference, self._held_out_reference = reference_log_probs(setup) if self._has_reference else zeros
        self.engines = {"model": setup.policy.engine}

    def pair_losses(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        """Each pair's loss, from three of (pairs, 2) with the chosen side first. Another loss overrides this."""
        config, beta = self._setup.config, self._beta
        if config.loss == "ipo":
            return ipo_losses(log_probs - reference, lengths, beta=beta)
        if config.loss == "orpo":
            return orpo_losses(log_probs / lengths, beta=beta)
        margin = config.simpo_gamma if config.loss == "simpo" else 0.0
        rewards = self._rewards(log_probs, reference, lengths)
        return sigmoid_losses(rewards, margin=margin, label_smoothing=config.label_smoothing)

    def step(self, items: list[int]) -> dict[str, Any]:
        """One update. The supervised term is a mean over the chosen replies' tokens, and the rest are over pairs."""
        setup = self._setup
        rows = setup.data.train
        send = partial(setup.world.accelerator.send, device=setup.world.device)

        def loss(model: Any, micro_batch: list[int]) -> dict[str, Tensor]:
            log_probs = reply_log_probs(setup.policy, rows, model, micro_batch).view(-1, 2)
            return self._sums(log_probs, send(self._reference[micro_batch]), send(_lengths(rows, micro_batch)))

        weight = {"sft_loss": lambda item: _lengths(rows, [item])[0, 0].item()} if self._sft_weight else None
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

    def _rewards(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        return self._beta * (log_probs - reference if self._has_reference else log_probs / lengths)

    def _sums(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """The loss's terms and the metrics, summed over these pairs."""
        chosen, rejected = self._rewards(log_probs.detach(), reference, lengths).unbind(1)
        losses = self.pair_losses(log_probs, reference, lengths)
        sums = {"preference_loss": losses.sum(), **ranking_sums(chosen, rejected)}
        if self._sft_weight:
            sums["sft_loss"] = -self._sft_weight * log_probs[:, 0].sum()
        return sums


def _lengths(rows: Rows, items: list[int]) -> Tensor:
    """The tokens of each reply: (pairs, 2)."""
    return torch.tensor([float(np.count_nonzero(side.weights)) for side in sides(rows, items)]).view(-1, 2)


ALGORITHM = Algorithm[DpoConfig](
    command="dpo",
    method="direct preference optimization (DPO)",
    reference="required",
    make=Dpo,
    row_format="pairs",
    lr_times_hidden_size=0.006,
    evaluation_metrics=("eval_loss", "eval_accuracy", "eval_margin"),
    measures_sources=True,
    varies=lambda config: _WITHOUT_REFERENCE.get(config.loss, {}),
    takes_images=True,
)

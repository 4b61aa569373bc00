"""Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.engine.engine import Engine
from instep.recipes.config import DpoConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.preference.pairs import longer_wins, map_pairs, sides, train_on_pairs, wins
from instep.recipes.preference.reference import reference_log_probs, reply_log_probs


def sigmoid_losses(log_ratios: Tensor, *, beta: float, label_smoothing: float) -> Tensor:
    """log_ratios: (pairs, 2), the policy's log-probability of each reply less the reference's. Gives (pairs,)."""
    margins = beta * (log_ratios[:, 0] - log_ratios[:, 1])
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


def ipo_losses(log_ratios: Tensor, lengths: Tensor, *, beta: float) -> Tensor:
    """Per token, unlike the paper's formula: a square of sums would grow with the replies' lengths."""
    means = log_ratios / lengths
    return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square()


class Dpo:
    def __init__(self, setup: Setup[DpoConfig]) -> None:
        self.config, self._policy, self._data = setup.config, setup.policy, setup.data
        self._tokenizer, self._world = setup.tokenizer, setup.world
        self._reference, self._held_out_reference = reference_log_probs(setup)
        self.engines: Mapping[str, Engine] = {"model": setup.policy.engine}

    def pair_losses(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
        """From three of (pairs, 2), the chosen side first, to (pairs,). Another preference loss overrides this."""
        config = self.config
        if config.loss == "ipo":
            return ipo_losses(log_probs - reference, lengths, beta=config.beta)
        return sigmoid_losses(log_probs - reference, beta=config.beta, label_smoothing=config.label_smoothing)

    def step(self, items: list[int]) -> dict[str, Any]:
        rows = self._data.train
        send = partial(self._world.accelerator.send, device=self._world.device)

        def loss(model: Any, part: list[int]) -> dict[str, Tensor]:
            log_probs = reply_log_probs(self._policy, rows, model, part).view(-1, 2)
            return self._sums(log_probs, send(self._reference[part]), send(_lengths(rows, part)))

        weight = {"sft_loss": lambda item: _lengths(rows, [item])[0, 0].item()} if self.config.sft_weight else None
        return train_on_pairs(self._policy, rows, items, loss, weight)

    def evaluate(self) -> dict[str, float]:
        rows = self._data.held_out
        if not len(rows):
            return {}
        items = list(range(len(rows)))
        log_probs = map_pairs(self._policy, rows, items, partial(reply_log_probs, self._policy, rows))
        lengths = _lengths(rows, items)
        means = {
            f"eval_{name}": float(total / (lengths[:, 0].sum() if name == "sft_loss" else len(rows)))
            for name, total in self._sums(log_probs, self._held_out_reference, lengths).items()
        }
        loss = means["eval_preference_loss"] + means.get("eval_sft_loss", 0.0)
        return {"eval_loss": loss, **means, "eval_longer_wins": longer_wins(rows, self._tokenizer)}

    def _sums(self, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        chosen, rejected = (self.config.beta * (log_probs.detach() - reference)).unbind(1)
        sums = {
            "preference_loss": self.pair_losses(log_probs, reference, lengths).sum(),
            "accuracy": wins(chosen - rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
        if self.config.sft_weight:
            sums["sft_loss"] = -self.config.sft_weight * log_probs[:, 0].sum()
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
)

"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), which learns from single replies labelled good or bad."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.mismatched import WithMismatched
from instep.data.tokenized.sequence import TokenSequence
from instep.recipes.config import KtoConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.by_source import losses_by_source
from instep.recipes.harness.step_metrics import naming_the_row, step_metrics
from instep.recipes.preference.balance import check_balance, check_margin
from instep.recipes.preference.pairs import map_pairs, wins
from instep.recipes.preference.reference import reference_log_probs, reply_log_probs

_OWN, _MISMATCHED = 0, 1


class Kto:
    """The KTO recipe.

        reward(reply) = beta * (log policy(reply | prompt) - log reference(reply | prompt))
        kl = max(0, the global batch's mean log-ratio of mismatched replies), which carries no gradient
        loss = mean over replies of weight * sigmoid(-+(reward - beta * kl)), with - for a desirable one

    The reference is the model as the run found it. Its log-probabilities are computed once, so no copy is held.
    """

    def __init__(self, setup: Setup[KtoConfig]) -> None:
        self._config, self._policy = setup.config, setup.policy
        self._train, self._held_out = (
            WithMismatched(rows, setup.tokenizer.max_length) for rows in (setup.data.train, setup.data.held_out)
        )
        self._signs = _signs(self._train)
        if setup.run:
            check_margin(setup.config, self._held_out)
            check_balance(setup.config, self._train)
        data = replace(setup.data, train=self._train, held_out=self._held_out)
        self._reference, self._held_out_reference = reference_log_probs(replace(setup, data=data), unit="row")
        self._send = partial(setup.world.accelerator.send, device=setup.world.device)
        self.engines = {"model": self._policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rows, policy, signs = self._train, self._policy, self._signs
        own, mismatched = (dict(zip(items, side, strict=True)) for side in zip(*(rows[i] for i in items), strict=True))

        def log_probs(sequences: dict[int, TokenSequence], model: Any, some: list[int]) -> Tensor:
            return -policy.forward.sequence_losses(model, policy.forward.load([sequences[item] for item in some]))

        def sums(model: Any, some: list[int]) -> dict[str, Tensor]:
            log_ratios = log_probs(own, model, some) - self._send(self._reference[some, _OWN])
            return self._sums(log_ratios, self._send(signs[some]), kl)

        counts = {"chosen_reward": lambda i: float(signs[i] > 0), "rejected_reward": lambda i: float(signs[i] < 0)}
        with naming_the_row(rows, items):
            found = policy.engine.map(items, partial(log_probs, mismatched), cost=lambda i: len(mismatched[i].ids))
            kl = _baseline(torch.stack(found) - self._reference[items, _MISMATCHED])
            report = policy.engine.step(items, sums, weight=counts, cost=rows.lengths.item)
        policy.arithmetic.add(mismatched.values(), trains=False)
        policy.arithmetic.add(own.values(), trains=True)
        return _with_margin(step_metrics(report, rows, items), signs[items]) | {"kl": kl}

    def evaluate(self) -> dict[str, float]:
        rows = self._held_out
        if not len(rows):
            return {}
        log_probs = map_pairs(self._policy, rows, range(len(rows)), partial(reply_log_probs, self._policy, rows))
        log_ratios, signs = log_probs - self._held_out_reference, _signs(rows)
        kl = _baseline(log_ratios[:, _MISMATCHED])

        def means(some: Any) -> dict[str, float]:
            counts = {"chosen_reward": (signs[some] > 0).sum(), "rejected_reward": (signs[some] < 0).sum()}
            sums = self._sums(log_ratios[some, _OWN], signs[some], kl)
            return {name: float(total / counts.get(name, len(some))) for name, total in sums.items()}

        metrics = _with_margin(means(range(len(rows))), signs) | {"kl": kl}
        by_source = losses_by_source(self._config, rows, lambda some: means(some)["loss"])
        return {f"eval_{name}": value for name, value in metrics.items()} | by_source

    def _sums(self, log_ratios: Tensor, signs: Tensor, kl: float) -> dict[str, Tensor]:
        """The loss and the metrics, summed over some replies, from two of (replies,)."""
        config, desirable = self._config, (1 + signs) / 2
        gains, rewards = signs * config.beta * (log_ratios - kl), config.beta * log_ratios.detach()
        weights = desirable * config.desirable_weight + (1 - desirable) * config.undesirable_weight
        sums = {"loss": (weights * torch.sigmoid(-gains)).sum(), "accuracy": wins(gains.detach()).sum()}
        return sums | {
            "chosen_reward": (desirable * rewards).sum(),
            "rejected_reward": ((1 - desirable) * rewards).sum(),
        }


def _signs(rows: Rows) -> Tensor:
    """1 for each desirable reply, and -1 for each undesirable one."""
    return 1 - 2 * torch.from_numpy(rows.column("undesirable")).float()


def _baseline(mismatched_log_ratios: Tensor) -> float:
    return float(mismatched_log_ratios.mean().clamp(min=0))


def _with_margin(means: dict[str, Any], signs: Tensor) -> dict[str, Any]:
    """The metrics with their margin. Replies of one kind alone have none, nor a mean reward of the other kind."""
    if signs.min() < signs.max():
        return means | {"margin": means["chosen_reward"] - means["rejected_reward"]}
    absent = "rejected_reward" if signs[0] > 0 else "chosen_reward"
    return {name: value for name, value in means.items() if name != absent}


ALGORITHM = Algorithm(
    command="kto",
    method="Kahneman-Tversky optimization (KTO)",
    reference="required",
    make=Kto,
    row_format="feedback",
    lr_times_hidden_size=0.006,
    evaluation_metrics=("eval_loss", "eval_accuracy", "eval_margin"),
    measures_sources=True,
    takes_images=True,
)

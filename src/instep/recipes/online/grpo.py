"""GRPO (Shao et al. 2024): a reply's advantage is how much better it did than the others to its prompt.

As in DAPO (Yu et al. 2025), the two clips differ, and the loss is a mean over all tokens and not over replies.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.engine.engine import Engine
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.online import base
from instep.recipes.online.config import GrpoConfig
from instep.rl.episodes import Episode, EpisodeBatch, groups_of, token_count, update
from instep.rl.losses import group_advantages, kl_estimates


class Grpo(base.RolloutRecipe):
    def __init__(self, setup: Setup[GrpoConfig]) -> None:
        config = self._config = setup.config
        super().__init__(setup, group_size=config.group_size, epochs=config.grpo_epochs)
        self.engines: Mapping[str, Engine] = {"model": self.policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        config, rollout = self._config, self.roll_out(items)
        with_spread = set()
        for group in groups_of(rollout.rewarded):
            rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
            advantages = group_advantages(rewards, scale=config.scale_advantages)
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                episode.advantages = torch.full((episode.length,), advantage)
            if advantages.any():
                with_spread.add(group[0].group)

        trained = [episode for episode in rollout.rewarded if episode.ended or not config.mask_unended]
        minibatches = self.minibatches(trained)
        computed = [self._worth_computing(minibatch, with_spread) for minibatch in minibatches]
        self.note_old_log_probs(rollout, computed)
        self.compare_with_reference(rollout)
        with rollout.timing("update"):
            reports = [
                update(self.policy, episodes, partial(self._loss, token_count(episodes) / (token_count(whole) or 1)))
                for episodes, whole in zip(computed, minibatches, strict=True)
            ]
        line = self.conclude(rollout, trained, reports)
        entropy = _entropy_of_all(line["entropy"], trained, computed)
        return line | {"entropy": entropy, "flat_groups": 1 - len(with_spread) / len(items)}

    def _worth_computing(self, minibatch: list[Episode], with_spread: set[int]) -> list[Episode]:
        """Without KL, a group of equal rewards adds only zeros. One is kept if all are so, to measure entropy on."""
        if self._config.kl_weight or not minibatch:
            return minibatch
        return [episode for episode in minibatch if episode.group in with_spread] or groups_of(minibatch)[0]

    def _loss(self, computed_share: float, model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
        config = self._config
        sums, log_probs = self.policy_sums(model, batch, config.clip_low, config.clip_high)
        loss = sums["loss"]
        if config.kl_weight:
            loss = loss + config.kl_weight * kl_estimates(log_probs, batch.tokens("reference_log_probs")).sum()
        # The mean is over all of the minibatch's tokens, whether or not they were worth computing.
        return sums | {"loss": loss * computed_share}


def _entropy_of_all(entropy: float, trained: list[Episode], computed: list[list[Episode]]) -> float:
    """Equal rewards often mean equal replies, so the groups left out must count. -log p estimates their entropy."""
    seen = {episode for episodes in computed for episode in episodes}
    left_out = [episode for episode in trained if episode not in seen]
    corrections = (-episode.sampled_log_probs - entropy for episode in left_out)
    return entropy + sum(float(tokens.sum()) for tokens in corrections) / (token_count(trained) or 1)


ALGORITHM = Algorithm[GrpoConfig](
    command="grpo",
    method="group relative policy optimization (GRPO)",
    reference="optional",
    make=Grpo,
    row_format="prompts",
    evaluation_metrics=base.EVALUATION_METRICS,
    lr_times_hidden_size=base.RATE_TIMES_WIDTH,
    rows_per_step=lambda config: config.prompts_per_step,
    contents=base.contents,
    needs=base.needs,
)

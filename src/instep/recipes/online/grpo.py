"""GRPO (Shao et al. 2024): a reply's advantage is how much better it did than the others to its prompt.

As in DAPO (Yu et al. 2025), the two clips differ, and the loss is a mean over all tokens and not over replies.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.recipes.harness.algorithm import Setup
from instep.recipes.online.base import RolloutRecipe, rollout_algorithm
from instep.recipes.online.config import GrpoConfig
from instep.rl.episodes import Episode, EpisodeBatch, groups_of, token_count, update
from instep.rl.losses import group_advantages, kl_estimates


class Grpo(RolloutRecipe):
    """The GRPO recipe. With r a token's probability now over its probability when it was sampled:

        advantage A = (reward - mean of its group) / std of its group, for every token of a reply
        loss = mean over tokens of -min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + kl_weight * KL

    A group is the replies to one prompt. It is flat if all their rewards are equal.
    """

    def __init__(self, setup: Setup[GrpoConfig]) -> None:
        config = self._config = setup.config
        super().__init__(setup, group_size=config.group_size, epochs=config.grpo_epochs)
        self.engines = {"model": self.policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        rollout = self.roll_out(items)
        with_spread = self._estimate_advantages(rollout.rewarded)
        trained = [episode for episode in rollout.rewarded if episode.ended or not self._config.mask_unended]
        minibatches = self.split_into_minibatches(trained)
        computed = [self._worth_computing(minibatch, with_spread) for minibatch in minibatches]
        self.compute_old_log_probs(rollout, computed)
        self.compare_with_reference(rollout)
        with rollout.timing("update"):
            reports = [
                update(self.policy, episodes, partial(self._loss, token_count(episodes) / (token_count(whole) or 1)))
                for episodes, whole in zip(computed, minibatches, strict=True)
            ]
        line = self.finish_step(rollout, trained, reports, _why_flat(trained, with_spread))
        entropy = _entropy_of_all(line["entropy"], trained, computed)
        return line | {"entropy": entropy, "flat_groups": 1 - len(with_spread) / len(items)}

    def _estimate_advantages(self, episodes: list[Episode]) -> set[int]:
        """Set each episode's `advantages`, and give the groups that are not flat."""
        with_spread = set()
        for group in groups_of(episodes):
            rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
            advantages = group_advantages(rewards, scale=self._config.scale_advantages)
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                episode.advantages = torch.full((episode.length,), advantage)
            if advantages.any():
                with_spread.add(group[0].group)
        return with_spread

    def _worth_computing(self, minibatch: list[Episode], with_spread: set[int]) -> list[Episode]:
        """The episodes that have a gradient. Without a KL term, a flat group has none.

        If all groups are flat, one is kept to measure the entropy on.
        """
        if self._config.kl_weight or not minibatch:
            return minibatch
        return [episode for episode in minibatch if episode.group in with_spread] or groups_of(minibatch)[0]

    def _loss(self, computed_fraction: float, model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
        """A micro-batch's sums. The loss is scaled so that its mean is over all tokens, computed or not."""
        config = self._config
        sums, log_probs = self.policy_sums(model, batch, config.clip_low, config.clip_high)
        loss = sums["loss"]
        if config.kl_weight:
            loss = loss + config.kl_weight * kl_estimates(log_probs, batch.tokens("reference_log_probs")).sum()
        return sums | {"loss": loss * computed_fraction}


def _why_flat(trained: list[Episode], with_spread: set[int]) -> str | None:
    """Why the step's rewards give no gradient, if they give none."""
    if not with_spread:
        return (
            "every group was flat, with equal rewards for all replies to a prompt. Read samples.jsonl. The task may be "
            "too hard or too easy, --max-new-tokens too low, or the reward wrong."
        )
    if not any(episode.advantages.any() for episode in trained):
        return "--mask-unended left out every reply that had an advantage. Raise --max-new-tokens."
    return None


def _entropy_of_all(entropy: float, trained: list[Episode], computed: list[list[Episode]]) -> float:
    """The mean entropy of all trained tokens, with -log p as the estimate for those that were not computed.

    Equal rewards often mean equal replies, so leaving the flat groups out would overstate it.
    """
    seen = {episode for episodes in computed for episode in episodes}
    left_out = [episode for episode in trained if episode not in seen]
    corrections = (-episode.sampled_log_probs - entropy for episode in left_out)
    return entropy + sum(float(tokens.sum()) for tokens in corrections) / (token_count(trained) or 1)


ALGORITHM = rollout_algorithm(command="grpo", method="group relative policy optimization (GRPO)", make=Grpo)

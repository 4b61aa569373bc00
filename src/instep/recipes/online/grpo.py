"""GRPO (Shao et al. 2024): a reply's advantage is how much better it did than the others to its prompt.

By default, as in DAPO (Yu et al. 2025), the two clips differ, and the loss is a mean over tokens and not over replies.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.online.base import Rollout, RolloutRecipe, rollout_algorithm, rollout_contents
from instep.recipes.online.config import GRPO_LOSSES, GrpoConfig
from instep.recipes.online.own_policy_loss import OwnPolicyLoss
from instep.recipes.online.policy_loss import TokenLosses, policy_sums
from instep.recipes.online.refill import Refill, groups_with_spread, refill, spare_rows
from instep.recipes.own_loss import loss_digest
from instep.rl import losses
from instep.rl.episodes import Episode, EpisodeBatch, groups_of, sequences_of, token_count, update
from instep.seeds import derive_seed


class Grpo(RolloutRecipe):
    """The GRPO recipe. With r a token's probability now over its probability when it was sampled, and by default:

        advantage A = (reward - mean of its group) / std of its group, for every token of a reply
        loss = mean over tokens of -min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + kl_weight * KL

    A group is the replies to one prompt. It is flat if all their rewards are equal.
    """

    def __init__(self, setup: Setup[GrpoConfig]) -> None:
        config = self._config = setup.config
        self._budget = config.reply_budget(setup.tokenizer.max_length)
        self._own_loss, self._mean_over = None, "tokens"
        if not config.has_own_loss:
            self._mean_over = GRPO_LOSSES[config.loss].mean_over
        elif setup.run:  # an evaluation needs no loss, and runs no code that a run's folder names
            self._own_loss = OwnPolicyLoss(config.loss, setup.world)
            self._mean_over = "replies" if self._own_loss.by_reply else "tokens"
        super().__init__(setup, group_size=config.group_size, epochs=config.grpo_epochs)
        self.engines = {"model": self.policy.engine}

    def step(self, items: list[int]) -> dict[str, Any]:
        config = self._config
        drawn = self.roll_out(items)
        refilled = self._refill(drawn, items)
        rollout = copy(drawn)  # rewards are reported of the step's own prompts, which no refill has selected
        rollout.sampled = refilled.episodes
        with_spread = groups_with_spread(rollout.rewarded)
        trained = [episode for episode in rollout.rewarded if episode.ended or not config.mask_unended]
        minibatches = self.split_into_minibatches(trained)
        computed = [self._worth_computing(minibatch, with_spread) for minibatch in minibatches]
        self.compute_old_log_probs(rollout, computed)
        self.compare_with_reference(rollout)
        self._estimate_advantages(rollout.rewarded)
        replies_per_update = len(rollout.rewarded) * config.grpo_epochs / len(minibatches)
        reports = []
        with rollout.timing("update"):
            for episodes, whole in zip(computed, minibatches, strict=True):
                # The engine divides each sum by the computed tokens, which the loss takes back.
                scale = token_count(episodes) / (self._normaliser(whole, replies_per_update) or 1)
                reports.append(update(self.policy, episodes, partial(self._loss, scale)))
        drawn.kl = rollout.kl
        line = self.finish_step(drawn, trained, reports, _why_flat(trained, with_spread))
        line["entropy"] = _entropy_of_all(line["entropy"], trained, computed)
        line["flat_groups"] = 1 - (len(with_spread) - refilled.replaced) / len(items)
        if config.refill_rounds:
            line |= {"refilled_groups": refilled.replaced / len(items), "refill_prompts": refilled.prompts}
            line["tokens"] += sum(len(sequence.ids) for sequence in sequences_of(refilled.sampled))
            line["sampled_tokens"] += token_count(refilled.sampled)
        return line

    def _refill(self, drawn: Rollout, items: list[int]) -> Refill:
        config, rows, step = self._config, self._setup.data.train, self._steps + 1
        if not config.refill_rounds:
            return Refill(drawn.rewarded)

        def sample(further: Sequence[int], number: int) -> list[Episode]:
            with drawn.timing("refill"):
                return self._sample(rows, further, config.group_size, ("step", step, "refill", number)).sampled

        seed = derive_seed(config.seed, "refill", step)
        spares = spare_rows(len(rows), items, config.refill_rounds * len(items), seed)
        if not spares:
            notice("--refill-rounds has no further prompts to draw, since a step takes all the rows.")
        return refill(drawn.rewarded, len(items), spares, config.refill_rounds, sample)

    def _estimate_advantages(self, episodes: list[Episode]) -> None:
        config = self._config
        for group in groups_of(episodes):
            rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
            if config.loss == "rloo":
                rewards -= config.kl_weight * torch.stack([episode.log_ratios.sum() for episode in group])
            estimate = losses.leave_one_out_advantages if config.loss == "rloo" else losses.group_advantages
            advantages = estimate(rewards, scale=bool(config.scale_advantages))
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                episode.advantages = torch.full((episode.length,), advantage)

    def _worth_computing(self, minibatch: list[Episode], with_spread: set[int]) -> list[Episode]:
        """The episodes that may have a gradient. In the built-in losses, a flat group has none but the KL's.

        If all groups are flat, one is kept to measure the entropy on.
        """
        if self._config.kl_weight or self._own_loss or not minibatch:
            return minibatch
        return [episode for episode in minibatch if episode.group in with_spread] or groups_of(minibatch)[0]

    def _normaliser(self, minibatch: list[Episode], replies: float) -> float:
        """What the loss's sum is divided by. Flat groups count, computed or not.

        `replies` has the masked ones too and is the same in all of a step's updates, so that each reply weighs alike.
        """
        return {"tokens": token_count(minibatch), "replies": replies, "budget": replies * self._budget}[self._mean_over]

    def _loss(self, scale: float, model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
        config = self._config
        sums = policy_sums(
            self.policy,
            model,
            batch,
            self._token_losses([episode.length for episode in batch.episodes]),
            temperature=config.temperature,
            kl_weight=0.0 if config.loss == "rloo" else config.kl_weight,  # RLOO has it in the rewards
            by_reply=self._mean_over == "replies",
            importance_cap=config.importance_cap,
        )
        return sums | {"loss": sums["loss"] * scale}

    def _token_losses(self, lengths: list[int]) -> TokenLosses:
        if self._own_loss:
            return partial(self._own_loss, lengths=lengths)
        clips: dict[str, Any] = {"low": self._config.clip_low, "high": self._config.clip_high}
        match self._config.loss:
            case "gspo":
                return partial(losses.gspo_losses, lengths=lengths, **clips)
            case "rloo":
                return partial(losses.rloo_losses, lengths=lengths, **clips)
            case "cispo":
                return partial(losses.cispo_losses, **clips)
        return partial(losses.clipped_policy_losses, **clips)


def _why_flat(trained: list[Episode], with_spread: set[int]) -> str | None:
    """Why the step's rewards give no gradient, if they give none."""
    if not with_spread:
        return (
            "every group was flat, with equal rewards for all replies to a prompt. Read samples.jsonl. The task may be "
            "too hard or too easy, --max-new-tokens too low, or the reward wrong."
        )
    if not any(episode.advantages.any() for episode in trained if episode.group in with_spread):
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


def _contents(config: GrpoConfig) -> dict[str, str]:
    return rollout_contents(config) | ({"loss": loss_digest(config.loss)} if config.has_own_loss else {})


ALGORITHM = rollout_algorithm(
    command="grpo", method="group relative policy optimization (GRPO)", make=Grpo, takes_images=True, contents=_contents
)

"""PPO for language models (Schulman et al. 2017; Ziegler et al. 2019): an actor, a critic, a reference and a reward."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prepare import prepare
from instep.data.sources import find_source
from instep.data.tokenized.dataset import Rows
from instep.engine.report import StepReport
from instep.lm.building import ModelSpec
from instep.lm.memory.sizes import ModelSizes
from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.online.base import Rollout, RolloutRecipe, rollout_algorithm, rollout_contents, rollout_needs
from instep.recipes.online.config import PpoConfig
from instep.recipes.online.critic import critic_digest, critic_spec, likely_critic_spec
from instep.recipes.online.policy_loss import policy_sums
from instep.rl import losses
from instep.rl.episodes import Episode, EpisodeBatch, measure, token_count, update
from instep.seeds import derive_seed
from instep.training.order import batches

_Reports = tuple[StepReport, StepReport]
"""The reports of the actor's update on a minibatch, and of the critic's."""


class Ppo(RolloutRecipe):
    """The PPO recipe. With r a token's probability now over its probability when it was sampled:

        token reward = -kl_weight * log(policy / reference), plus the reply's reward at its last token
        advantage A = GAE of those rewards and the critic's values, whitened over the rollout
        actor loss = mean over tokens of -min(r A, clip(r, 1 - ratio_clip, 1 + ratio_clip) A)
        critic loss = mean over tokens of the clipped squared error between value and return

    The actor is the policy. With --sft-data its loss also has a supervised term, like InstructGPT's PPO-ptx.
    """

    def __init__(self, setup: Setup[PpoConfig]) -> None:
        config = self._config = setup.config
        super().__init__(setup, group_size=1, epochs=config.ppo_epochs)
        self.engines = {"model": self.policy.engine}
        if setup.run is None:  # an evaluation needs no critic
            return
        lr = config.lr if config.critic_lr is None else config.critic_lr
        vocabulary = self.policy.model.get_input_embeddings().num_embeddings
        self._critic = setup.add_model(critic_spec(config, setup.spec, setup.tokenizer, vocabulary), lr=lr)
        self._supervised = _supervised_rows(config, setup.tokenizer) if config.sft_data else None
        self.engines["critic"] = self._critic.engine
        if config.average_decay:
            self.policy.engine.keep_average(config.average_decay)

    def step(self, items: list[int]) -> dict[str, Any]:
        rollout = self.roll_out(items)
        episodes = rollout.rewarded
        minibatches = self.split_into_minibatches(episodes)
        self.compute_old_log_probs(rollout, minibatches)
        self.compare_with_reference(rollout)
        reports = self._update_once(rollout) if len(minibatches) == 1 else self._update_on_each(minibatches, rollout)
        actor_reports, critic_reports = zip(*reports, strict=True)

        line = self.finish_step(rollout, episodes, actor_reports, self._why_flat(rollout))
        return line | {
            "value_loss": fmean(report.loss for report in critic_reports),
            "critic_grad_norm": fmean(report.grad_norm for report in critic_reports),
            "explained_variance": losses.explained_variance(_all(episodes, "values"), _all(episodes, "returns")),
            "skipped": line["skipped"] + sum(report.skipped for report in critic_reports),
        }

    def _update_on_each(self, minibatches: list[list[Episode]], rollout: Rollout) -> list[_Reports]:
        """The paper's loop: estimate the advantages once, then update the actor and the critic on each minibatch."""
        with rollout.timing("values"):
            self._estimate_advantages(dict(measure(self._critic, rollout.rewarded, self._critic.forward.values)))
        reports = []
        for minibatch in minibatches:
            with rollout.timing("update"):
                actor_report = self._update_actor(minibatch)
            with rollout.timing("critic"):
                reports.append((actor_report, update(self._critic, minibatch, self._critic_loss)))
        return reports

    def _update_once(self, rollout: Rollout) -> list[_Reports]:
        """The same result for a single minibatch, with one forward pass of the critic less.

        The values that the critic computes in its only update are the old ones, so it goes before the actor.
        """
        episodes = rollout.rewarded
        own_values: dict[int, Tensor] = {}
        places = {episode: place for place, episode in enumerate(episodes)}

        def loss(model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
            values = self._critic.forward.values(model, batch.micro)
            parts = values.detach().cpu().split([episode.length for episode in batch.episodes])
            for episode, part in zip(batch.episodes, parts, strict=True):
                own_values[places[episode]] = part.clone()
                self._estimate_returns(episode, part)
            return self._value_sums(values, batch)

        with rollout.timing("critic"):
            critic_report = update(self._critic, episodes, loss)
        with rollout.timing("values"):
            values = ChainMap(*self._setup.world.all_gather_object(own_values))
            self._estimate_advantages({episode: values[place] for episode, place in places.items()})
        with rollout.timing("update"):
            return [(self._update_actor(episodes), critic_report)]

    def _estimate_advantages(self, values: Mapping[Episode, Tensor]) -> None:
        """Set each episode's values, returns and advantages, and whiten the advantages over all tokens."""
        episodes = list(values)
        for episode in episodes:
            self._estimate_returns(episode, values[episode])
        whitened = losses.whitened(_all(episodes, "advantages")).split([episode.length for episode in episodes])
        for episode, advantages in zip(episodes, whitened, strict=True):
            episode.advantages = advantages

    def _estimate_returns(self, episode: Episode, values: Tensor) -> None:
        """Set one episode's values, returns and unwhitened advantages, by GAE."""
        config = self._config
        # The penalty comes after the clip, so that it also tells on a reply whose reward is at the limit.
        score = self._clipped(episode.reward) - (0.0 if episode.ended else config.unended_penalty)
        rewards = losses.token_rewards(score, episode.log_ratios, config.kl_weight)
        advantages = losses.generalised_advantages(rewards, values, config.gamma, config.gae_lambda)
        episode.values, episode.advantages, episode.returns = values, advantages, advantages + values

    def _clipped(self, reward: float) -> float:
        limit = self._config.score_clip or float("inf")
        return max(-limit, min(limit, reward))

    def _why_flat(self, rollout: Rollout) -> str | None:
        """Why the rewards tell no reply from the run's first, if they don't."""
        rewards = {rollout.watch.first_reward or 0.0, *(episode.reward for episode in rollout.rewarded)}
        if len(rewards) == 1:
            return (
                f"they were flat, with every reply's equal to {rewards.pop():g}. Read samples.jsonl. The task may be "
                "too hard or too easy, --max-new-tokens too low, or the reward wrong."
            )
        if len(set(map(self._clipped, rewards))) == 1:
            return f"all lay beyond --score-clip {self._config.score_clip:g}, which made them equal. Raise it."
        return None

    def _update_actor(self, minibatch: list[Episode]) -> StepReport:
        config, rows = self._config, self._supervised
        if rows is None or not minibatch:
            return update(self.policy, minibatch, partial(self._actor_loss, 0.0))
        size = config.sft_batch_size or config.batch_size // config.minibatches
        seed = derive_seed(config.seed, "sft")
        drawn = next(batches(range(len(rows)), size, seed, epochs=None, start=self.policy.engine.steps))
        # Every sum is divided by the number of reply tokens, while this one is a mean over tokens of its own.
        scale = token_count(minibatch) / int(rows.trained_counts[drawn].sum())
        supervised = [(rows.origin(row), rows[row]) for row in drawn]
        return update(self.policy, minibatch, partial(self._actor_loss, scale), supervised)

    def _actor_loss(self, supervised_scale: float, model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
        config, sums = self._config, {}
        if batch.episodes:
            clipped = partial(losses.clipped_policy_losses, low=config.ratio_clip, high=config.ratio_clip)
            sums = policy_sums(
                self.policy, model, batch, clipped, temperature=config.temperature, importance_cap=config.importance_cap
            )
        if batch.supervised:
            sums["sft_loss"] = self.policy.forward.loss(model, batch.supervised) * supervised_scale
            sums["loss"] = self._config.sft_weight * sums["sft_loss"] + sums.get("loss", 0.0)
        return sums

    def _critic_loss(self, model: Any, batch: EpisodeBatch) -> dict[str, Tensor]:
        return self._value_sums(self._critic.forward.values(model, batch.micro), batch)

    def _value_sums(self, values: Tensor, batch: EpisodeBatch) -> dict[str, Tensor]:
        old, returns = batch.tokens("values"), batch.tokens("returns")
        return {"loss": losses.clipped_value_losses(values, old, returns, self._config.value_clip).sum()}


def _all(episodes: list[Episode], name: str) -> Tensor:
    """One of the episodes' tensors, for all their tokens."""
    return torch.cat([torch.empty(0), *(getattr(episode, name) for episode in episodes)])


def _supervised_rows(config: PpoConfig, tokenizer: ChatTokenizer) -> Rows:
    sft_config = replace(config, data=config.sft_data, columns=config.sft_columns, mix=(), eval_data=(), eval_share=0)
    data = prepare(sft_config, tokenizer, seed=config.seed)
    for text in data.notices:
        notice(text)
    return data.train


def _contents(config: PpoConfig) -> dict[str, str]:
    critic, rewards = critic_digest(config), rollout_contents(config)
    return {**rewards, "critic": critic, "sft_data": ",".join(find_source(name).digest for name in config.sft_data)}


def _needs(config: PpoConfig, spec: ModelSpec) -> list[ModelSizes]:
    others = rollout_needs(config, spec, average=bool(config.average_decay))
    return [*others, ModelSizes.of(likely_critic_spec(config, spec))]


ALGORITHM = rollout_algorithm(
    command="ppo", method="proximal policy optimization (PPO)", make=Ppo, contents=_contents, needs=_needs
)

"""PPO for language models (Schulman et al. 2017; Ziegler et al. 2019): an actor, a critic, a reference and a reward."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from instep.data.prepare import prepare
from instep.data.rows import Rows
from instep.data.sources import find_source
from instep.data.tokenizer import ChatTokenizer
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.report import StepReport
from instep.lm.building import ModelSpec
from instep.lm.layout import ModelNeed
from instep.lm.loading import fingerprint
from instep.model_source import find_model
from instep.notices import notice
from instep.recipes import critic, rl_losses, rollouts
from instep.recipes.algorithm import Algorithm, Setup
from instep.recipes.episodes import Episode, Pass, measure, token_count, update
from instep.recipes.rl_config import PpoConfig
from instep.recipes.running import Finished, run_recipe
from instep.seeds import derive_seed
from instep.training.loop import Observer
from instep.training.order import batches


def ppo(config: PpoConfig, world: World, observer: Observer | None = None) -> Finished:
    return run_recipe(ALGORITHM, config, world, observer)


class Ppo(rollouts.RolloutRecipe):
    def __init__(self, setup: Setup[PpoConfig]) -> None:
        config = self._config = setup.config
        super().__init__(setup, group_size=1, epochs=config.ppo_epochs)
        self.engines: Mapping[str, Engine] = {}
        if setup.run is None:
            return
        rate = config.lr if config.critic_lr is None else config.critic_lr
        vocabulary = self.policy.model.get_input_embeddings().num_embeddings
        self._critic = setup.add_model(critic.starting_point(config, setup.spec, setup.tokenizer, vocabulary), lr=rate)
        self._supervised = _supervised_rows(config, setup.tokenizer) if config.sft_data else None
        self.engines = {"model": self.policy.engine, "critic": self._critic.engine}
        if config.average_decay:
            self.policy.engine.keep_average(config.average_decay)

    def step(self, items: list[int]) -> dict[str, Any]:
        rollout = self.roll_out(items)
        episodes = rollout.rewarded
        minibatches = self.minibatches(episodes)
        self.note_old_log_probs(rollout, minibatches)
        self.compare_with_reference(rollout)
        with rollout.timing("values"):
            for episode, values in measure(self._critic, episodes, self._critic.forward.values):
                episode.values = values
            self._estimate_advantages(episodes)

        actor_reports, critic_reports = [], []
        for minibatch in minibatches:
            with rollout.timing("update"):
                actor_reports.append(self._update_actor(minibatch))
            with rollout.timing("critic"):
                critic_reports.append(update(self._critic, minibatch, self._critic_loss))

        line = self.conclude(rollout, episodes, actor_reports)
        return line | {
            "value_loss": fmean(report.loss for report in critic_reports),
            "critic_grad_norm": fmean(report.grad_norm for report in critic_reports),
            "explained_variance": rl_losses.explained_variance(_all(episodes, "values"), _all(episodes, "returns")),
            "skipped": line["skipped"] + sum(report.skipped for report in critic_reports),
        }

    def _estimate_advantages(self, episodes: list[Episode]) -> None:
        config, limit = self._config, self._config.score_clip or float("inf")
        for episode in episodes:
            # The penalty comes after the clip, so that it also tells on a reply whose reward is at the limit.
            score = max(-limit, min(limit, episode.reward)) - (0.0 if episode.ended else config.unended_penalty)
            rewards = rl_losses.token_rewards(score, episode.log_ratios, config.kl_weight)
            advantages = rl_losses.generalised_advantages(rewards, episode.values, config.gamma, config.gae_lambda)
            episode.advantages, episode.returns = advantages, advantages + episode.values
        whitened = rl_losses.whitened(_all(episodes, "advantages")).split([episode.length for episode in episodes])
        for episode, advantages in zip(episodes, whitened, strict=True):
            episode.advantages = advantages

    def _update_actor(self, minibatch: list[Episode]) -> StepReport:
        config, rows = self._config, self._supervised
        if rows is None or not minibatch:
            return update(self.policy, minibatch, partial(self._actor_loss, 0.0))
        size, seed = config.sft_batch_size or config.batch_size // config.minibatches, derive_seed(config.seed, "sft")
        drawn = next(batches(range(len(rows)), size, seed, epochs=None, start=self.policy.engine.steps))
        # Every sum is divided by the number of reply tokens, while this one is a mean over tokens of its own.
        scale = token_count(minibatch) / int(rows.trained_counts[drawn].sum())
        supervised = [(rows.origin(row), rows[row]) for row in drawn]
        return update(self.policy, minibatch, partial(self._actor_loss, scale), supervised)

    def _actor_loss(self, supervised_scale: float, model: Any, batch: Pass) -> dict[str, Tensor]:
        clip = self._config.ratio_clip
        sums = self.policy_sums(model, batch, clip, clip)[0] if batch.episodes else {}
        if batch.supervised:
            sums["sft_loss"] = self.policy.forward.loss(model, batch.supervised) * supervised_scale
            sums["loss"] = self._config.sft_weight * sums["sft_loss"] + sums.get("loss", 0.0)
        return sums

    def _critic_loss(self, model: Any, batch: Pass) -> dict[str, Tensor]:
        values = self._critic.forward.values(model, batch.micro)
        old, returns = batch.tokens("values"), batch.tokens("returns")
        return {"loss": rl_losses.clipped_value_losses(values, old, returns, self._config.value_clip).sum()}


def _all(episodes: list[Episode], name: str) -> Tensor:
    return torch.cat([torch.empty(0), *(getattr(episode, name) for episode in episodes)])


def _supervised_rows(config: PpoConfig, tokenizer: ChatTokenizer) -> Rows:
    whole = replace(config, data=config.sft_data, columns=config.sft_columns, mix=(), eval_data=(), eval_share=0)
    data = prepare(whole, tokenizer, seed=config.seed)
    for text in data.notices:
        notice(text)
    return data.train


def _contents(config: PpoConfig) -> dict[str, str]:
    source = find_model(config.critic) if config.critic else None
    if source:
        rollouts.require_outside_the_run(source, "--critic", config)
    return {
        **rollouts.contents(config),
        "critic": fingerprint(source) if source else "",
        "sft_data": ",".join(find_source(name).digest for name in config.sft_data),
    }


def _needs(config: PpoConfig, spec: ModelSpec) -> list[ModelNeed]:
    others = rollouts.needs(config, spec, average=bool(config.average_decay))
    return [*others, ModelNeed.of(critic.likely_starting_point(config, spec))]


ALGORITHM = Algorithm[PpoConfig](
    command="ppo",
    make=Ppo,
    kind="prompts",
    evaluation_metrics=rollouts.EVALUATION_METRICS,
    rate_times_width=rollouts.RATE_TIMES_WIDTH,
    contents=_contents,
    needs=_needs,
)

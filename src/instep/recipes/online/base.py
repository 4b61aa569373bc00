"""What PPO and GRPO share: sample replies, reward them, compare them with the reference, and measure all that."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.prepare import Prepared
from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.engine.report import StepReport
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.memory.planner import ModelNeed
from instep.lm.model import LanguageModel
from instep.lm.sampling import Reply, Request, Sampling, make_sampler
from instep.model_source import ModelSource
from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.online.config import GrpoConfig, PpoConfig, RolloutConfig
from instep.rl import episodes as passes
from instep.rl.episodes import Episode, EpisodeBatch
from instep.rl.losses import clipped_policy_losses
from instep.rl.rewards.combined import Rewards, Scores, find_reward_model, rewards_digest
from instep.rl.sample_log import Samples
from instep.seeds import derive_seed

RATE_TIMES_WIDTH = 0.006
EVALUATION_METRICS = ("eval_reward",)
_SHOWN_A_STEP, _SHOWN_AN_EVALUATION = 2, 8
_ROWS_CHECKED_FOR_ANSWERS = 100


@dataclass
class Rollout:
    sampled: list[Episode] = field(default_factory=list)
    scores: Scores = field(init=False)
    shown: list[dict[str, Any]] = field(default_factory=list)
    """Each prompt's first reply, as text."""
    seconds: dict[str, float] = field(default_factory=dict)
    kl: float | None = None
    retries_before: int = 0

    @property
    def rewarded(self) -> list[Episode]:
        return [episode for episode in self.sampled if not math.isnan(episode.reward)]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - began

    def figures(self) -> dict[str, Any]:
        """Means over the replies."""
        return {
            "reward": _mean(self.scores.total),
            **{f"reward/{name}": _mean(values) for name, values in self.scores.parts.items()},
            **({} if self.kl is None else {"kl": self.kl}),
            "reply_length": fmean(episode.length for episode in self.sampled),
            "ended": fmean(episode.ended for episode in self.sampled),
            "skipped_replies": len(self.sampled) - len(self.rewarded),
            "timed_out_replies": self.scores.timed_out,
        }


class RolloutRecipe:
    """A recipe whose step samples a rollout and learns from it. A subclass adds `engines` and `step`."""

    def __init__(self, setup: Setup[Any], *, group_size: int, epochs: int) -> None:
        config: RolloutConfig = setup.config
        self._setup, self.policy, self._group_size, self._epochs = setup, setup.policy, group_size, epochs
        self._steps = 0
        self._samples = Samples(setup.run, setup.world)
        self._sampler = make_sampler(self.policy)
        self._sampling = Sampling(
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            max_new_tokens=config.reply_room(setup.tokenizer.max_length),
            stop_ids=setup.tokenizer.stop_ids,
        )
        # No checkpoint has been loaded yet, so these are the weights that the run began with.
        self._snapshot = self.policy.engine.snapshot() if _keeps_reference(setup.config) and setup.run else None
        self._rewards = Rewards(
            config, setup.world, precision=config.precision, micro_tokens=config.micro_tokens, layout=setup.layout
        )
        setup.models += [model.policy for model in self._rewards.models.values()]
        check_answers(self._rewards, setup.data)

    def roll_out(self, items: Sequence[int]) -> Rollout:
        return self._sample(self._setup.data.train, items, self._group_size, ("step", self._steps + 1))

    def minibatches(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        config = self._setup.config
        seed = derive_seed(config.seed, "minibatches", self._steps + 1)
        return passes.minibatches(episodes, count=config.minibatches, epochs=self._epochs, seed=seed)

    def note_old_log_probs(self, rollout: Rollout, updates: Sequence[Sequence[Episode]]) -> None:
        """A single update sees the weights that sampled, so its own log-probabilities serve as the old ones."""
        if len(updates) > 1:
            trained = {episode for episodes in updates for episode in episodes}
            with rollout.timing("old"):
                for episode, log_probs in self._log_probs(self.policy, [e for e in rollout.sampled if e in trained]):
                    episode.old_log_probs = log_probs

    def compare_with_reference(self, rollout: Rollout) -> None:
        """Notes each episode's `log_ratios`, which are 0 where no reference is kept."""
        episodes, reference = rollout.rewarded, self._setup.reference
        if self._snapshot is None and reference is None:
            for episode in episodes:
                episode.log_ratios = torch.zeros(episode.length)
            return
        weights = nullcontext() if self._snapshot is None else self.policy.engine.using(self._snapshot)
        with rollout.timing("reference"), weights:
            measured = self._log_probs(reference or self.policy, episodes)
        for episode, log_probs in measured:
            own = episode.sampled_log_probs if episode.old_log_probs is None else episode.old_log_probs
            episode.reference_log_probs, episode.log_ratios = log_probs, own - log_probs
        rollout.kl = _mean(np.array([float(episode.log_ratios.sum()) for episode in episodes]))

    def policy_sums(self, model: Any, batch: EpisodeBatch, low: float, high: float) -> tuple[dict[str, Tensor], Tensor]:
        """The clipped loss and what is logged with it, summed over the pass's tokens; and their log-probabilities."""
        found = self.policy.forward.token_log_probs(
            model, batch.micro, temperature=self._sampling.temperature, entropy=True
        )
        log_probs = found.log_probs
        assert found.entropy is not None
        old = log_probs.detach() if batch.episodes[0].old_log_probs is None else batch.tokens("old_log_probs")
        losses, is_clipped = clipped_policy_losses(log_probs, old, batch.tokens("advantages"), low, high)
        sums = {
            "loss": losses.sum(),
            "entropy": found.entropy.sum(),
            "clip_fraction": is_clipped.float().sum(),
            "sampler_gap": (old - batch.tokens("sampled_log_probs")).abs().sum(),
        }
        return sums, log_probs

    def conclude(self, rollout: Rollout, trained: Sequence[Episode], reports: Sequence[StepReport]) -> dict[str, Any]:
        """The step's line, with means over the policy's updates."""
        self._steps += 1
        self._samples.write(self._steps, rollout.shown[:_SHOWN_A_STEP], held_out=False)
        if not trained:
            notice("In some steps every reply was skipped or masked, so they changed nothing.")
        rewards = [episode.reward for episode in rollout.rewarded]
        names = dict.fromkeys(("entropy", "clip_fraction", "sampler_gap", *reports[0].metrics))
        return {
            "loss": fmean(report.loss for report in reports),
            "grad_norm": fmean(report.grad_norm for report in reports),
            **rollout.figures(),
            "reward_std": float(np.std(rewards)) if rewards else math.nan,
            **{name: fmean(report.metrics.get(name, math.nan) for report in reports) for name in names},
            "tokens": sum(len(episode.sequence.ids) for episode in rollout.sampled),
            "sampled_tokens": passes.token_count(rollout.sampled),
            "trained_tokens": passes.token_count(trained),
            "retries": self._retries() - rollout.retries_before,
            "skipped": sum(report.skipped for report in reports),
            **{f"seconds_{phase}": round(seconds, 4) for phase, seconds in rollout.seconds.items()},
        }

    def evaluate(self) -> dict[str, float]:
        """Every evaluation draws the same random numbers, so two of them differ only by what was learnt."""
        config, rows = self._setup.config, self._setup.data.held_out
        if not len(rows):
            return {}
        has_function = any(term.kind in ("file", "python") for term in config.reward_terms())
        count = config.eval_replies or (self._group_size if has_function else 1)
        rollout = self._sample(rows, range(len(rows)), count, ("evaluation",))
        if self._setup.run and self._steps == 0 and self._snapshot is not None:
            rollout.kl = 0.0  # the policy still is the reference
        else:
            self.compare_with_reference(rollout)
        self._samples.write(self._steps, rollout.shown[:_SHOWN_AN_EVALUATION], held_out=True)
        error = _standard_error(rollout.scores.total, np.repeat(rows.column("prompt_hash"), count))
        return {f"eval_{name}": value for name, value in (rollout.figures() | {"reward_error": error}).items()}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]

    def close(self) -> None:
        self._rewards.close()

    def _sample(self, rows: Rows, items: Sequence[int], count: int, key: tuple[str | int, ...]) -> Rollout:
        rollout, seed = Rollout(retries_before=self._retries()), self._setup.config.seed
        prompts, prompt_ids = [rows.prompt(item) for item in items], [rows[item][0].ids for item in items]
        with rollout.timing("sample"):
            requests = [Request(ids.tolist(), count, (seed, *key, place)) for place, ids in enumerate(prompt_ids)]
            groups = self._sampler.sample(requests, self._sampling)
        with rollout.timing("reward"):
            texts = [list(map(self._text, group)) for group in groups]
            rollout.scores = self._rewards.score(prompts, texts)

        rewards = rollout.scores.total.reshape(len(prompts), count).tolist()
        for place, (prompt, ids, group) in enumerate(zip(prompts, prompt_ids, groups, strict=True)):
            for reply, reward in zip(group, rewards[place], strict=True):
                weights = np.repeat(np.array([0, 1], np.float32), [len(ids), len(reply.ids)])
                sequence = TokenSequence(np.concatenate([ids, reply.ids]), weights)
                log_probs = torch.tensor(reply.log_probs, dtype=torch.float32)
                rollout.sampled.append(Episode(place, prompt.origin, sequence, reply.ended, reward, log_probs))
            first = {"reply": texts[place][0], "reward": rewards[place][0], "ended": group[0].ended}
            rollout.shown.append({"prompt": prompt.text, **first})
        return rollout

    def _text(self, reply: Reply) -> str:
        """Special tokens are spelled out, so that none can hide from a reward."""
        return self._setup.tokenizer.decode(reply.ids[:-1] if reply.ended else reply.ids).lstrip(" ")

    def _log_probs(self, policy: LanguageModel, episodes: Sequence[Episode]) -> Iterator[tuple[Episode, Tensor]]:
        forward, temperature = policy.forward, self._sampling.temperature
        return passes.measure(
            policy,
            episodes,
            lambda model, micro: forward.token_log_probs(model, micro, temperature=temperature).log_probs,
        )

    def _retries(self) -> int:
        return sum(policy.engine.retries for policy in self._setup.models)


def contents(config: RolloutConfig) -> dict[str, str]:
    for term in config.reward_terms():
        if term.kind == "model":
            require_outside_the_run(find_reward_model(term), "--reward", config)
    return {"reward": rewards_digest(config)}


def require_outside_the_run(source: ModelSource, setting: str, config: RolloutConfig) -> None:
    if source.lies_in(Path(config.out).expanduser()):
        raise InputError(
            f"{setting} {source.name} is inside --out, and the run would overwrite it. Name another --out."
        )


def check_answers(rewards: Rewards, data: Prepared) -> None:
    for rows in (data.train, data.held_out):
        spread = range(0, len(rows), 1 + len(rows) // _ROWS_CHECKED_FOR_ANSWERS)
        rewards.check_answers([rows.prompt(index) for index in spread])


def needs(config: PpoConfig | GrpoConfig, spec: ModelSpec, *, average: bool = False) -> list[ModelNeed]:
    """The policy with its reference, and the reward models."""
    scorers = [ModelSpec(find_reward_model(t), head="score") for t in config.reward_terms() if t.kind == "model"]
    policy = ModelNeed.of(spec, snapshots=int(_keeps_reference(config)), average=average)
    return [policy, *(ModelNeed.of(scorer, trains=False) for scorer in scorers)]


def _keeps_reference(config: PpoConfig | GrpoConfig) -> bool:
    return config.kl_weight > 0 or config.log_kl


def _mean(values: np.ndarray) -> float:
    counted = values[~np.isnan(values)]
    return float(counted.mean()) if len(counted) else math.nan


def _standard_error(rewards: np.ndarray, prompts: np.ndarray) -> float:
    """Of the mean reward. Replies to one prompt are alike, so it is the prompts that count as independent."""
    counted = ~np.isnan(rewards)
    distinct, which = np.unique(prompts[counted], return_inverse=True)
    if len(distinct) < 2:
        return math.nan
    deviations = np.bincount(which, rewards[counted] - rewards[counted].mean())
    return math.sqrt((deviations**2).sum() * len(distinct) / (len(distinct) - 1)) / int(counted.sum())

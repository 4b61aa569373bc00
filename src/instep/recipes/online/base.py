"""The rollout that PPO and GRPO share: sample replies, reward them, compare them with the reference, and log it all."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.chat.replies import ReplyParser
from instep.data.prepare import Prepared
from instep.data.prompts import Prompt
from instep.data.tokenized.dataset import Rows
from instep.distributed.divided import map_divided
from instep.engine.report import StepReport
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import LanguageModel
from instep.lm.sampling import Reply, Request, Sampling, make_sampler
from instep.model_source import ModelSource
from instep.notices import notice
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.online.config import GrpoConfig, PpoConfig, RolloutConfig
from instep.recipes.online.learning import LearningWatch
from instep.recipes.online.remote.sampler import RemoteSampler
from instep.rl.episodes import Episode, measure, minibatches, sequences_of, token_count
from instep.rl.rewards.calling import Completion, TrainerState
from instep.rl.rewards.combined import Rewards, Scores
from instep.rl.rewards.sources import require_extras, reward_models, rewards_digest
from instep.rl.sample_log import SampleLog, shown_messages
from instep.rl.tool_use.agent import Agent
from instep.rl.tool_use.play import Key
from instep.rl.tool_use.sources import tools_digests
from instep.rl.tool_use.transcript import Transcript, episode_metrics, score_episodes, tool_time
from instep.seeds import derive_seed
from instep.text import printable

_SHOWN_PER_STEP, _SHOWN_PER_EVALUATION = 2, 8


@dataclass
class Rollout:
    """The episodes that one step or evaluation sampled, with their rewards and the time that each phase took."""

    sampled: list[Episode] = field(default_factory=list)
    scores: Scores = field(init=False)
    shown: list[dict[str, Any]] = field(default_factory=list)
    """The first episode of each of the first prompts, for samples.jsonl."""
    transcripts: list[Transcript] = field(default_factory=list)
    """Only with tools or an environment."""
    seconds: dict[str, float] = field(default_factory=dict)
    kl: float | None = None
    retries_before: int = 0
    watch: LearningWatch = field(init=False)
    """The run's, with this rollout. It takes the other's place only if the step is not dropped."""

    @property
    def rewarded(self) -> list[Episode]:
        """The episodes that got a reward. The others count in no loss or mean."""
        return [episode for episode in self.sampled if not math.isnan(episode.reward)]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - began

    def metrics(self) -> dict[str, Any]:
        """The metrics that training and evaluation share: means over the replies, and counts of the skipped ones."""
        return {
            "reward": _mean(self.scores.total),
            **{f"reward/{name}": _mean(values) for name, values in self.scores.parts.items()},
            **{f"reward/{name}": value for name, value in self.scores.metrics.items()},
            **({} if self.kl is None else {"kl": self.kl}),
            "reply_length": fmean(episode.length for episode in self.sampled),
            "ended": fmean(episode.ended for episode in self.sampled),
            "skipped_replies": len(self.sampled) - len(self.rewarded),
            "timed_out_replies": self.scores.timed_out,
            **(episode_metrics(self.transcripts) if self.transcripts else {}),
        }


class RolloutRecipe:
    """The base of a recipe whose step samples a rollout and learns from it. A subclass adds `engines` and `step`.

    Its `step` calls `roll_out`, `split_into_minibatches`, `compute_old_log_probs` and `compare_with_reference`, makes
    its updates with `policy_loss.policy_sums`, and ends with `finish_step`.
    """

    def __init__(self, setup: Setup[Any], *, group_size: int, epochs: int) -> None:
        config: RolloutConfig = setup.config
        self._setup, self.policy = setup, setup.policy
        self._group_size, self._epochs = group_size, epochs
        self._steps = 0
        self._watch = LearningWatch()
        self._samples = SampleLog(setup.run, setup.world)
        self._parser = ReplyParser(setup.tokenizer)
        self._server: RemoteSampler | None = None
        self._sampling = Sampling(
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            max_new_tokens=config.reply_budget(setup.tokenizer.max_length),
            stop_ids=setup.tokenizer.stop_ids,
        )
        # No checkpoint has been loaded yet, so these are the weights that the run began with.
        self._snapshot = self.policy.engine.snapshot() if _keeps_reference(setup.config) and setup.run else None
        self._rewards = Rewards(
            config, setup.world, precision=config.precision, micro_tokens=config.micro_tokens, layout=setup.layout
        )
        setup.models += [model.lm for model in self._rewards.models.values()]
        try:
            prepare_rewards(self._rewards, setup.data, environments=bool(config.environment))
            if setup.agent:
                setup.agent.prepare(chain(_Prompts(setup.data.train), _Prompts(setup.data.held_out)), self._rewards)
            if config.rollout_url and setup.run:
                _refuse_images(setup.data)
                self._server = RemoteSampler(setup, self._sampling)
            self._sampler = self._server or make_sampler(self.policy)
        except BaseException:
            self.close()
            raise

    def roll_out(self, items: Sequence[int]) -> Rollout:
        """Sample and reward a group of replies to each of these training prompts."""
        rollout = self._sample(self._setup.data.train, items, self._group_size, ("step", self._steps + 1))
        rollout.watch = self._watch.after_scoring(rollout.scores, len(items))
        return rollout

    def split_into_minibatches(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        """The episodes of each update, for all epochs in order."""
        config = self._setup.config
        seed = derive_seed(config.seed, "minibatches", self._steps + 1)
        return minibatches(episodes, count=config.minibatches, epochs=self._epochs, seed=seed)

    def compute_old_log_probs(self, rollout: Rollout, updates: Sequence[Sequence[Episode]]) -> None:
        """Set `old_log_probs`, the denominator of the probability ratio, on the episodes that will be trained.

        A single update needs none: it sees the weights that sampled, so its own log-probabilities serve. But
        the KL from the reference is taken before that update, and must not rest on a server's.
        """
        if len(updates) > 1 or (self._server and self._snapshot):
            trained = {episode for episodes in updates for episode in episodes}
            with rollout.timing("old"):
                for episode, log_probs in self._log_probs(self.policy, [e for e in rollout.sampled if e in trained]):
                    episode.old_log_probs = log_probs

    def compare_with_reference(self, rollout: Rollout) -> None:
        """Set each episode's `log_ratios`, log(policy / reference), which are 0 where no reference is kept."""
        episodes = rollout.rewarded
        reference = self._setup.reference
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

    def finish_step(
        self, rollout: Rollout, trained: list[Episode], reports: Sequence[StepReport], flat: str | None
    ) -> dict[str, Any]:
        """Count the step, log its samples, and give its metrics, with means over the policy's updates.

        `flat` says why the step's rewards taught nothing, if they did not.
        """
        self._steps += 1
        self._watch = rollout.watch.after_learning(flat)
        self._samples.write(self._steps, rollout.shown[:_SHOWN_PER_STEP], held_out=False)
        if not trained:
            notice("In some steps every reply was skipped or masked, so they changed nothing.")
        rewards = [episode.reward for episode in rollout.rewarded]
        names = dict.fromkeys(("entropy", "clip_fraction", "sampler_gap", *reports[0].metrics))
        return {
            "loss": fmean(report.loss for report in reports),
            "grad_norm": fmean(report.grad_norm for report in reports),
            **rollout.metrics(),
            "reward_std": float(np.std(rewards)) if rewards else math.nan,
            **{name: fmean(report.metrics.get(name, math.nan) for report in reports) for name in names},
            "tokens": sum(len(sequence.ids) for sequence in sequences_of(rollout.sampled)),
            "sampled_tokens": token_count(rollout.sampled),
            "trained_tokens": token_count(trained),
            "retries": self._retries() - rollout.retries_before,
            "skipped": sum(report.skipped for report in reports),
            **{f"seconds_{phase}": round(seconds, 4) for phase, seconds in rollout.seconds.items()},
            **(tool_time(rollout.transcripts) if rollout.transcripts else {}),
        }

    def evaluate(self) -> dict[str, float]:
        """The held-out metrics. Every evaluation draws the same random numbers, so only learning changes them."""
        config = self._setup.config
        rows = self._setup.data.held_out
        if not len(rows):
            return {}
        has_function = any(term.kind in ("file", "python") for term in config.reward_terms())
        count = config.eval_replies or (self._group_size if has_function else 1)
        rollout = self._sample(rows, range(len(rows)), count, ("evaluation",))
        if self._setup.run and self._steps == 0 and self._snapshot is not None:
            rollout.kl = 0.0  # the policy still is the reference
        else:
            self.compare_with_reference(rollout)
        self._samples.write(self._steps, rollout.shown[:_SHOWN_PER_EVALUATION], held_out=True)
        # An environment is reset anew for each row, so rows that share an instruction are still different tasks.
        tasks = np.arange(len(rows)) if config.environment else rows.column("prompt_hash")
        error = _standard_error(rollout.scores.total, np.repeat(tasks, count))
        return {f"eval_{name}": value for name, value in (rollout.metrics() | {"reward_error": error}).items()}

    def conclude(self) -> None:
        self._watch.conclude()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "watch": asdict(self._watch)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        if self._steps >= self._setup.steps.start:  # a branch may have other rewards, and is watched anew
            # A release that kept no watch gets the benefit of the doubt.
            self._watch = LearningWatch(**state.get("watch", {"has_learned": True, "first_reward": 0.0}))

    def close(self) -> None:
        self._rewards.close()
        if self._server:
            self._server.close()

    def _sample(self, rows: Rows, items: Sequence[int], count: int, key: tuple[str | int, ...]) -> Rollout:
        """Sample and reward `count` episodes for each prompt. `key` and the seed decide the random numbers."""
        rollout = Rollout(retries_before=self._retries())
        if self._server:
            with rollout.timing("weights"):
                self._server.sync()
        prompts = [rows.prompt(item) for item in items]
        keys = [(self._setup.config.seed, *key, place) for place in range(len(items))]
        if agent := self._setup.agent:
            groups = self._play(rollout, agent, prompts, keys, count)
        else:
            groups = self._reply(rollout, prompts, [rows[item][0].ids for item in items], keys, count)
        rewards = rollout.scores.total.reshape(len(prompts), count).tolist()
        for place, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
            for one, reward in zip(group, rewards[place], strict=True):
                log_probs = torch.tensor(one.log_probs, dtype=torch.float32)
                rollout.sampled.append(Episode(place, prompt.origin, one.sequences, one.ended, reward, log_probs))
            if place < _SHOWN_PER_EVALUATION:
                rollout.shown.append(self._shown(prompt, group[0], rewards[place][0], rollout.scores.extras.get(place)))
        self.policy.arithmetic.add(sequences_of(rollout.sampled), trains=False)
        return rollout

    def _play(
        self, rollout: Rollout, agent: Agent, prompts: list[Prompt], keys: list[Key], count: int
    ) -> list[list[Transcript]]:
        """Episodes with tools. Their scores go into the rollout."""
        keyed, max_length = list(zip(prompts, keys, strict=True)), self._setup.tokenizer.max_length
        with rollout.timing("sample"):
            groups = agent.play(
                self._sampler, keyed, count, self._sampling, max_length=max_length, step=self._steps + 1
            )
        with rollout.timing("reward"):
            rewards = self._rewards if self._setup.config.reward else None
            rollout.scores = score_episodes(rewards, prompts, groups, self._trainer_state())
        rollout.transcripts = [one for group in groups for one in group]
        return groups

    def _reply(
        self, rollout: Rollout, prompts: list[Prompt], prompt_ids: list[np.ndarray], keys: list[Key], count: int
    ) -> list[list[Transcript]]:
        """Episodes of one reply. Their scores go into the rollout."""
        with rollout.timing("sample"):
            requests = [Request(ids.tolist(), count, key) for ids, key in zip(prompt_ids, keys, strict=True)]
            groups = self._sampler.sample(requests, self._sampling)
        with rollout.timing("reward"):
            completions = self._completions(groups)
            rollout.scores = self._rewards.score(prompts, completions, self._trainer_state())
        return [
            [Transcript.of_reply(prompt, ids, reply, one.text) for reply, one in zip(group, decoded, strict=True)]
            for prompt, ids, group, decoded in zip(prompts, prompt_ids, groups, completions, strict=True)
        ]

    def _shown(self, prompt: Prompt, episode: Transcript, reward: float, extras: Any) -> dict[str, Any]:
        """An episode as a line of samples.jsonl."""
        turns = episode.turns if self._setup.agent else [self._parser.parse(episode.text, prompt.conversation)]
        line = {"prompt": Prompt(episode.prompt).text, "reply": episode.text, "reward": reward, "ended": episode.ended}
        if extras:
            line["extra"] = {column: values[0] for column, values in extras.items() if values}
        return line | {"messages": shown_messages([*episode.prompt.messages, *turns])}

    def _completions(self, groups: Sequence[Sequence[Reply]]) -> list[list[Completion]]:
        """The replies as rewards get them. Each is decoded by one rank, and only its text travels."""

        def decoded(reply: Reply) -> Completion:
            return replace(Completion.decode(self._setup.tokenizer, reply.ids, ended=reply.ended), ids=None)

        texts = iter(map_divided(self._setup.world, decoded, [reply for group in groups for reply in group]))
        return [[replace(next(texts), ids=reply.ids, parser=self._parser) for reply in group] for group in groups]

    def _trainer_state(self) -> TrainerState:
        last = max(self._setup.steps.stop - 1, 1)
        steps_per_epoch = math.ceil(len(self._setup.data.train) / self._setup.config.prompts_per_step) or 1
        return TrainerState(self._steps, last, self._steps / steps_per_epoch, math.ceil(last / steps_per_epoch))

    def _log_probs(self, language_model: LanguageModel, episodes: list[Episode]) -> Iterator[tuple[Episode, Tensor]]:
        token_log_probs = partial(language_model.forward.token_log_probs, temperature=self._sampling.temperature)
        return measure(language_model, episodes, lambda model, micro: token_log_probs(model, micro).log_probs)

    def _retries(self) -> int:
        return sum(model.engine.retries for model in self._setup.models)


def rollout_contents(config: RolloutConfig) -> dict[str, str]:
    """The digests of the rewards and tools, which are part of what defines the run."""
    require_extras(config)
    for source in reward_models(config):
        require_outside_the_run(source, "--reward", config)
    return {"reward": rewards_digest(config), **tools_digests(config)}


@contextmanager
def _open_agent(setup: Setup[Any]) -> Iterator[None]:
    config: RolloutConfig = setup.config
    if not config.has_tools:
        yield
        return
    with closing(Agent(config, setup.tokenizer, setup.world)) as setup.agent:
        silent = [one.name for one in setup.agent.descriptions.values() if not one.has_reward]
        if silent and not config.reward:
            raise InputError(f"Nothing would reward the episodes: {silent[0]} has no get_reward. Add one, or --reward.")
        yield


def require_outside_the_run(source: ModelSource, setting: str, config: RolloutConfig) -> None:
    if source.lies_in(Path(config.out).expanduser()):
        raise InputError(
            f"{setting} {source.name} is inside --out, and the run would overwrite it. Name another --out."
        )


def prepare_rewards(rewards: Rewards, data: Prepared, *, environments: bool = False) -> None:
    """Check that the rows have what the rewards read."""
    rewards.prepare(*(_Prompts(rows) for rows in (data.train, data.held_out) if len(rows)), environments=environments)


@dataclass(frozen=True)
class _Prompts(Sequence[Prompt]):
    """The prompts of some rows, each read when it is asked for."""

    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows.prompt(range(len(self))[index])


def rollout_needs(config: PpoConfig | GrpoConfig, spec: ModelSpec, *, average: bool = False) -> list[ModelSizes]:
    """The models that a rollout holds in memory: the policy with its reference, and the reward models."""
    scorers = [ModelSpec.of_saved(source, "score") for source in reward_models(config)]
    policy = ModelSizes.of(spec, snapshots=int(_keeps_reference(config)), average=average)
    return [
        replace(policy, samples=not config.rollout_url),
        *(ModelSizes.of(scorer, trains=False) for scorer in scorers),
    ]


def _refuse_images(data: Prepared) -> None:
    for rows in (data.train, data.held_out):
        if (row := rows.first_with_image()) is not None:
            raise InputError(
                printable(f"{rows.origin(row)} has an image, but --rollout-url sends only tokens. Leave that flag out.")
            )


def _keeps_reference(config: PpoConfig | GrpoConfig) -> bool:
    return config.kl_weight > 0 or config.log_kl


def _mean(values: np.ndarray) -> float:
    counted = values[~np.isnan(values)]
    return float(counted.mean()) if len(counted) else math.nan


def _standard_error(rewards: np.ndarray, prompts: np.ndarray) -> float:
    """The standard error of the mean reward, clustered by prompt, since replies to one prompt are alike."""
    counted = ~np.isnan(rewards)
    distinct, which = np.unique(prompts[counted], return_inverse=True)
    if len(distinct) < 2:
        return math.nan
    deviations = np.bincount(which, rewards[counted] - rewards[counted].mean())
    return math.sqrt((deviations**2).sum() * len(distinct) / (len(distinct) - 1)) / int(counted.sum())


rollout_algorithm = partial(
    Algorithm[Any],
    row_format="prompts",
    reference="optional",
    evaluation_metrics=("eval_reward",),
    lr_times_hidden_size=0.006,
    rows_per_step=lambda config: config.prompts_per_step,
    contents=rollout_contents,
    needs=rollout_needs,
    before_models=_open_agent,
)
"""Makes an `Algorithm`, with the fields filled in that all recipes with rollouts share."""

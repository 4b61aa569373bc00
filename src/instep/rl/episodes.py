"""Sampled replies on their way through an engine, with the replies to one prompt in one pass where they fit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from instep.data.tokenized.sequence import TokenSequence
from instep.engine.microbatch.budget import Verb
from instep.engine.report import ItemTooLargeError, StepReport
from instep.errors import InputError
from instep.lm.forward.logprobs import MicroBatch
from instep.lm.model import LanguageModel
from instep.seeds import derive_seed

Result = TypeVar("Result")
SupervisedRow = tuple[str, Sequence[TokenSequence]]
"""Where a row came from, and its sequences."""


@dataclass(eq=False)
class Episode:
    """A prompt and one reply. Its tensors have a number for each token of the reply, and are filled phase by phase."""

    group: int
    """Its prompt's place in the step."""
    origin: str
    sequence: TokenSequence
    ended: bool
    reward: float
    """NaN if the reply is skipped."""
    sampled_log_probs: Tensor
    old_log_probs: Tensor | None = None
    """The trainer's own, before the rollout's first update. A single update needs none."""
    log_ratios: Tensor = field(init=False)
    """log(policy / reference), as the rollout begins."""
    reference_log_probs: Tensor = field(init=False)
    advantages: Tensor = field(init=False)
    values: Tensor = field(init=False)
    returns: Tensor = field(init=False)

    @property
    def length(self) -> int:
        return len(self.sampled_log_probs)


@dataclass(frozen=True)
class EpisodeBatch:
    """What a loss is given."""

    episodes: list[Episode]
    micro: MicroBatch
    supervised: MicroBatch
    send: Callable[[Tensor], Tensor]

    def tokens(self, name: str) -> Tensor:
        """One of the episodes' tensors, for all tokens of the pass."""
        return self.send(torch.cat([getattr(episode, name) for episode in self.episodes]))


@dataclass(frozen=True)
class _Bundle:
    """One item for the engine: replies to one prompt, or a supervised row."""

    origin: str
    cost: int
    episodes: Sequence[Episode] = ()
    supervised: Sequence[TokenSequence] = ()


def token_count(episodes: Sequence[Episode]) -> int:
    return sum(episode.length for episode in episodes)


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, key=lambda episode: episode.group)]


def minibatches(episodes: Sequence[Episode], *, count: int, epochs: int, seed: int) -> list[list[Episode]]:
    """Each epoch deals the groups anew. With no episode there is still an update, which changes nothing."""
    groups, dealt = groups_of(episodes), []
    for epoch in range(epochs):
        order = np.random.RandomState(derive_seed(seed, epoch) % 2**32).permutation(len(groups))
        for hand in np.array_split(order, max(1, min(count, len(groups)))):
            dealt.append([episode for index in sorted(hand) for episode in groups[index]])
    return dealt


def measure(
    policy: LanguageModel, episodes: Sequence[Episode], function: Callable[[Any, MicroBatch], Tensor]
) -> Iterator[tuple[Episode, Tensor]]:
    """Each episode with its part of `function(model, micro)`, which has a number for each reply token."""

    def by_bundle(model: Any, bundles: list[_Bundle]) -> Sequence[Tensor]:
        numbers = function(model, _load(policy, bundles).micro).float()
        return numbers.split([token_count(bundle.episodes) for bundle in bundles])

    def run(bundles: list[_Bundle]) -> Tensor:
        return torch.cat([torch.empty(0), *policy.engine.map(bundles, by_bundle, cost=lambda bundle: bundle.cost)])

    numbers = _in_bundles(policy, episodes, (), "map", run)
    return zip(episodes, numbers.split([episode.length for episode in episodes]) if episodes else (), strict=True)


def update(
    policy: LanguageModel,
    episodes: Sequence[Episode],
    loss: Callable[[Any, EpisodeBatch], Mapping[str, Tensor]],
    supervised: Sequence[SupervisedRow] = (),
) -> StepReport:
    """One update. Each sum that `loss` names is divided by the number of reply tokens in all the episodes."""
    step = partial(
        policy.engine.step,
        loss=loss,
        weight=lambda bundle: token_count(bundle.episodes),
        cost=lambda bundle: bundle.cost,
        load=partial(_load, policy),
    )
    return _in_bundles(policy, episodes, supervised, "step", step)


def _in_bundles(
    policy: LanguageModel,
    episodes: Sequence[Episode],
    supervised: Sequence[SupervisedRow],
    verb: Verb,
    run: Callable[[list[_Bundle]], Result],
) -> Result:
    """The engine can't split an item. So a bundle must fit every rank's pass, and leave work for every rank."""
    engine, cost = policy.engine, partial(_cost, policy)
    budgets = engine.world.all_gather_object(engine.memory_plan.budget(verb) or math.inf)
    limit = min(*budgets, sum(map(cost, groups_of(episodes))) / min(engine.world.size, len(episodes) or 1) * 1.25)
    rows = [_Bundle(origin, sum(len(one.ids) for one in row), supervised=row) for origin, row in supervised]
    while True:
        parts = [part for group in groups_of(episodes) for part in _divided(group, cost, limit)]
        bundles = [_Bundle(part[0].origin, cost(part), part) for part in parts] + rows
        try:
            return run(bundles)
        except ItemTooLargeError as error:
            bundle = bundles[error.index]
        if len(bundle.episodes) < 2:
            raise InputError(
                f"{bundle.origin}: these {bundle.cost:,} tokens of prompt and reply do not fit in memory, even alone. "
                "Give each process more memory, or lower --max-length or --max-new-tokens in a branch (--from)."
            )
        limit = bundle.cost / 2
        engine.memory_plan = engine.memory_plan.halved(verb, bundle.cost)


def _divided(group: list[Episode], cost: Callable[[Sequence[Episode]], int], limit: float) -> list[list[Episode]]:
    """In order, into the fewest nearly equal parts that each cost no more than `limit`, or else into single replies."""
    for count in range(1, len(group)):
        parts = [group[len(group) * n // count : len(group) * (n + 1) // count] for n in range(count)]
        if all(cost(part) <= limit for part in parts):
            return parts
    return [[episode] for episode in group]


def _cost(policy: LanguageModel, episodes: Sequence[Episode]) -> int:
    """Replies that begin alike may cost a little less."""
    prompt = len(episodes[0].sequence.ids) - episodes[0].length
    return token_count(episodes) + prompt * (1 if policy.forward.fast_paths.sharing else len(episodes))


def _load(policy: LanguageModel, bundles: list[_Bundle]) -> EpisodeBatch:
    world, load = policy.engine.world, policy.forward.load
    episodes = [episode for bundle in bundles for episode in bundle.episodes]
    return EpisodeBatch(
        episodes,
        micro=load([episode.sequence for episode in episodes]),
        supervised=load([sequence for bundle in bundles for sequence in bundle.supervised]),
        send=lambda tensor: world.accelerator.send(tensor, world.device),
    )

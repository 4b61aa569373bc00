"""Episodes, and the engine calls on them: forward passes, minibatches and updates.

A minibatch is the episodes of one optimizer update. The engine splits it into micro-batches, and the replies to one
prompt stay in the same micro-batch where they fit, so that the prompt is computed once.
"""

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
    """A prompt and the policy's reply, which with tools has several turns.

    Its tensors have a number for each token that the policy sampled, in order, and are filled phase by phase.
    """

    group: int
    """Its prompt's place in the step. Episodes of one prompt form a group."""
    origin: str
    sequences: Sequence[TokenSequence]
    """Its tokens, with a weight of 1 on the policy's own. One sequence, unless the template rewrites earlier turns."""
    ended: bool
    reward: float
    """NaN if the reply is skipped."""
    sampled_log_probs: Tensor
    """The sampler's."""
    old_log_probs: Tensor | None = None
    """The trainer's, before the rollout's first update: the PPO ratio's denominator. A single update needs none."""
    log_ratios: Tensor = field(init=False)
    """log(policy / reference), as the rollout begins."""
    reference_log_probs: Tensor = field(init=False)
    advantages: Tensor = field(init=False)
    values: Tensor = field(init=False)
    """The critic's, each taken before its token."""
    returns: Tensor = field(init=False)
    """The critic's targets: advantages plus values."""

    @property
    def length(self) -> int:
        return len(self.sampled_log_probs)


@dataclass(frozen=True)
class EpisodeBatch:
    """One micro-batch of episodes, with any supervised rows: what a loss function is given."""

    episodes: list[Episode]
    micro: MicroBatch
    supervised: MicroBatch
    send: Callable[[Tensor], Tensor]

    def tokens(self, name: str) -> Tensor:
        """One of the episodes' tensors, for all reply tokens of the micro-batch, on the device."""
        return self.send(torch.cat([getattr(episode, name) for episode in self.episodes]))


@dataclass(frozen=True)
class _Item:
    """What the engine keeps in one micro-batch: some replies to one prompt, or a supervised row."""

    origin: str
    cost: int
    episodes: Sequence[Episode] = ()
    supervised: Sequence[TokenSequence] = ()


def token_count(episodes: Sequence[Episode]) -> int:
    return sum(episode.length for episode in episodes)


def sequences_of(episodes: Sequence[Episode]) -> list[TokenSequence]:
    return [sequence for episode in episodes for sequence in episode.sequences]


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, key=lambda episode: episode.group)]


def minibatches(episodes: Sequence[Episode], *, count: int, epochs: int, seed: int) -> list[list[Episode]]:
    """`count` minibatches for each epoch, of whole groups that are shuffled anew.

    With no episode there is still an empty minibatch, whose update changes nothing.
    """
    groups = groups_of(episodes)
    batches = []
    for epoch in range(epochs):
        order = np.random.RandomState(derive_seed(seed, epoch) % 2**32).permutation(len(groups))
        for indices in np.array_split(order, max(1, min(count, len(groups)))):
            batches.append([episode for index in sorted(indices) for episode in groups[index]])
    return batches


def measure(
    lm: LanguageModel, episodes: Sequence[Episode], function: Callable[[Any, MicroBatch], Tensor]
) -> Iterator[tuple[Episode, Tensor]]:
    """Run `function(model, micro)` without gradients. Gives each episode with its number for each reply token."""

    def by_item(model: Any, items: list[_Item]) -> Sequence[Tensor]:
        numbers = function(model, _load(lm, items).micro).float()
        return numbers.split([token_count(item.episodes) for item in items])

    def run(items: list[_Item]) -> Tensor:
        return torch.cat([torch.empty(0), *lm.engine.map(items, by_item, cost=lambda item: item.cost)])

    numbers = _run_as_items(lm, episodes, (), "map", run)
    return zip(episodes, numbers.split([episode.length for episode in episodes]) if episodes else (), strict=True)


def update(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    loss: Callable[[Any, EpisodeBatch], Mapping[str, Tensor]],
    supervised: Sequence[SupervisedRow] = (),
) -> StepReport:
    """One optimizer update on a minibatch. Each sum that `loss` names is divided by the minibatch's reply tokens."""
    step = partial(
        lm.engine.step,
        loss=loss,
        weight=lambda item: token_count(item.episodes),
        cost=lambda item: item.cost,
        load=partial(_load, lm),
    )
    return _run_as_items(lm, episodes, supervised, "step", step)


def _run_as_items(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    supervised: Sequence[SupervisedRow],
    verb: Verb,
    run: Callable[[list[_Item]], Result],
) -> Result:
    """Call `run` on the groups as engine items, and again on smaller items if one does not fit in memory.

    The engine can't split an item. So each must fit every rank's micro-batch, and leave work for every rank.
    """
    engine, groups = lm.engine, groups_of(episodes)
    sequences = sequences_of(episodes) + [one for _, row in supervised for one in row]
    lm.arithmetic.add(sequences, trains=verb == "step")
    cost = partial(_cost, lm)
    budgets = engine.world.all_gather_object(engine.memory_plan.budget(verb) or math.inf)
    cost_per_rank = sum(map(cost, groups)) / min(engine.mesh.data_parallel, len(episodes) or 1)
    limit = min(*budgets, 1.25 * cost_per_rank)
    rows = [_Item(origin, sum(len(one.ids) for one in row), supervised=row) for origin, row in supervised]
    while True:
        parts = [part for group in groups for part in _split(group, cost, limit)]
        items = [_Item(part[0].origin, cost(part), part) for part in parts] + rows
        try:
            return run(items)
        except ItemTooLargeError as error:
            item = items[error.index]
        if len(item.episodes) < 2:
            raise InputError(
                f"{item.origin}: these {item.cost:,} tokens of prompt and reply do not fit in memory, even alone. "
                "Give each process more memory, or lower --max-length or --max-new-tokens in a branch (--from)."
            )
        limit = item.cost / 2
        engine.memory_plan = engine.memory_plan.halved(verb, item.cost)


def _split(group: list[Episode], cost: Callable[[Sequence[Episode]], int], limit: float) -> list[list[Episode]]:
    """A group as the fewest nearly equal parts that each cost no more than `limit`, or else as single replies."""
    for count in range(1, len(group)):
        parts = [group[len(group) * n // count : len(group) * (n + 1) // count] for n in range(count)]
        if all(cost(part) <= limit for part in parts):
            return parts
    return [[episode] for episode in group]


def _cost(lm: LanguageModel, episodes: Sequence[Episode]) -> int:
    """The tokens that replies to one prompt take in a micro-batch. Those that begin alike may take a little fewer."""
    first, *others = sequences = sequences_of(episodes)
    prompt = first.ids[: first.weights.argmax()]
    repeats = sum(np.array_equal(one.ids[: len(prompt)], prompt) for one in others if lm.forward.fast_paths.sharing)
    return sum(len(one.ids) for one in sequences) - repeats * len(prompt)


def _load(lm: LanguageModel, items: list[_Item]) -> EpisodeBatch:
    world, load = lm.engine.world, lm.forward.load
    episodes = [episode for item in items for episode in item.episodes]
    return EpisodeBatch(
        episodes,
        micro=load(sequences_of(episodes)),
        supervised=load([sequence for item in items for sequence in item.supervised]),
        send=lambda tensor: world.accelerator.send(tensor, world.device),
    )

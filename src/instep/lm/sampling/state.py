"""The state of unfinished replies, and what a decoder does with a batch of them.

The state is all on the host, so a forward pass that runs out of memory loses no token.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from instep.errors import InputError
from instep.lm.sampling.interface import Request, Sampling
from instep.lm.sampling.text import Detokenizer
from instep.seeds import derive_seed


@dataclass(eq=False)
class ReplyState:
    """One reply while it is being sampled: its prompt, its seed, its settings and its tokens so far."""

    prompt: tuple[int, ...]
    """Replies that hold the same tuple object are a group."""
    seed: int
    settings: Sampling
    max_new_tokens: int
    on_token: Callable[[int], None] | None = None
    """Called with each new token, once it is in `ids`."""
    keeps_cache: bool = False
    """Whether its KV cache stays when it is done, for a next turn, for as long as no other reply needs the room."""
    previous: "ReplyState | None" = None
    """The turn before, whose KV cache serves for the tokens that both begin with."""
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    ended: bool = False
    detokenizer: Detokenizer | None = None
    """Its text so far, if the settings ask for one."""
    on_logits: Callable[[int, Tensor], None] | None = None
    """Called before `on_token` with a token's index in `ids` and its logits, which are valid only during the call."""

    def __post_init__(self) -> None:
        if self.detokenizer is None and self.settings.detokenizer:
            self.detokenizer = self.settings.detokenizer()

    def append(self, token: int, log_prob: float) -> None:
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.ended = token in self.settings.stop_ids
        if self.detokenizer:
            self.detokenizer.add(token)
            self.ended |= self.detokenizer.stopped is not None
        if self.on_token:
            self.on_token(token)

    @property
    def done(self) -> bool:
        return self.ended or len(self.ids) >= self.max_new_tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def max_length(self) -> int:
        """The length that it may reach, prompt included."""
        return len(self.prompt) + self.max_new_tokens

    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt, *self.ids)


@dataclass(frozen=True)
class BatchLimits:
    """The most that a rank works on at a time."""

    batch_size: int
    """Replies in one decode step."""
    prefill_tokens: int
    """Tokens in one prefill. A longer prompt goes alone."""
    cache_tokens: int
    """Tokens in the KV cache. A longer reply goes alone."""


class Batch(Protocol):
    """Replies that one rank is decoding. They may join and leave between any two steps."""

    def __len__(self) -> int:
        """The replies that were added, and are neither done nor aborted."""

    def add(self, states: Sequence[ReplyState]) -> None:
        """Queue replies that are not done. Each goes on from the tokens that it has."""

    def step(self) -> list[ReplyState]:
        """Advance the replies, and give those that are newly done. Tokens may reach a reply some steps late.

        A batch that only waits for another process returns every few milliseconds, since a feed works between steps.
        """

    def abort(self, state: ReplyState) -> None:
        """Give the reply no more tokens, and free its KV cache."""


class Feed(Protocol):
    """Replies that come and go while others are being decoded, as a server's do, and the turns of episodes."""

    batch_size: int
    """The most that may ever run at once."""
    states: list[ReplyState]
    """Those that have come and are still wanted. After running out of memory, a new batch starts with them."""

    def after_step(self, batch: Batch) -> bool:
        """Add to the batch and to `states`, or take from both. False closes the batch, though not its replies.

        While the batch is empty it may wait for more. It may abort a reply that is done, to free its KV cache.
        """


class Decoder(Protocol):
    """One rank's way to prefill and decode."""

    bytes_per_token: int
    """The size of its KV cache."""
    bytes_per_reply: int
    """The size of a reply's recurrent states."""

    def batch(
        self, limits: BatchLimits, *, gathered: bool, after_pass: Callable[[], None]
    ) -> AbstractContextManager[Batch]:
        """An empty batch, whose memory is freed on leaving. After an error, its replies can join another.

        `gathered`: a forward pass needs no all-gather of weights. `after_pass` is called after each.
        """


def run_batch(batch: Batch, states: Sequence[ReplyState], feed: Feed | None = None) -> None:
    """Decode these replies and any that the feed adds, until the batch is empty or the feed closes it."""
    batch.add(states)
    while batch:
        batch.step()
        if feed and not feed.after_step(batch):
            break


def initial_states(
    requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
) -> list[ReplyState]:
    """Check the settings and requests, and give an empty state for each reply, in order."""
    for name, holds, wanted in (
        ("temperature", 0 <= settings.temperature < float("inf"), "at least 0"),
        ("top_p", 0 < settings.top_p <= 1, "above 0 and at most 1"),
        ("top_k", settings.top_k >= 0, "at least 0"),
        ("repetition_penalty", settings.repetition_penalty > 0, "above 0"),
        ("max_new_tokens", settings.max_new_tokens >= 1, "at least 1"),
    ):
        if not holds:
            raise InputError(f"Can't sample with a {name} of {getattr(settings, name)}. It must be {wanted}.")
    states = []
    for index, request in enumerate(requests):
        prompt = tuple(np.asarray(request.prompt_ids).tolist())
        own_limit = settings.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        if not prompt:
            raise InputError(f"Request {index} has an empty prompt.")
        if own_limit < 1:
            raise InputError(f"Request {index} has no room for a reply.")
        limit = min(own_limit, settings.max_new_tokens)
        seeds = (derive_seed(0, *request.key, "sample", number) for number in range(request.count))
        states += [ReplyState(prompt, seed, settings, limit, on_token) for seed in seeds]
    return states

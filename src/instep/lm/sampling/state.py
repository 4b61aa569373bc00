"""The state of unfinished replies, and the limits on a batch of them.

The state is all on the host, so a forward pass that runs out of memory loses no token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from instep.errors import InputError
from instep.lm.sampling.interface import Request, Sampling
from instep.seeds import derive_seed


@dataclass(eq=False)
class ReplyState:
    """One reply while it is being sampled: its prompt, its seed and its tokens so far."""

    prompt: tuple[int, ...]
    seed: int
    max_new_tokens: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    ended: bool = False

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


def initial_states(requests: Sequence[Request], settings: Sampling) -> list[ReplyState]:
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
        states += [ReplyState(prompt, derive_seed(0, *request.key, "sample", n), limit) for n in range(request.count)]
    return states

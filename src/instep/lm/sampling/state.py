"""Replies in the making. All that they have reached is on the host, so a failed pass loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from instep.errors import InputError
from instep.lm.sampling.interface import Request, Sampling
from instep.seeds import derive_seed


@dataclass(eq=False)
class Row:
    prompt: tuple[int, ...]
    seed: int
    limit: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    ended: bool = False

    @property
    def done(self) -> bool:
        return self.ended or len(self.ids) >= self.limit

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def longest(self) -> int:
        """The length that it may reach."""
        return len(self.prompt) + self.limit

    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt, *self.ids)


@dataclass(frozen=True)
class Room:
    """What a rank works on at a time."""

    rows: int
    prompt_tokens: int
    """In one pass. A longer prompt goes alone."""

    def halved(self) -> "Room":
        return Room(max(1, self.rows // 2), max(1, self.prompt_tokens // 2))


def make_rows(requests: Sequence[Request], settings: Sampling) -> list[Row]:
    """A row for each reply, in order."""
    _check(settings)
    rows = []
    for index, request in enumerate(requests):
        prompt = tuple(np.asarray(request.prompt_ids).tolist())
        own_limit = settings.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        if not prompt or own_limit < 1:
            raise InputError(f"Request {index} has {'no room for a reply' if prompt else 'an empty prompt'}.")
        limit = min(own_limit, settings.max_new_tokens)
        rows += [Row(prompt, derive_seed(0, *request.key, "sample", n), limit) for n in range(request.count)]
    return rows


def _check(settings: Sampling) -> None:
    rules: dict[str, tuple[Callable[[float], bool], str]] = {
        "temperature": (lambda value: 0 <= value < float("inf"), "at least 0"),
        "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
        "top_k": (lambda value: value >= 0, "at least 0"),
        "repetition_penalty": (lambda value: value > 0, "above 0"),
        "max_new_tokens": (lambda value: value >= 1, "at least 1"),
    }
    for name, (holds, wanted) in rules.items():
        if not holds(value := getattr(settings, name)):
            raise InputError(f"Can't sample with a {name} of {value}. It must be {wanted}.")

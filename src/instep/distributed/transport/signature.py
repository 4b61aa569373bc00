"""A collective's signature, which ranks compare before they move anything, and the error when they differ."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType

import torch

import instep.distributed
from instep.distributed.errors import MismatchError, WorkFailedError, name_ranks


@dataclass(frozen=True, slots=True)
class Signature:
    """One rank's call of a collective, as far as all ranks must agree on it. Make it with `signature_of`."""

    operation: str
    dtype: str = ""
    count: int = 0
    reduction: str = ""
    root: int = 0
    device: str = ""
    digest: int = field(default=0, compare=False)
    """A hash of the fields above, which is what travels. Never zero."""
    checked: bool = field(default=True, compare=False)
    """False lets a transport skip the comparison where it would cost a message."""


@lru_cache(maxsize=4096)
def signature_of(
    operation: str,
    dtype: torch.dtype | None = None,
    count: int = 0,
    reduction: str = "",
    root: int = 0,
    device: str = "cpu",
    checked: bool = True,
) -> Signature:
    fields = (operation, dtype_name(dtype) if dtype else "", int(count), reduction, int(root), device)
    digest = hashlib.blake2b(repr(fields).encode(), digest_size=8).digest()
    return Signature(*fields, int.from_bytes(digest) >> 1 | 1, checked)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class SignatureMismatch(Exception):
    """Raised on every rank by a transport that found their signatures to differ. The group words the error."""

    def __init__(self, call: Signature) -> None:
        self.call = call


class BadCall(Exception):
    """This rank's own arguments don't fit together. The group tells the other ranks, which would otherwise wait."""


@dataclass(frozen=True)
class CallReport:
    """What a rank was doing in a round that went wrong."""

    call: Signature
    site: str
    invalid: str | None = None
    """What is wrong with its own arguments."""
    failure: str | None = None
    """The reason that it gave to `mark_failed`."""


_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (instep.distributed, torch))


def call_site() -> str:
    """The innermost line outside torch and `instep.distributed`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a thread of torch's"


_TOPICS = (
    ("operation", "the operation", "called {}"),
    ("dtype", "dtype", "sent {}"),
    ("count", "the number of elements", "sent {}"),
    ("reduction", "the reduction", "asked for {}"),
    ("root", "the root", "named rank {}"),
    ("device", "the kind of device", "used {}"),
)


def error_from(reports: Mapping[int, CallReport]) -> WorkFailedError | MismatchError:
    """The error for a round that went wrong. It depends only on `reports`, so it is the same on every rank."""
    if failures := {rank: each.failure for rank, each in reports.items() if each.failure is not None}:
        return WorkFailedError(failures)
    if invalid := {rank: each for rank, each in reports.items() if each.invalid is not None}:
        parts = _clauses(invalid, lambda each: f"called {each.call.operation} ({each.site}) but {each.invalid}")
        return MismatchError(" ".join(_capitalized(part) for part in parts))
    calls = [each.call for each in reports.values()]
    name, topic, verb = next(row for row in _TOPICS if len({getattr(call, row[0]) for call in calls}) > 1)
    parts = _clauses(reports, lambda each: f"{verb.format(getattr(each.call, name))} ({each.site})")
    return MismatchError(f"{calls[0].operation}: ranks disagree on {topic}. {_capitalized('; '.join(parts))}.")


def _clauses(reports: Mapping[int, CallReport], wording: Callable[[CallReport], str]) -> list[str]:
    """One clause for each set of ranks of which the same is said."""
    ranks = defaultdict(list)
    for rank, report in reports.items():
        ranks[wording(report)].append(rank)
    return [f"{name_ranks(them)} {said}" for said, them in ranks.items()]


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]

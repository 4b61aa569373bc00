"""What ranks compare before they move anything, and how a difference is put into words."""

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
class Call:
    """One rank's side of a collective. Make it with `describe`."""

    operation: str
    dtype: str = ""
    count: int = 0
    reduction: str = ""
    root: int = 0
    device: str = ""
    digest: int = field(default=0, compare=False)
    """Stands for the fields above. Never zero."""
    checked: bool = field(default=True, compare=False)
    """False lets a transport skip the comparison where it would cost a message."""


@lru_cache(maxsize=4096)
def describe(
    operation: str,
    dtype: torch.dtype | None = None,
    count: int = 0,
    reduction: str = "",
    root: int = 0,
    device: str = "cpu",
    checked: bool = True,
) -> Call:
    fields = (operation, dtype_name(dtype) if dtype else "", int(count), reduction, int(root), device)
    digest = hashlib.blake2b(repr(fields).encode(), digest_size=8).digest()
    return Call(*fields, int.from_bytes(digest) >> 1 | 1, checked)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Disagreement(Exception):
    """Raised on every rank by a transport that found their calls to differ. The group turns it into words."""

    def __init__(self, call: Call) -> None:
        self.call = call


class Refusal(Exception):
    """This rank's own arguments don't fit together. The group tells the other ranks, which would otherwise wait."""


@dataclass(frozen=True)
class Account:
    """What a rank was doing in a round that went wrong."""

    call: Call
    site: str
    refusal: str | None = None
    failure: str | None = None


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


def verdict(accounts: Mapping[int, Account]) -> WorkFailedError | MismatchError:
    """The error for a round that went wrong. It depends only on `accounts`, so it is the same on every rank."""
    if failures := {rank: each.failure for rank, each in accounts.items() if each.failure is not None}:
        return WorkFailedError(failures)
    operation = next(iter(accounts.values())).call.operation
    if refusals := {rank: each for rank, each in accounts.items() if each.refusal is not None}:
        parts = _alike(refusals, lambda each: f"called {each.call.operation} ({each.site}) but {each.refusal}")
        return MismatchError(" ".join(_capitalized(part) for part in parts))
    name, topic, verb = next(
        row for row in _TOPICS if len({getattr(each.call, row[0]) for each in accounts.values()}) > 1
    )
    parts = _alike(accounts, lambda each: f"{verb.format(getattr(each.call, name))} ({each.site})")
    return MismatchError(f"{operation}: ranks disagree on {topic}. {_capitalized('; '.join(parts))}.")


def _alike(accounts: Mapping[int, Account], wording: Callable[[Account], str]) -> list[str]:
    """One clause for each set of ranks of which the same is said."""
    ranks = defaultdict(list)
    for rank, account in accounts.items():
        ranks[wording(account)].append(rank)
    return [f"{name_ranks(them)} {said}" for said, them in ranks.items()]


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]

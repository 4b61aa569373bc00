"""Tensors that one rank of a host makes and all its ranks map, so that the host holds and computes them once."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from instep.distributed.rank_zero import on_every_rank
from instep.distributed.transport.connect import host_identity
from instep.distributed.world import World
from instep.notices import notice

Item = TypeVar("Item")
Result = TypeVar("Result")
_ITEMS_AT_A_TIME = 64
"""Each of their tensors takes a file descriptor until all ranks have mapped it."""


@dataclass(frozen=True)
class _Published:
    """A tensor in a rank's anonymous file."""

    path: str
    shape: torch.Size
    dtype: torch.dtype

    def mapped(self) -> Tensor:
        """Copy-on-write, so that a rank which changes it changes only its own."""
        size = self.shape.numel() * self.dtype.itemsize
        storage: Any = torch.UntypedStorage.from_file(self.path, shared=False, nbytes=size)
        return torch.empty(0, dtype=self.dtype).set_(storage).view(self.shape)


def map_on_host(world: World | None, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item: a tensor of the host, a dataclass that holds some, or None. Every rank calls it.

    The memory is free again once no rank of the host refers to it.
    """
    if world is None or world.size == 1 or not items:
        return list(map(function, items))
    own = host_identity()
    neighbours = [rank for rank, host in enumerate(world.all_gather_object(own)) if host == own]
    results: list[Result] = []
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        results += _one_round(world, neighbours, function, items[start : start + _ITEMS_AT_A_TIME])
    return results


def _one_round(world: World, neighbours: list[int], function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    count, results, problems = len(neighbours), [], []

    def publish(files: ExitStack) -> list[Any] | str:
        own = items[neighbours.index(world.rank) :: count]
        try:
            return [_replaced(function(item), Tensor, partial(_publish, files)) for item in own]
        except OSError as error:
            return str(error)

    def receive(by_rank: list[Any]) -> None:
        for place, item in enumerate(items):
            published = by_rank[neighbours[place % count]]
            try:
                if isinstance(published, str):
                    raise OSError(published)
                results.append(_replaced(published[place // count], _Published, _Published.mapped))
            except (OSError, RuntimeError) as error:  # torch's, if the file can't be opened
                problems.append(error)
                results.append(function(item))

    with ExitStack() as files:
        by_rank = on_every_rank(world, partial(publish, files))
        on_every_rank(world, partial(receive, by_rank))
    if problems:
        notice(f"The ranks of a host can't share weights ({problems[0]}), so each holds a copy while it loads.")
    return results


def _publish(files: ExitStack, tensor: Tensor) -> _Published:
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no anonymous files")
    file = files.enter_context(os.fdopen(os.memfd_create("instep-weights"), "wb"))
    os.fchmod(file.fileno(), 0o600)
    file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    file.flush()
    return _Published(f"/proc/{os.getpid()}/fd/{file.fileno()}", tensor.shape, tensor.dtype)


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The value, or its fields, changed where they are of this kind."""
    if isinstance(value, kind):
        return change(value)
    if not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(value, **{each.name: _replaced(getattr(value, each.name), kind, change) for each in fields(value)})

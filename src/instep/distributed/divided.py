"""Work on the host that is divided among the ranks. However long a rank's part takes, no other times out."""

import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed

from instep import hashing
from instep.devices.cpu.accelerator import Cpu
from instep.distributed.rank_zero import on_each_host, on_every_rank, on_rank_zero
from instep.distributed.world import World
from instep.hashing import Piece

Item = TypeVar("Item")
Result = TypeVar("Result")
_Request = dict[int, list[Piece]]
"""The pieces for each rank. A relative path begins at that rank's own name for the shared folder."""


def alone() -> World:
    """A world of this process only, on the host, whatever job it is a part of. Use it in a `with` block."""
    return World(Cpu(), torch.device("cpu"), None, local_rank=0, local_size=1, timeout=1, owns_process_group=False)


def map_divided(world: World, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, computed by one rank and given to all. Every rank passes the same items."""
    by_rank = on_every_rank(world, lambda: list(map(function, items[world.rank :: world.size])))
    return [by_rank[place % world.size][place // world.size] for place in range(len(items))]


def ranks_on_host(world: World) -> list[int]:
    """The ranks of this host. Every rank calls it."""
    own = (socket.gethostname(), world.rank - world.local_rank)
    places = world.all_gather_object(own)
    namesakes = [rank for rank, place in enumerate(places) if place[0] == own[0]]
    # Containers on different hosts may have one name.
    return namesakes if len(namesakes) <= world.local_size else [rank for rank in namesakes if places[rank] == own]


def hashing_for_rank_zero(world: World, shared: Path, function: Callable[[], Result]) -> Result:
    """As `on_rank_zero`, and the waiting ranks hash the files that it checks.

    `shared` is this rank's path of a folder that all hosts see. Files elsewhere are hashed on the host of rank 0.
    """
    if world.size == 1 or not torch.distributed.is_initialized():
        return on_rank_zero(world, function)
    return on_rank_zero(world, _Team(world, shared).serve(function if world.rank == 0 else None).result)


def hashing_for_each_host(world: World, function: Callable[[], Result]) -> dict[int, Result]:
    """As `on_each_host`, and each host's waiting ranks hash the files that it checks."""
    if world.size == 1:
        return on_each_host(world, function)
    return on_each_host(world, _Team(world).serve(function if 0 in (world.rank, world.local_rank) else None).result)


class _Team:
    """A `hashing.Team`. A leader's function runs on a thread, and its requests go out from the main one."""

    def __init__(self, world: World, shared: Path | None = None) -> None:
        self._world, self._on_host = world, ranks_on_host(world)
        self._shared = shared.absolute() if shared else None
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._answers: SimpleQueue[list[Any] | None] = SimpleQueue()
        self._leads = True

    def readers(self, paths: Sequence[Path]) -> list[int]:
        is_shared = not any(self._portable(path).is_absolute() for path in paths)
        return list(range(self._world.size)) if is_shared else self._on_host

    def hash(self, pieces: Mapping[int, Sequence[Piece]]) -> dict[Piece, Any]:
        self._requests.put({r: [replace(p, path=self._portable(p.path)) for p in own] for r, own in pieces.items()})
        if (answers := self._answers.get()) is None:
            raise CancelledError
        pairs = (pair for rank, own in pieces.items() for pair in zip(own, answers[rank], strict=True))
        return {piece: found for piece, found in pairs if found is not None}

    def serve(self, function: Callable[[], Result] | None) -> Future[Result]:
        """Hash for the ranks that lead, which are those with a `function`, until all of these have returned."""
        world = self._world
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._lead, function)
            try:
                while any(requests := on_every_rank(world, self._next_request)):
                    answers = on_every_rank(world, partial(self._hash_own, requests))
                    if self._leads:
                        self._answers.put([by_leader[world.rank] for by_leader in answers])
            finally:
                self._answers.put(None)  # after a fault, the leader must not wait for an answer
        return future

    def _lead(self, function: Callable[[], Any] | None) -> Any:
        hashing.team.set(self)
        try:
            return function() if function else None
        finally:
            self._requests.put({})

    def _next_request(self) -> _Request:
        request = self._requests.get() if self._leads else {}
        self._leads = bool(request)
        return request

    def _hash_own(self, requests: Sequence[_Request]) -> list[list[Any]]:
        return [list(map(self._hash_or_none, request.get(self._world.rank, ()))) for request in requests]

    def _hash_or_none(self, piece: Piece) -> Any:
        with suppress(OSError):
            return replace(piece, path=(self._shared or Path()) / piece.path).hash()
        return None

    def _portable(self, path: Path) -> Path:
        path = path.absolute()
        return path.relative_to(self._shared) if self._shared and path.is_relative_to(self._shared) else path

"""State that every rank holds whole. Each still writes and reads only a part of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from instep.distributed.world import World
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.shards import Shard
from instep.training.checkpoint.tensor_files import StoredTensor

_SAVED_TOGETHER = 1 << 28
"""A smaller state takes under a second to write, and is handier in one file."""
_READ_TOGETHER = 1 << 14
_ALIKE_ON_ALL_RANKS = ("weights", "average", "optimizer")


def divided_for_saving(states: dict[str, dict[str, Any]], world: World) -> dict[str, dict[str, Any]]:
    """The engines' `own_state`s. If they are large and nothing is sharded, each rank gets some rows as its shard."""
    leaves = list(_leaves(states))
    size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
    if size < _SAVED_TOGETHER or any(isinstance(leaf, Shard) for leaf in leaves):
        return states

    def own_rows(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dim()):
            return value
        return Shard(value.tensor_split(world.size)[world.rank], tuple(value.shape))

    return {
        engine: state | {part: _mapped(own_rows, state[part]) for part in _ALIKE_ON_ALL_RANKS if part in state}
        for engine, state in states.items()
    }


def read_together(state: dict[str, Any], world: World, mesh: Mesh) -> dict[str, Any]:
    """What `read_engine` gave, for all ranks to load at once."""
    replicas = mesh.replica_group(world) if 1 < mesh.shards < mesh.ranks else None

    def shared(value: Any) -> Any:
        is_large = isinstance(value, StoredTensor) and math.prod(value.shape) * value.dtype.itemsize >= _READ_TOGETHER
        return _ReadTogether(value.shape, value, world, replicas) if is_large else value

    return _mapped(shared, state) if world.size > 1 else state


@dataclass(frozen=True)
class _ReadTogether:
    """A tensor on disk. The ranks that want the same rows each read a part of their bytes, and all-gather them."""

    shape: tuple[int, ...]
    stored: StoredTensor
    world: World
    replicas: World | None
    """The ranks that hold the same shards as this one, if there are others."""

    def __getitem__(self, rows: slice | EllipsisType) -> Tensor:
        group, dtype = self.replicas if isinstance(rows, slice) else self.world, self.stored.dtype
        shape, skipped = self.stored.locate(rows)
        size = math.prod(shape) * dtype.itemsize
        if group is None or not size:
            return self.stored[rows]
        own = torch.zeros(math.ceil(size / group.size), dtype=torch.uint8)
        start = group.rank * len(own)
        self.stored.read_into(own[: max(0, size - start)], skipped + start)
        return group.all_gather(own).view(-1)[:size].view(dtype).view(shape)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _leaves(item)
    else:
        yield value


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)

"""Shards of a tensor: it is cut along dimension 0, as FSDP2 does. The last ranks' shards may be short, or empty."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.distributed.world import World
from instep.engine.parallel.grad_buffer import Bucket
from instep.engine.parallel.mesh import Mesh


@dataclass(frozen=True)
class Shard:
    """One rank's shard of a tensor."""

    local: Tensor
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    parts: int | None = None
    """How many shards it has. The first so many ranks hold them, and any others replicas. By default all ranks."""


def local_shard(whole: Any, world: World) -> Tensor:
    """This rank's shard of a tensor, or of one on disk, which then reads only that."""
    length = whole.shape[0]
    each = math.ceil(length / world.size)
    return whole[min(world.rank * each, length) : min((world.rank + 1) * each, length)]


def unshard(value: Any, world: World) -> Any:
    """The value with each `Shard` in its nested dicts replaced by its whole tensor, on the host of every rank."""
    if isinstance(value, dict):
        return {key: unshard(item, world) for key, item in value.items()}
    if isinstance(value, Shard):
        group = Mesh(world.size, "shard", value.parts).shard_group(world)
        return torch.cat(list(group.all_gather_uneven(value.local.detach().cpu()))).view(value.shape)
    return value


@dataclass(frozen=True)
class _Segment:
    """The same stretch of every rank's shard of one tensor, and its place in a message."""

    tensor: int
    start: int
    length: int
    place: int


class ShardExchange:
    """ZeRO-1's reduce-scatter and all-gather. Their buffers are made once, so that they can't run out of memory."""

    def __init__(self, world: World, largest_message: int) -> None:
        """A message holds parts of many tensors, and has up to `largest_message` bytes for all ranks together."""
        self._world = world
        # Whole numbers of the widest element, for each rank.
        self._width = 16 * (largest_message // world.size // 16 + 1)
        self._all = torch.zeros(world.size * self._width, dtype=torch.uint8, device=world.device)
        self._own = torch.zeros(self._width, dtype=torch.uint8, device=world.device)

    def buckets(self, wholes: Mapping[str, Tensor]) -> list[Bucket]:
        """The reduce-scatter of these contiguous tensors, in their order. Each rank's own shards become the sums."""
        names, tensors = list(wholes), list(wholes.values())
        return [
            Bucket(
                frozenset(names[segment.tensor] for segment in segments),
                partial(self._reduce_scatter, tensors, segments, own, message),
            )
            for segments, own, message in self._messages(tensors)
        ]

    def all_gather(self, shards: Sequence[Tensor], wholes: Sequence[Tensor], *, non_blocking: bool = False) -> None:
        """Fill contiguous tensors from the ranks' shards, which may have another dtype and be on the host."""
        for segments, own, message in self._messages(wholes):
            for segment in segments:
                inside = _stretch(shards[segment.tensor], segment)
                own[segment.place : segment.place + len(inside)].copy_(inside, non_blocking=non_blocking)
            self._world.all_gather(own, out=message)
            for segment in segments:
                for inside, staged in self._pairs(wholes[segment.tensor], segment, message):
                    inside.copy_(staged)

    def _reduce_scatter(self, wholes: Sequence[Tensor], segments: list[_Segment], own: Tensor, message: Tensor) -> None:
        for segment in segments:
            for inside, staged in self._pairs(wholes[segment.tensor], segment, message):
                staged.copy_(inside)
        self._world.reduce_scatter(message, out=own)
        for segment in segments:
            inside = _stretch(local_shard(wholes[segment.tensor], self._world), segment)
            inside.copy_(own[segment.place : segment.place + len(inside)])

    def _messages(self, wholes: Sequence[Tensor]) -> Iterator[tuple[list[_Segment], Tensor, Tensor]]:
        """For each message its segments, and buffers for one rank's part of it and for all parts."""
        for dtype in dict.fromkeys(whole.dtype for whole in wholes):
            counts = {index: self._shard_numel(whole) for index, whole in enumerate(wholes) if whole.dtype == dtype}
            for segments in _packed(counts, self._width // dtype.itemsize):
                size, width = self._world.size, segments[-1].place + segments[-1].length
                yield segments, self._own.view(dtype)[:width], self._all.view(dtype)[: size * width].view(size, width)

    def _shard_numel(self, whole: Tensor) -> int:
        """The number of elements in a shard of full length."""
        return math.ceil(len(whole) / self._world.size) * math.prod(whole.shape[1:])

    def _pairs(self, whole: Tensor, segment: _Segment, message: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a tensor and of a message: for the shards of full length, and for a short one."""
        flat, each = whole.view(-1), self._shard_numel(whole)
        full = len(flat) // each
        staged = message[:, segment.place : segment.place + segment.length]
        yield flat[: full * each].view(full, each)[:, segment.start : segment.start + segment.length], staged[:full]
        if len(rest := _stretch(flat[full * each :], segment)):
            yield rest, staged[full, : len(rest)]


def _packed(counts: dict[int, int], room: int) -> Iterator[list[_Segment]]:
    """Each message's segments, for shards of `counts` elements and messages with `room` for that many a rank."""
    segments, place = [], 0
    for tensor, count in counts.items():
        start = 0
        while start < count:
            length = min(count - start, room - place)
            segments.append(_Segment(tensor, start, length, place))
            start, place = start + length, place + length
            if place == room:
                yield segments
                segments, place = [], 0
    if segments:
        yield segments


def _stretch(shard: Tensor, segment: _Segment) -> Tensor:
    return shard.view(-1)[segment.start : segment.start + segment.length]

"""How a tensor is divided among ranks: by rows, as FSDP2 does. The last ranks may get fewer, or none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep.distributed.world import World

STAGING_BYTES = 1 << 25
"""Many tensors travel in one message of up to this size."""


@dataclass(frozen=True)
class Shard:
    """One rank's rows of a tensor."""

    rows: Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""


def span(shape: Sequence[int], rank: int, size: int) -> tuple[int, int]:
    """A rank's first row, and the one after its last."""
    rows = shape[0]
    each = -(-rows // size)
    return min(rank * each, rows), min((rank + 1) * each, rows)


def own_rows(whole: Any, world: World) -> Tensor:
    """Of a tensor, or of one on disk, which then reads only these."""
    start, stop = span(whole.shape, world.rank, world.size)
    return whole[start:stop]


def joined(value: Any, world: World) -> Any:
    """With each part in these nested dicts replaced by its whole tensor, on the host of every rank."""
    if isinstance(value, dict):
        return {key: joined(item, world) for key, item in value.items()}
    if isinstance(value, Shard):
        return torch.cat(list(world.all_gather_uneven(value.rows.detach().cpu()))).view(value.shape)
    return value


@dataclass(frozen=True)
class _Segment:
    """The same stretch of every rank's rows of one tensor, and its place in a message."""

    tensor: int
    start: int
    length: int
    place: int


class Exchange:
    """Moves rows between the ranks through one buffer, so that a step which has fitted so far can't fail here."""

    def __init__(self, world: World, largest_message: int) -> None:
        self._world = world
        # Whole numbers of the widest element, for each rank.
        self._width = 16 * (min(largest_message, STAGING_BYTES) // world.size // 16 + 1)
        self._all = torch.zeros(world.size * self._width, dtype=torch.uint8, device=world.device)
        self._own = torch.zeros(self._width, dtype=torch.uint8, device=world.device)

    def reduce_scatter(self, wholes: Sequence[Tensor]) -> None:
        """Each rank's own rows of these contiguous tensors become the sum over all ranks."""
        for segments, own, message in self._messages(wholes):
            for segment in segments:
                for inside, staged in self._pairs(wholes[segment.tensor], segment, message):
                    staged.copy_(inside)
            self._world.reduce_scatter(message, out=own)
            for segment in segments:
                inside = _stretch(own_rows(wholes[segment.tensor], self._world), segment)
                inside.copy_(own[segment.place : segment.place + len(inside)])

    def all_gather(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        """Fill contiguous tensors from each rank's rows, which may have another dtype and be on the host."""
        for segments, own, message in self._messages(wholes):
            for segment in segments:
                inside = _stretch(parts[segment.tensor], segment)
                own[segment.place : segment.place + len(inside)].copy_(inside)
            self._world.all_gather(own, out=message)
            for segment in segments:
                for inside, staged in self._pairs(wholes[segment.tensor], segment, message):
                    inside.copy_(staged)

    def _messages(self, wholes: Sequence[Tensor]) -> Iterator[tuple[list[_Segment], Tensor, Tensor]]:
        """For each message its segments, and buffers for one rank's part of it and for all parts."""
        for dtype in dict.fromkeys(whole.dtype for whole in wholes):
            counts = {index: self._each(whole) for index, whole in enumerate(wholes) if whole.dtype == dtype}
            for segments in _packed(counts, self._width // dtype.itemsize):
                size, width = self._world.size, segments[-1].place + segments[-1].length
                yield segments, self._own.view(dtype)[:width], self._all.view(dtype)[: size * width].view(size, width)

    def _each(self, whole: Tensor) -> int:
        """The elements of a rank that has its full number of rows."""
        return span(whole.shape, 0, self._world.size)[1] * math.prod(whole.shape[1:])

    def _pairs(self, whole: Tensor, segment: _Segment, message: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a tensor and of a message: for the ranks with all their rows, and for one with fewer."""
        flat, each = whole.view(-1), self._each(whole)
        full, staged = len(flat) // each, message[:, segment.place : segment.place + segment.length]
        yield flat[: full * each].view(full, each)[:, segment.start : segment.start + segment.length], staged[:full]
        if len(rest := _stretch(flat[full * each :], segment)):
            yield rest, staged[full, : len(rest)]


def _packed(counts: dict[int, int], room: int) -> Iterator[list[_Segment]]:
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


def _stretch(rows: Tensor, segment: _Segment) -> Tensor:
    return rows.view(-1)[segment.start : segment.start + segment.length]

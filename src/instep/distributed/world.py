"""The world: the ranks of a job, this process's rank and device among them, and their collectives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from instep.devices.contract import Accelerator
from instep.distributed.collectives import autograd, linked
from instep.distributed.collectives.adoption import adopt, backend_of, backend_timeout
from instep.distributed.collectives.api import Collectives
from instep.distributed.errors import MismatchError
from instep.distributed.hooks import Hooks
from instep.distributed.transport.device import DeviceTransport
from instep.distributed.transport.progress import Progress
from instep.distributed.warm_up import warm_up
from instep.distributed.watchdog.watchdog import Watchdog
from instep.errors import InputError

_open: list["World"] = []


def live_world() -> "World | None":
    """The world that was started last and is still open."""
    return _open[-1] if _open else None


class World(Collectives):
    """A job's ranks as this process sees them: its rank, its device, and the collectives between them.

    Made by `instep.start`, or by `subgroup` or `partition`. Use it in a `with` block, or `close` it.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        device: torch.device,
        process_group: dist.ProcessGroup | None,
        *,
        local_rank: int,
        local_size: int,
        timeout: float,
        owns_process_group: bool,
        parent: "World | None" = None,
    ) -> None:
        super().__init__(adopt(process_group, device.type, accelerator.limits, timeout))
        self.accelerator, self.device = accelerator, device
        self.process_group = process_group
        """torch's group of the same ranks. None for a process that runs alone."""
        self.local_rank, self.local_size = local_rank, local_size
        """This process's rank among the job's processes on its host, and their number."""
        self.hooks: Hooks = parent.hooks if parent else Hooks()
        self._owns_process_group, self._parent = owns_process_group, parent
        self._subgroups: list[World] = []
        self._partitions: dict[tuple[tuple[int, ...], ...], World] = {}
        self._filling = self._is_warm = False
        self._watchdog: Watchdog | None = parent._watchdog if parent else None
        self._progress: Progress | None = None
        if process_group and isinstance(transport := self._group.device_transports.get(device.type), DeviceTransport):
            self._watchdog = self._watchdog or Watchdog(self, accelerator, device)
            self._progress = Progress(self._group.members, process_group, accelerator)
            self._watchdog.watch(self._progress)
            transport.progress = self._progress
        if parent is None:
            _open.append(self)

    @property
    def backend(self) -> str:
        """The live group's backend for this world's device, or "none" where there is no group."""
        return backend_of(self.process_group, self.device.type)

    @property
    def timeout(self) -> float:
        """The seconds for which a rank waits for the others in a collective."""
        return self._group.members.timeout

    @property
    def filling(self) -> bool:
        """Whether this rank is running a dummy micro-batch, inside `filler`."""
        return self._filling or (self._parent is not None and self._parent.filling)

    @contextmanager
    def filler(self) -> Iterator[None]:
        """Mark the work inside as a dummy micro-batch, which only keeps this rank in step with the others.

        Its rows count for nothing in the differentiable collectives and in SyncBatchNorm.
        """
        before = self._filling
        self._filling = True
        try:
            yield
        finally:
            self._filling = before

    def warm_up(self) -> None:
        """Let the device's backend take the memory that it is going to need, the first time. All ranks call it."""
        if self._progress is not None and not self._is_warm:
            self._is_warm = True
            warm_up(self)

    def differentiable_all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in a new tensor. Every rank must run the backward pass."""
        return autograd.AllReduce.apply(tensor, self, self.filling)

    def differentiable_all_gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, however many each has, joined in rank order. Every rank must run the backward pass."""
        return autograd.AllGather.apply(torch.atleast_1d(rows), self, self.filling)

    def subgroup(self, ranks: Iterable[int], *, timeout: float | None = None) -> "World | None":
        """A world of these ranks, numbered from 0 in their order here, or None on the others. All ranks call it."""
        if self._parent is not None:
            raise InputError("A subgroup can't have subgroups. Make each subgroup from the whole world.")
        chosen = sorted(ranks)
        first, *others = self.all_gather_object(chosen)
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                raise MismatchError(f"subgroup: rank 0 listed {first} as its members and rank {rank} listed {theirs}.")
        if not chosen or len(set(chosen) & set(range(self.size))) != len(chosen):
            raise InputError(f"A subgroup needs distinct ranks from 0 to {self.size - 1}, and got {chosen}.")
        timeout = self.timeout if timeout is None else timeout
        group = dist.new_group(chosen, timeout=backend_timeout(self.backend, timeout)) if self.process_group else None
        return self._world_of(group, timeout) if self.rank in chosen else None

    def partition(self, parts: Iterable[Iterable[int]]) -> "World":
        """This rank's subgroup, where each rank is in one of `parts`. The first time, all ranks call it.

        The world and its partitions fail together: `mark_failed` on any of them releases the ranks that wait in all.
        The world keeps its partitions and closes them.
        """
        key = tuple(sorted(tuple(sorted(part)) for part in parts))
        if key == (tuple(range(self.size)),):
            return self
        if key not in self._partitions:
            if sorted(rank for part in key for rank in part) != list(range(self.size)):
                raise InputError(f"A partition needs each rank from 0 to {self.size - 1} once, and got {key}.")
            if len(key) == self.size:  # Ranks that are all alone need no process groups.
                self._partitions[key] = self._world_of(None, self._group.members.timeout)
            else:
                (self._partitions[key],) = filter(None, [self.subgroup(part) for part in key])
                linked.link(self._partitions[key]._group, self._group)
                self._partitions[key].warm_up()
        return self._partitions[key]

    def _world_of(self, group: dist.ProcessGroup | None, timeout: float) -> "World":
        local = {"local_rank": self.local_rank, "local_size": self.local_size}
        world = World(
            self.accelerator, self.device, group, **local, timeout=timeout, owns_process_group=True, parent=self
        )
        self._subgroups.append(world)
        return world

    def close(self) -> None:
        """Leave the other ranks. A process group that the program had made itself is left as it was."""
        self._close(orderly=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(orderly=kind is None)

    def _close(self, *, orderly: bool) -> None:
        siblings = _open if self._parent is None else self._parent._subgroups
        if self not in siblings:
            return
        siblings.remove(self)
        for subgroup in list(self._subgroups):
            subgroup._close(orderly=orderly)
        self._group.release()
        # Shutting down a device's backend can wait for peers, which after an exception may never come.
        may_wait = bool(self._group.device_transports) and not orderly
        if self._owns_process_group and self.process_group and dist.is_initialized() and not may_wait:
            dist.destroy_process_group(self.process_group)
        if self._watchdog is not None and self._parent is None:
            self._watchdog.close(orderly=orderly)
        elif self._watchdog is not None and self._progress is not None and orderly:
            self._watchdog.forget(self._progress)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device}, transport={self.transport.name})"

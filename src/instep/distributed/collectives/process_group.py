"""The "instep" backend: the checked collectives as a torch.distributed process group."""

# mypy: disable-error-code="override"
# torch calls only the first of each method's overloads.

from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep.distributed import internals
from instep.distributed.collectives import BACKEND
from instep.distributed.collectives.api import Collectives
from instep.distributed.collectives.async_ops import Pending
from instep.distributed.collectives.group import Group
from instep.distributed.collectives.reductions import REDUCTIONS
from instep.distributed.transport.connect import notice_once
from instep.distributed.transport.members import Members

_REDUCTIONS = {getattr(dist.ReduceOp, name.upper()): name for name in REDUCTIONS}


class CallWork(internals.WorkBase):
    """torch's handle on calls that are under way, or on none if they were blocking. They fill `tensors`."""

    def __init__(self, tensors: Sequence[Tensor], calls: Sequence[Pending[Any]] = ()) -> None:
        super().__init__()
        self._tensors, self._calls = list(tensors), calls

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and futures.wait([call.future for call in self._calls], timeout.total_seconds()).not_done:
            raise TimeoutError(f"The collective is still under way after {timeout.total_seconds():g} s.")
        for call in self._calls:
            call.wait()
        return True

    def is_completed(self) -> bool:
        return all(call.future.done() for call in self._calls)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        return self._calls[0].future.result()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        ended: torch.futures.Future[None] = torch.futures.Future()
        # Only an exception from a callback reaches torch's C++ side as an error.
        outcome = ended.then(lambda _: self._outcome())
        if self._calls:
            self._calls[-1].future.add_done_callback(lambda _: ended.set_result(None))
        else:
            ended.set_result(None)
        return outcome

    def _outcome(self) -> list[Tensor]:
        for call in self._calls:
            call.future.result()  # Not through `wait`: a failure counts as seen only when the caller has raised it.
        return self.result()


class ProcessGroup(dist.ProcessGroup):
    """A process group of the "instep" backend. Methods have the names and arguments that torch calls them with."""

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        members = Members(rank, tuple(options.global_ranks_in_group or range(size)), options.timeout.total_seconds())
        self._store = options.store
        self.group = Group(members, options.store, serves_torch=True)
        self._collectives = Collectives(self.group)
        gloo = self.group.gloo
        backend = gloo.backend if gloo else dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options.timeout)
        internals.attach_gloo(self, backend)

    def getBackendName(self) -> str:
        return BACKEND

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.members.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()

    abort = shutdown

    def allreduce(self, tensors: Any, opts: Any = None) -> CallWork:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if tensors[0].is_sparse:
            for tensor in tensors:
                total = self._collectives.all_reduce(*_reduction(tensor.to_dense(), opts))
                tensor.copy_(total.to_sparse(tensor.sparse_dim()))
            return CallWork(tensors)
        calls = [_reduction(tensor, opts, in_place=True) for tensor in tensors]
        return _run(opts, tensors, self._collectives.all_reduce, calls)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> CallWork:
        tensor, reduction = _reduction(tensors[0], opts, in_place=True)
        return _run(opts, tensors, self._collectives.reduce, [(tensor, opts.rootRank, reduction)])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> CallWork:
        return _run(opts, tensors, self._collectives.broadcast, [(tensors[0], opts.rootRank if opts else 0)])

    def allgather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> CallWork:
        uneven = len({part.numel() for part in outs[0]}) > 1
        collective = self._collectives.all_gather_uneven if uneven else self._collectives.all_gather
        return _run(opts, outs[0], collective, [(tensors[0], outs[0])])

    def allgather_coalesced(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> CallWork:
        calls = [(tensor, [row[index] for row in outs]) for index, tensor in enumerate(tensors)]
        return _run(opts, [part for row in outs for part in row], self._collectives.all_gather, calls)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> CallWork:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> CallWork:
        return _run(opts, outs, self._collectives.all_gather, list(zip(tensors, outs, strict=True)))

    def reduce_scatter(self, outs: list[Tensor], sources: list[Any], opts: Any = None) -> CallWork:
        calls = [(*_reduction(source, opts), out) for source, out in zip(sources, outs, strict=True)]
        return _run(opts, outs, self._collectives.reduce_scatter, calls)

    reduce_scatter_single_coalesced = reduce_scatter  # type: ignore[assignment]

    def reduce_scatter_single(self, out: Tensor, source: Tensor, opts: Any = None) -> CallWork:
        return self.reduce_scatter([out], [source], opts)

    def gather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> CallWork:
        out = outs[0] if outs else []
        return _run(opts, out, self._collectives.gather, [(tensors[0], opts.rootRank, out)])

    def scatter(self, outs: list[Tensor], sources: list[list[Tensor]], opts: Any) -> CallWork:
        return _run(opts, outs, self._collectives.scatter, [(outs[0], sources[0] if sources else None, opts.rootRank)])

    def alltoall(self, outs: list[Tensor], sources: list[Tensor], opts: Any = None) -> CallWork:
        return _run(opts, outs, self._collectives.all_to_all, [(sources, outs)])

    def all_to_all_single(
        self, out: Tensor, source: Tensor, out_splits: list[int], source_splits: list[int], opts: Any = None
    ) -> CallWork:
        sent = source.split(source_splits) if source_splits else source
        return _run(opts, [out], self._collectives.all_to_all, [(sent, out.split(out_splits) if out_splits else out)])

    def barrier(self, opts: Any = None) -> CallWork:
        return _run(opts, [], self._collectives.barrier, [()])

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> CallWork:
        return CallWork(tensors, [self._collectives.send(tensors[0], dst, tag, async_op=True)])

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> CallWork:
        return CallWork(tensors, [self._collectives.recv(tensors[0], src, tag, async_op=True)])

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> CallWork:
        return self.recv(tensors, None, tag)


for _name, _old_name in internals.OLD_NAMES.items():
    setattr(ProcessGroup, _old_name, getattr(ProcessGroup, _name))


def _run(opts: Any, results: Sequence[Tensor], collective: Callable[..., Any], calls: list[tuple]) -> CallWork:
    """Call `collective` with each tuple of arguments in `calls`, blocking or not as `opts` says."""
    if results and not results[0].is_cpu:
        notice_once(f"The instep backend stages {results[0].device.type} tensors through the host, which is slow.")
    async_op = getattr(opts, "asyncOp", True)
    handles = [collective(*args, async_op=async_op) for args in calls]
    return CallWork(results, handles if async_op else ())


def _reduction(source: Any, opts: Any, *, in_place: bool = False) -> tuple[Any, str]:
    """What to reduce, and how. `opts` may be the reduction itself."""
    reduction: Any = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    kind = getattr(reduction, "op", reduction)
    if kind != dist.ReduceOp.PREMUL_SUM:
        return source, _REDUCTIONS[kind]
    factor = internals.premultiplier(reduction)
    if isinstance(source, Tensor):
        return source.detach().mul_(factor) if in_place else source * factor, "sum"
    return [part * factor for part in source], "sum"

"""A transport's primitives as calls to a torch process group or backend."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from instep.distributed import internals
from instep.distributed.transport.base import NATIVE_REDUCTIONS, Sizes


class Primitives:
    """The unchecked, asynchronous calls of a torch process group or backend, whichever torch version it has."""

    def __init__(self, group: Any, timeout: timedelta | None = None) -> None:
        self._group, self._timeout = group, timeout

    def all_reduce(self, data: Tensor, reduction: str) -> dist.Work:
        options = self._options(dist.AllreduceOptions, reduceOp=NATIVE_REDUCTIONS[reduction])
        return self._group.allreduce([data], options)

    def reduce_scatter(self, source: Tensor, out: Tensor, reduction: str) -> dist.Work:
        options = self._options(dist.ReduceScatterOptions, reduceOp=NATIVE_REDUCTIONS[reduction])
        return internals.renamed(self._group, "reduce_scatter_single")(out, source, options)

    def all_gather(self, source: Tensor, out: Tensor) -> dist.Work:
        options = self._options(internals.AllgatherOptions)
        return internals.renamed(self._group, "all_gather_single")(out, source, options)

    def broadcast(self, data: Tensor, root: int) -> dist.Work:
        return self._group.broadcast([data], self._options(dist.BroadcastOptions, rootRank=root))

    def all_to_all(self, source: Tensor, out: Tensor, sizes: Sizes | None) -> dist.Work:
        """An all-to-all of `sizes` bytes, or of equal parts if that is None."""
        rank = self._group.rank()
        splits = ([row[rank] for row in sizes], sizes[rank]) if sizes else ([], [])
        options = self._options(dist.AllToAllOptions)
        return internals.renamed(self._group, "all_to_all_single")(out, source, *splits, options)

    def _options(self, kind: type, **values: Any) -> Any:
        options = kind()
        if self._timeout is not None:
            options.timeout = self._timeout
        for name, value in values.items():
            setattr(options, name, value)
        return options

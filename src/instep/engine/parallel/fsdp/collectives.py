"""FSDP2's collectives, sent through a sharding group's checked ones, from which a failing rank can release all.

They are asynchronous, so that they run behind the computation on any device, whether or not it has streams.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep.distributed.collectives.async_ops import Pending
from instep.distributed.collectives.process_group import CallWork
from instep.distributed.world import World


class _Collective:
    def __init__(self, group: World) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    """The all-gather of a block's weights. FSDP2 waits for it when the block is about to run."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> CallWork:
        return CallWork((), [self._group.all_gather(input_tensor, out=output_tensor, async_op=True)])


class BlockingReduceScatter(_Collective):
    """The reduce-scatter of a block's gradients, for which FSDP2's side stream waits at once."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._group.reduce_scatter(input_tensor, out=output_tensor)


class ReduceScatter(_Collective):
    """The reduce-scatter of a block's gradients, which stays under way while the next block's backward runs.

    FSDP2 adds the result to the gradient sums at once. So it is given `LateSum`s, and `finish` makes those additions.
    """

    def __init__(self, group: World) -> None:
        super().__init__(group)
        self._under_way: Pending[Tensor] | None = None
        self.additions: list[tuple[Tensor, Tensor]] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.finish()  # Here FSDP2 is still on the computation's stream, whose memory the last message's input is.
        return super().allocate(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._under_way = self._group.reduce_scatter(input_tensor, out=output_tensor, async_op=True)

    def finish(self) -> None:
        if self._under_way is not None:
            self._under_way.wait()
        for total, gradient in self.additions:
            total.add_(gradient)
        self.drop()

    def drop(self) -> None:
        self._under_way, self.additions = None, []


class LateSum:
    """A shard's gradient sum, to which a gradient is added only once its reduce-scatter has finished."""

    def __init__(self, total: Tensor, reduction: ReduceScatter) -> None:
        self._total, self._reduction = total, reduction

    def __iadd__(self, gradient: Tensor) -> "LateSum":
        self._reduction.additions.append((self._total, gradient))
        return self

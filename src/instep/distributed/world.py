"""The ranks of a job, and their collectives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from instep.devices.contract import Accelerator
from instep.distributed.errors import WorkFailedError


class World:
    def __init__(
        self, accelerator: Accelerator, device: torch.device, local_rank: int, local_size: int, host: Any, owns: bool
    ) -> None:
        self.accelerator, self.device, self.local_rank, self.local_size = accelerator, device, local_rank, local_size
        self._host, self._owns = host, owns
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if host is not None else (0, 1)
        self.filling = False
        self.transport = "gloo"

    def __enter__(self) -> "World":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._owns and kind is None:
            dist.destroy_process_group()

    @property
    def backend(self) -> str:
        return str(dist.get_backend()) if self._host is not None else "none"

    def _round(self, value: Any = None, failed: str | None = None) -> list[Any]:
        if self.size == 1:
            return [(value, failed)]
        out: list[Any] = [None] * self.size
        dist.all_gather_object(out, (value, failed), group=self._host)
        return out

    def all_gather_object(self, value: Any) -> list[Any]:
        answers = self._round(value)
        if reasons := {rank: why for rank, (_, why) in enumerate(answers) if why is not None}:
            raise WorkFailedError(reasons)
        return [value for value, _ in answers]

    def mark_failed(self, reason: str) -> dict[int, str]:
        return {rank: why for rank, (_, why) in enumerate(self._round(failed=reason)) if why is not None}

    def broadcast_object(self, value: Any, src: int = 0) -> Any:
        return self.all_gather_object(value if self.rank == src else None)[src]

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum", async_op: bool = False, check: bool = True) -> Any:
        self.barrier()
        if self.size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        return tensor

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        self.barrier()
        if self.size > 1:
            dist.broadcast(tensor, src)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.all_gather_object(tensor.cpu())).to(tensor.device)

    @contextmanager
    def filler(self) -> Iterator[None]:
        before, self.filling = self.filling, True
        try:
            yield
        finally:
            self.filling = before

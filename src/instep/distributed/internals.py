"""Every private or renamed torch name that `instep.distributed` uses."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["AllgatherOptions", "BatchNorm"]

OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
"""What torch called a process group's methods before 2.13."""


def renamed(group: Any, name: str) -> Any:
    """A process group's method, under its present name or its old one."""
    return getattr(group, name, None) or getattr(group, OLD_NAMES[name])


def attach_gloo(group: dist.ProcessGroup, backend: Any) -> None:
    """Make `backend` the CPU backend of `group`, which torch asks for its name and its device types."""
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)


def premultiplier(reduction: dist.ReduceOp) -> Any:
    """The factor of a PREMUL_SUM."""
    return reduction.__getstate__()[1]  # type: ignore[index]


def sender_of(work: dist.Work) -> int:
    return work._source_rank()


class WorkBase(dist.Work):
    """torch's Work, with the private method by which torch asks a finished receive for its sender."""

    def _source_rank(self) -> int:
        return self.source_rank()

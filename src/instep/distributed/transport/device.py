"""The transport of an accelerator, through its own backend."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep.devices.contract import Limits
from instep.distributed.transport.base import Sizes, Transport
from instep.distributed.transport.primitives import Primitives
from instep.distributed.transport.progress import Progress
from instep.distributed.transport.signature import Signature
from instep.notices import notice


class DeviceTransport:
    """An accelerator's transport: signatures are compared on the host, and the device's backend moves the data."""

    on_host = False

    def __init__(self, host: Transport, group: dist.ProcessGroup, limits: Limits) -> None:
        self.agree = host.agree
        self._host, self._primitives = host, Primitives(group)
        self.progress: Progress | None = None
        """The record that a world's watchdog reads."""
        self._lacking: set[str] = set()
        self.reducible = frozenset(
            {torch.float32, torch.float64, torch.bfloat16, torch.int32}
            | (set() if limits.no_int64_collectives else {torch.int64})
        )

    def all_reduce(self, call: Signature, data: Tensor, reduction: str) -> dist.Work | None:
        self.agree(call)
        return self._launch("all_reduce", call, data, reduction) if data.numel() else None

    def broadcast(self, call: Signature, data: Tensor, root: int) -> dist.Work | None:
        self.agree(call)
        return self._launch("broadcast", call, data, root) if data.numel() else None

    def all_gather(self, call: Signature, source: Tensor, out: Tensor) -> dist.Work | None:
        return self._move("all_gather", call, source.numel(), source, out)

    def reduce_scatter(self, call: Signature, source: Tensor, out: Tensor, reduction: str) -> dist.Work | None:
        return self._move("reduce_scatter", call, source.numel(), source, out, reduction)

    def all_to_all(self, call: Signature, source: Tensor, out: Tensor, sizes: Sizes) -> dist.Work | None:
        return self._move("all_to_all", call, max(map(max, sizes)), source, out, sizes)

    def _launch(self, name: str, call: Signature, *args: Any) -> dist.Work:
        launch = partial(getattr(self._primitives, name), *args)
        return self.progress.start(call.operation, launch) if self.progress else launch()

    def _move(self, name: str, call: Signature, size: int, source: Tensor, out: Tensor, *args: Any) -> dist.Work | None:
        """Run a primitive that a backend need not have, through the host if this one lacks it."""
        self.agree(call)
        if not size:
            return None
        if name not in self._lacking:
            try:
                return self._launch(name, call, source, out, *args)
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "does not support" not in str(error):
                    raise
            self._lacking.add(name)
            notice(f"This device's backend has no {name}, so that goes through the host, which is slower.")
        staged = torch.empty_like(out, device="cpu")
        getattr(self._host, name)(call, source.cpu(), staged, *args)
        out.copy_(staged)
        return None

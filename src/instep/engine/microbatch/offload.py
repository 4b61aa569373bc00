"""Offloaded activations: each checkpointed block's input waits on the host between forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep.devices.ops.host_link import HostCopy, HostLink
from instep.engine.microbatch.recompute import checkpointed


@dataclass
class _Input:
    """One block's input, on the host, and from its prefetch until its use on the device too."""

    on_host: HostCopy
    previous: "_Input | None"
    prefetched: Tensor | None = None


class ActivationOffload:
    """The offloaded inputs of one micro-batch.

    An input leaves while its block computes, and returns while the next block's backward does. The device's work
    waits for a copy before its memory is let go or read, so the peak does not depend on how fast the link is.
    """

    def __init__(self, link: HostLink, room: float) -> None:
        """Inputs beyond `room` bytes stay on the device: a host that runs out kills the process."""
        self._link, self._room = link, room
        self._inputs: list[_Input] = []

    def checkpointed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Activation checkpointing that offloads the block's first tensor. The others tend to be shared by all."""
        hidden = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        # It returns contiguous, and other strides could make the second run differ from the first.
        if hidden is None or not (torch.is_grad_enabled() and hidden.is_contiguous() and hidden.nbytes <= self._room):
            return checkpointed(forward, *args, **kwargs)
        self._room -= hidden.nbytes
        own = _Input(self._link.to_host(hidden.detach()), self._inputs[-1] if self._inputs else None)
        self._inputs.append(own)
        # The graph keeps the hooks, so they must not refer to the tensor itself.
        identity = _identity(hidden)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: own if _identity(t) == identity else t, self._unpack):
            output = checkpointed(forward, *args, **kwargs)
        self._link.wait()
        if _identity(hidden) != identity:
            raise RuntimeError("A block changed its input in place, so its activations can't be offloaded.")
        return output

    def close(self) -> None:
        """Let go of everything, but not before the copies that a failed micro-batch has left running."""
        self._link.wait()
        for own in self._inputs:
            own.prefetched = own.previous = None
        self._inputs.clear()

    def _unpack(self, saved: "Tensor | _Input") -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        self._prefetch(saved)
        self._link.wait()
        hidden, saved.prefetched = saved.prefetched, None
        if saved.previous is not None:
            self._prefetch(saved.previous)
        assert hidden is not None
        return hidden

    def _prefetch(self, own: _Input) -> None:
        if own.prefetched is None:
            own.prefetched = self._link.to_device(own.on_host)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version

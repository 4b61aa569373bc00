"""Gradients that are reduced during a step's last backward, a bucket at a time, as soon as they are complete.

A rank's buckets wait for the other ranks on the world's background thread, and travel on a side stream. So backward
never waits, however unequal the ranks' micro-batches are. They are checked collectives, in one order on all ranks.

A bucket that has gone holds the sum over the ranks, and no rank can take its part back. So a rank that fails after it
has `started` can't retry alone: it marks the work as failed, and all ranks begin again from zero.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from instep.distributed.collectives.async_ops import Pending
from instep.distributed.world import World
from instep.engine.parallel.grad_buffer import Bucket
from instep.engine.parallel.placement import can_shard


class LateGradientError(Exception):
    """A gradient grew after its bucket had gone, so the attempt must be made again. Its text is a notice."""


def can_overlap(world: World) -> bool:
    """Whether collectives run beside the computation. On the host they would only take its cores."""
    return world.has_backend_for(world.device) and can_shard(world)


class OverlappedReduction:
    """One rank's buckets, and how far they have been sent.

    An attempt calls `reset`, `expect_last_backward` if it has a micro-batch, and `send_rest`. After the ranks have
    agreed comes `finish`, which alone is enough. It sends the last bucket, since no computation is left to hide that.
    """

    def __init__(self, world: World, buckets: Sequence[Bucket], parameters: Mapping[str, Tensor]) -> None:
        self._world, self._buckets = world, buckets
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._module = world.accelerator.module
        self._stream = self._module.Stream(world.device)
        self._sent: list[Pending[None]] = []
        self._sent_names: set[str] = set()
        self._late: str | None = None
        self._last_backward_is_next = False
        self._trusts_graph = True

    @property
    def started(self) -> bool:
        return bool(self._sent)

    def reset(self) -> None:
        """Forget what has been sent, once nothing writes to the gradients any more. Its failures are known already."""
        futures.wait([pending.future for pending in self._sent])
        self._module.current_stream(self._world.device).wait_stream(self._stream)
        self._sent, self._sent_names = [], set()
        self._late, self._last_backward_is_next = None, False

    def expect_last_backward(self) -> None:
        self._last_backward_is_next = self._trusts_graph

    @contextmanager
    def during_backward(self, objective: Tensor) -> Iterator[None]:
        """The context of a backward. The last one sends each bucket when its parameters have left the graph.

        Autograd visits a parameter's accumulator once, after all its uses. It does so even if those were kernels that
        added the gradient to its sum themselves, for which the parameter's own hooks are not called.
        """
        awaited: set[str] = set()

        def complete(name: str, *_: object) -> None:
            awaited.discard(name)
            self._send_all_before(awaited)

        with ExitStack() as hooks:
            for leaf, accumulator in _accumulators(objective) if self._last_backward_is_next else ():
                if (name := self._names.get(id(leaf))) is not None:
                    awaited.add(name)
                    hooks.enter_context(accumulator.register_hook(partial(complete, name)))
            yield

    def note_gradient(self, name: str) -> None:
        """Called for every addition to a gradient, so that a sum is right even where the graph did not show a use."""
        if name in self._sent_names:
            self._late = name

    def send_rest(self) -> None:
        """Send what the other ranks may be waiting for. This rank's gradients are complete."""
        if self._late is not None:
            self._trusts_graph = False
            raise LateGradientError(
                f"On rank {self._world.rank}, {self._late} got a gradient that autograd's graph did not show, as under "
                "reentrant checkpointing. Gradients are now reduced after backward, which is slower."
            )
        self._send_all_before(set())

    def finish(self) -> None:
        """Reduce all that is left. The device's later work sees the sums."""
        unsent = self._buckets[len(self._sent) :]
        for pending in self._sent:
            pending.wait()
        self.reset()
        for bucket in unsent:
            bucket.reduce()

    def _send_all_before(self, incomplete: set[str]) -> None:
        for bucket in self._buckets[len(self._sent) : -1]:
            if not bucket.names.isdisjoint(incomplete):
                return
            computed = self._module.current_stream(self._world.device).record_event()
            self._sent.append(self._world.in_background(partial(self._reduce, bucket, computed)))
            self._sent_names |= bucket.names

    def _reduce(self, bucket: Bucket, computed: Any) -> None:
        self._module.set_device(self._world.device.index)  # each thread has a current device of its own
        self._stream.wait_event(computed)
        with self._module.stream(self._stream):
            bucket.reduce()


def _accumulators(objective: Tensor) -> Iterator[tuple[Tensor, Node]]:
    """Each leaf of the objective's graph, with the node that adds up its gradient."""
    seen: set[Node] = set()
    unvisited = [objective.grad_fn]
    while unvisited:
        if (node := unvisited.pop()) is None or node in seen:
            continue
        seen.add(node)
        unvisited += [following for following, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf, node

"""Which savings each micro-batch makes: activation checkpointing, offloaded activations and tiles, in that order."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from torch import nn

from instep.devices import host_memory
from instep.distributed.world import World
from instep.engine.blocks import Stage, Transform, add_transform, remove_transform
from instep.engine.microbatch.budget import MemoryPlan, Savings, Verb
from instep.engine.microbatch.offload import ActivationOffload
from instep.engine.microbatch.recompute import checkpointed, tiled

_RETRIES_TO_CHECKPOINT_ALL = 4
_USABLE_ON_HOST = 0.9


class MemorySaver:
    """Chooses a micro-batch's savings, and transforms the model for it. So a long row does not slow the short ones."""

    def __init__(self, world: World, blocks: Sequence[nn.Module]) -> None:
        self._world, self.blocks = world, blocks
        self.tileable: Sequence[nn.Module] = ()
        """The modules that treat each position of a row alone, such as MLPs and norms."""
        self.expected: Callable[[float, int], Savings] = lambda cost, items: Savings()
        """What a micro-batch of this cost and this many items is expected to need, if anyone can tell."""

    def choose(self, plan: MemoryPlan, verb: Verb, cost: float, items: int) -> Savings:
        """What is asked for, what is expected to be needed, and what has turned out to be."""
        always = Savings(len(self.blocks) if plan.recompute or plan.offload else 0, bool(plan.offload))
        savings = always.combined(self.expected(cost, items))
        for lowest, needed in plan.shortfalls:
            if cost >= lowest:
                savings = savings.combined(needed)
        if verb == "map":
            return Savings(tiled=savings.tiled)
        return savings if plan.may_recompute else always

    def next_after(self, failed: Savings, plan: MemoryPlan, verb: Verb) -> Savings | None:
        """The next savings to try for an item that did not fit, or None if there are no more."""
        blocks = len(self.blocks)
        if verb == "step":
            if not plan.may_recompute:
                return None
            if failed.checkpointed < blocks:
                more = math.ceil(blocks / _RETRIES_TO_CHECKPOINT_ALL)
                return failed._replace(checkpointed=min(blocks, failed.checkpointed + more))
            if blocks and not failed.offloaded and plan.offload is None and self._world.device.type != "cpu":
                return failed._replace(offloaded=True)
        return failed._replace(tiled=True) if self.tileable and not failed.tiled else None

    @contextmanager
    def applied(self, savings: Savings) -> Iterator[None]:
        """The context of one micro-batch's forward and backward."""
        with ExitStack() as undo:

            def transform(module: nn.Module, stage: Stage, function: Transform) -> None:
                add_transform(module, stage, function)
                undo.callback(remove_transform, module, stage)

            checkpoint: Transform = checkpointed
            if savings.offloaded and self._world.device.type != "cpu":
                offload = ActivationOffload(self._world.accelerator.host_link(self._world.device), self._room_on_host)
                undo.callback(offload.close)
                checkpoint = offload.checkpointed
            for block in self.blocks[: savings.checkpointed]:
                transform(block, Stage.CHECKPOINTING, checkpoint)
            for module in self.tileable if savings.tiled else ():
                transform(module, Stage.TILES, partial(tiled, module))
            yield

    @cached_property
    def _room_on_host(self) -> float:
        """Read once: torch keeps pinned memory for the next micro-batch, and the system counts that as taken."""
        return _USABLE_ON_HOST * host_memory.free_bytes() / self._world.local_size

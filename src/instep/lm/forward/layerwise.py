"""Layer-wise execution: a model on the host runs on the device, in another dtype, with one block there at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.host_memory import limit_freed_pages, return_freed_pages
from instep.distributed.world import World
from instep.engine.parallel.placement import HOST, Holders, compute_dtype, is_quantized, move_buffers
from instep.lm.hf.deferred import source_of
from instep.lm.hf.loading import repeated_blocks

_RUNNING_BYTES = 6
"""For each weight in use: four in fp32, and a margin for the pass."""


def place_if_room(model: PreTrainedModel, world: World, room: float) -> None:
    """Move the model to the device, if it can then still run layer-wise in fp32. Each pass is spared a copy of it."""
    holders = Holders(model)
    inner, outer = holders.by_block(repeated_blocks(model))
    running = max(sum(holders.get(name).numel() for name in (*outer, *names)) for names in (*inner, []))
    whole = sum(parameter.nbytes for parameter in model.parameters())
    if whole + _RUNNING_BYTES * running <= min(room, world.accelerator.memory().available):
        world.accelerator.place(model, world.device)


@contextmanager
def layerwise(
    model: PreTrainedModel,
    world: World | None,
    dtype: torch.dtype,
    read: Callable[[str, Tensor], Tensor] = lambda name, own: own,
) -> Iterator[None]:
    """Inside, the model runs layer-wise, forward only. Buffers stay on the device afterwards.

    Without a world it runs on the host. `read` gives the values that a parameter has while its block runs.
    """
    holders = Holders(model)
    blocks = repeated_blocks(model)
    inner, outer = holders.by_block(blocks)
    if world:
        move_buffers(model, world)
    originals: dict[str, nn.Parameter] = {}

    def bring(names: Sequence[str], *_: Any) -> None:
        for name in names:
            own = holders.get(name)
            values = own.detach() if is_quantized(own) else read(name, source_of(own).read())
            copy = values.to(world.device if world else HOST).to(compute_dtype(own, dtype))
            originals[name] = own
            holders.set(name, nn.Parameter(copy, own.requires_grad))

    def drop(names: Sequence[str], *_: Any) -> None:
        for name in originals.keys() & set(names):
            copy = holders.get(name)
            holders.set(name, originals.pop(name))
            copy.data = copy.data.new_empty(0)  # a graph may still refer to it
        limit_freed_pages()

    with ExitStack() as hooks:
        hooks.callback(return_freed_pages)
        hooks.callback(lambda: drop(list(originals)))
        bring(outer)
        for block, names in zip(blocks, inner, strict=True):
            hooks.enter_context(block.register_forward_pre_hook(partial(bring, names), prepend=True))
            hooks.enter_context(block.register_forward_hook(partial(drop, names), always_call=True))
        yield

"""The warm-up of a device's backend, before the device's memory is divided up.

A backend connects each of its algorithms when a message's size first selects it, and takes device memory for that
outside torch's allocator. Left alone, it would do so in the first step: when the device is fullest, and with no retry.
"""

from typing import TYPE_CHECKING

import torch

from instep.distributed.errors import LostRankError, WorkFailedError
from instep.errors import InstepError
from instep.notices import notice
from instep.units import format_bytes

if TYPE_CHECKING:
    from instep.distributed.world import World

_FP32 = 4
_SMALLEST_BYTES, _GROWTH = 1 << 10, 4
_MEMORY_FRACTION = 1 / 4
_MOST_RANKS_FOR_ALL_TO_ALL = 16
"""It takes buffers for every pair of ranks, and training uses it only in small groups."""


def warm_up(world: "World") -> None:
    """Run each collective of training at every size that could select another algorithm. All ranks call it."""
    accelerator = world.accelerator
    own = accelerator.memory().available, accelerator.link_hazards(world.local_size)
    available, hazards_by_rank = zip(*world.all_gather_object(own), strict=True)
    hazards = list(dict.fromkeys(hazard for each in hazards_by_rank for hazard in each))
    for hazard in hazards:
        notice(hazard)
    size, largest = _SMALLEST_BYTES, min(accelerator.bulk_message_bytes, _MEMORY_FRACTION * min(available))
    try:
        while size <= largest:
            _send_each(world, size)
            size *= _GROWTH
        accelerator.synchronize()
    except (LostRankError, WorkFailedError):
        raise
    except RuntimeError as error:
        reason = " ".join(str(error).partition("Exception raised from")[0].split()).rstrip(".")
        advice = " ".join(hazards) or "Run instep doctor on the same devices."
        raise InstepError(
            f"Rank {world.rank}'s backend, {world.backend}, failed at its first messages of {format_bytes(size)} "
            f"({reason}). {advice}"
        ) from error
    accelerator.release_memory()


def _send_each(world: "World", size: int) -> None:
    part = max(1, size // _FP32 // (2 * world.size))
    whole = torch.zeros(2 * part * world.size, dtype=torch.float32, device=world.device)
    shard = whole.new_zeros(2 * part)
    world.all_gather(shard, out=whole)
    world.reduce_scatter(whole, out=shard)
    world.all_reduce(whole)
    world.broadcast(whole)
    if world.size <= _MOST_RANKS_FOR_ALL_TO_ALL:
        source, out = whole.chunk(2)
        world.all_to_all(source, out)

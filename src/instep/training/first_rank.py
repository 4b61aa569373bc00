"""Work that one rank does for all, such as writing the run's folder."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch.distributed

from instep.distributed.world import World
from instep.errors import InstepError

Result = TypeVar("Result")
_HEARTBEAT_SECONDS = 0.25


def on_first_rank(world: World, function: Callable[[], Result]) -> Result:
    """Every rank gets the result, or the worded error. However long it takes, no rank times out waiting."""
    if world.size == 1:
        return function()
    if not torch.distributed.is_initialized():  # the world has closed, and there is nobody to tell
        return function() if world.rank == 0 else None  # type: ignore[return-value]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function) if world.rank == 0 else None
        news = None
        while news is None:
            if future is not None and wait([future], _HEARTBEAT_SECONDS).done:
                error = future.exception()
                news = (None, error) if isinstance(error, InstepError) else (future.result(), None)
            news = world.broadcast_object(news)
    result, error = news
    if error is not None:
        raise error
    return result  # type: ignore[return-value]

"""Work that one rank does for all, such as writing the run's folder."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch.distributed

from instep.distributed.world import World
from instep.errors import InstepError

Result = TypeVar("Result")
_HEARTBEAT_SECONDS = 0.25


def on_rank_zero(world: World, function: Callable[[], Result]) -> Result:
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


def on_each_host(world: World, function: Callable[[], Result]) -> dict[int, Result]:
    """As `on_rank_zero`, for the first rank of every host. The results are by rank."""
    if world.size == 1:
        return {0: function()}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function) if 0 in (world.rank, world.local_rank) else None
        everyones: list[Any] = [None]
        while None in everyones:
            news: tuple[Any, ...] | None = None if future else ()
            if future is not None and wait([future], _HEARTBEAT_SECONDS).done:
                error = future.exception()
                news = (None, error) if isinstance(error, InstepError) else (future.result(), None)
            everyones = world.all_gather_object(news)
    for _, error in filter(None, everyones):
        if error is not None:
            raise error
    return {rank: news[0] for rank, news in enumerate(everyones) if news}

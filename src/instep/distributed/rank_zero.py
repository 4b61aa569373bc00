"""Work that rank 0 does for all ranks, such as writing the run folder."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch.distributed

from instep.distributed.world import World
from instep.errors import InstepError

Result = TypeVar("Result")
_HEARTBEAT_SECONDS = 0.25


def on_rank_zero(world: World, function: Callable[[], Result]) -> Result:
    """Run `function` on rank 0, and give every rank its result or its InstepError.

    However long it takes, no rank times out waiting: rank 0 broadcasts a heartbeat meanwhile.
    """
    if world.size == 1:
        return function()
    if not torch.distributed.is_initialized():  # the world has closed, and there is nobody to tell
        return function() if world.rank == 0 else None  # type: ignore[return-value]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function) if world.rank == 0 else None
        outcome = None
        while outcome is None:
            outcome = world.broadcast_object(_outcome(future) if future else None)
    result, error = outcome
    if error is not None:
        raise error
    return result


def on_each_host(world: World, function: Callable[[], Result]) -> dict[int, Result]:
    """As `on_rank_zero`, on local rank 0 of every host. The results are by rank."""
    return _on_some_ranks(world, function if 0 in (world.rank, world.local_rank) else None)


def on_every_rank(world: World, function: Callable[[], Result]) -> list[Result]:
    """As `on_rank_zero`, on all ranks at once. `function` may call no collective."""
    return list(_on_some_ranks(world, function).values())


def _on_some_ranks(world: World, function: Callable[[], Result] | None) -> dict[int, Result]:
    if world.size == 1 and function:
        return {0: function()}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function) if function else None
        outcomes: list[Any] = [None]
        while None in outcomes:
            outcomes = world.all_gather_object(_outcome(future) if future else ())
    finished = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome}
    if errors := [error for _, error in finished.values() if error is not None]:
        raise errors[0]
    return {rank: result for rank, (result, _) in finished.items()}


def _outcome(future: Future[Any]) -> tuple[Any, InstepError | None] | None:
    """The result and the InstepError, or None if it is still running after a heartbeat. Other errors are raised."""
    if not wait([future], _HEARTBEAT_SECONDS).done:
        return None
    error = future.exception()
    return (None, error) if isinstance(error, InstepError) else (future.result(), None)

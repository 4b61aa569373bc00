"""The tool and the reward of benchmarks.tools, which both sides import."""

import asyncio
import time

SECONDS = 0.2


def look_up(order: int) -> str:
    """Find an order.

    Args:
        order: Its number.
    """
    time.sleep(SECONDS)
    return status(order)


async def _look_up_async(order: int) -> str:
    await asyncio.sleep(SECONDS)
    return status(order)


_look_up_async.__name__, _look_up_async.__doc__ = look_up.__name__, look_up.__doc__
TOOLS = {"plain": look_up, "async": _look_up_async}


def status(order: int) -> str:
    return ("packed", "shipped", "delayed")[int(order) % 3]


def alternating(completions: list, **_: object) -> list[float]:
    """No group is flat, so neither side can leave one out."""
    return [float(place % 2) for place in range(len(completions))]

"""The size of DDP's and ZeRO-1's messages, and what a step sends in all."""

import math
from dataclasses import dataclass

_FP32 = 4
_LEAST_BYTES = 1 << 25
"""Below this, a message's latency would count."""
_MOST_MESSAGES = 60
"""For all gradients. ZeRO-1's buffer holds one message, so fewer would take more memory."""


def message_bytes(gradient_bytes: int) -> int:
    """The size of the messages in which so many bytes of gradients travel, and under ZeRO-1 also their weights."""
    return min(gradient_bytes, max(_LEAST_BYTES, math.ceil(gradient_bytes / _MOST_MESSAGES)))


@dataclass(frozen=True)
class Traffic:
    """One rank's collectives on its device in a step."""

    messages: int
    sent_bytes: int
    """What leaves the device, as in a ring."""
    buffer_bytes: int
    """The memory that is kept for them."""


def step_traffic(parameters: int, ranks: int, *, sharded: bool, weight_itemsize: int) -> Traffic:
    """The traffic for so many trained parameters under ZeRO-1 if `sharded`, or else under DDP.

    DDP's messages are those of a device with a backend of its own. Through the host, all gradients go in one.
    """
    if ranks == 1 or not parameters:
        return Traffic(0, 0, 0)
    gradients, weights = _FP32 * parameters, weight_itemsize * parameters
    each = message_bytes(gradients)
    reductions = math.ceil(gradients / each)
    if not sharded:
        return Traffic(reductions, 2 * gradients * (ranks - 1) // ranks, 0)
    sent = (gradients + weights) * (ranks - 1) // ranks
    return Traffic(reductions + math.ceil(weights / each), sent, each + each // ranks)

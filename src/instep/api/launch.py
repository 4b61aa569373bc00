"""The launch of a call's job, in this process or in new ranks, with its callbacks."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from instep.api.callbacks import Callbacks, Decide, heeding, relayed
from instep.distributed.world import World
from instep.jobs import call
from instep.training.config import HardwareConfig

Result = TypeVar("Result")


def launch(job: Callable[[World], Result], config: HardwareConfig) -> Result:
    """Run `job` on the hardware that the config asks for, and give rank 0's result."""
    if count := call.ranks_to_start(config):
        return call.run_in_ranks(job, config, count)
    return call.run_here(job, config)


def launch_training(
    job: Callable[[World], Result], config: HardwareConfig, callbacks: Callbacks, *, has_stages: bool = False
) -> Result:
    """As `launch`, for a job that runs the training loop."""
    needs_relay = bool(callbacks and call.ranks_to_start(config))
    with callbacks.raising_own_error(), relayed(callbacks) if needs_relay else nullcontext(callbacks or None) as decide:
        return launch(partial(_heeding, job, decide, has_stages), config)


def _heeding(job: Callable[[World], Result], decide: Decide | None, has_stages: bool, world: World) -> Result:
    with heeding(decide, world, with_stage=has_stages):
        return job(world)

"""Run a command's work on every rank, starting the ranks first if nobody else has."""

import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from instep.cli import endings
from instep.cli.console import say
from instep.distributed.errors import WorkFailedError
from instep.distributed.supervisor import Supervisor
from instep.errors import EXIT_BAD_INPUT, InputError, InstepError

if TYPE_CHECKING:
    from instep.distributed.world import World

Job = Callable[["World"], int | None]
_DEVICES_FOUND = "INSTEP_DEVICES_FOUND"


def run_on_ranks(
    job: Job,
    *,
    device: str = "auto",
    processes: int | None = None,
    timeout: float = 1800.0,
    max_memory: str | None = None,
    max_restarts: int = 0,
) -> int:
    """The exit status of `job(world)`. Ranks are this same command line, run again."""
    if processes is not None and processes < 1:
        raise InputError(f"--processes is {processes}, but it takes at least one process to do anything.")
    if "RANK" in os.environ:
        local_size = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1"))
        if processes is not None and str(processes) not in (local_size, os.environ.get("WORLD_SIZE")):
            raise InputError(f"--processes is {processes}, but the launcher started {local_size}. Leave the flag out.")
    else:
        processes = processes or _default_processes(device)
        if processes > 1 or max_restarts:
            command = [sys.executable, "-P", "-m", "instep", *sys.argv[1:]]
            return Supervisor(command, processes, max_restarts=max_restarts, say=say).run()
    return _run_rank(job, device=device, timeout=timeout, max_memory=max_memory)


def _default_processes(device: str) -> int:
    if _DEVICES_FOUND in os.environ:
        return int(os.environ.pop(_DEVICES_FOUND))
    from instep.devices.registry import find_accelerator

    processes = find_accelerator(device).default_processes()
    if processes > 1:
        # Counting took torch and the driver, which the supervisor should not hold on to.
        command = [sys.executable, "-P", "-m", "instep", *sys.argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _DEVICES_FOUND: str(processes)})
    return processes


def _run_rank(job: Job, **settings: Any) -> int:
    from instep.distributed.startup import start
    from instep.engine import phases
    from instep.testing import faults

    with start(**settings) as world, faults.from_environment(world), phases.listening(_fail_at_once):
        world.accelerator.tune()
        places = world.all_gather_object((socket.gethostname(), os.getpid()))
        endings.neighbours = {rank: pid for rank, (host, pid) in enumerate(places) if host == socket.gethostname()}
        try:
            status = job(world) or 0
            world.barrier()
        except InputError as error:
            if min(world.mark_failed(f"{_BAD_INPUT}{error}")) == world.rank:
                raise
            raise endings.AlreadyReported(EXIT_BAD_INPUT) from error
        except WorkFailedError as error:
            if any(reason.startswith(_BAD_INPUT) for reason in error.reasons.values()):
                raise endings.AlreadyReported(EXIT_BAD_INPUT) from error
            raise
    return status


_BAD_INPUT = "bad input: "


def _fail_at_once(phase: str, step: int, subject: Any) -> None:
    """The engine would wait to tell the other ranks of a bug. The launcher can end them sooner."""
    if phase == "error" and not isinstance(subject, InstepError):
        raise subject

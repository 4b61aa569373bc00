"""The launch of a command's work on every rank, starting the ranks first if no launcher has."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from instep.console.messages import say
from instep.distributed.errors import WorkFailedError
from instep.distributed.launch import environment
from instep.distributed.launch.supervisor import Supervisor
from instep.engine.events import ErrorEvent
from instep.errors import EXIT_BAD_INPUT, InputError, InstepError
from instep.jobs import termination
from instep.jobs.gc_tuning import restoring_gc_at_first_event
from instep.notices import notice

if TYPE_CHECKING:
    from instep.distributed.world import World

Job = Callable[["World"], int | None]
_DEVICES_FOUND = "INSTEP_DEVICES_FOUND"
_BAD_INPUT = "bad input: "
_INSTEP = ("-P", "-m", "instep")
_ray_command: ContextVar[list[str] | None] = ContextVar("ray_command", default=None)


@contextmanager
def on_ray(argv: list[str]) -> Iterator[None]:
    """Inside, `run_on_ranks` starts this command on a Ray cluster instead of on this host."""
    token = _ray_command.set(argv)
    try:
        yield
    finally:
        _ray_command.reset(token)


def run_on_ranks(
    job: Job,
    *,
    device: str = "auto",
    processes: int | None = None,
    timeout: float = 1800.0,
    max_memory: str | None = None,
    max_restarts: int = 0,
    out: str | None = None,
) -> int:
    """Run `job(world)`, which writes in `out`, and give the exit status. New ranks run this command line again."""
    if processes is not None and processes < 1:
        raise InputError(f"--processes is {processes}, but it takes at least one process to do anything.")
    if (argv := _ray_command.get()) is not None:
        try:
            from instep.distributed.launch.ray.train import run_on_ray
        except ImportError as error:
            problem = f"Ray Train did not load ({error}). Install instep[ray], here and on every node."
            raise InputError(problem) from None
        return run_on_ray([*_INSTEP, *argv], device, processes, out=out, max_restarts=max_restarts, say=say)
    if environment.is_launched():
        local_size = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1"))
        if processes is not None and str(processes) not in (local_size, os.environ.get("WORLD_SIZE")):
            raise InputError(f"--processes is {processes}, but the launcher started {local_size}. Leave the flag out.")
        if max_restarts and not termination.is_supervised():
            notice("--max-restarts does nothing under torchrun or srun. Use torchrun's own, or requeue the job.")
    else:
        processes = processes or _default_processes(device)
        if processes > 1 or max_restarts:
            command = [sys.executable, *_INSTEP, *sys.argv[1:]]
            return Supervisor(command, processes, max_restarts=max_restarts, say=say).run()
    return _run_rank(job, device=device, timeout=timeout, max_memory=max_memory)


def _default_processes(device: str) -> int:
    if _DEVICES_FOUND in os.environ:
        return int(os.environ.pop(_DEVICES_FOUND))
    from instep.devices.registry import find_accelerator

    processes = find_accelerator(device).default_processes()
    if processes > 1:
        # Counting took torch and the driver, which the supervisor should not hold on to.
        command = [sys.executable, *_INSTEP, *sys.argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _DEVICES_FOUND: str(processes)})
    return processes


def _run_rank(job: Job, **settings: Any) -> int:
    from instep.distributed.startup import start
    from instep.testing import faults

    with (
        start(**settings) as world,
        restoring_gc_at_first_event(world.hooks),
        faults.from_environment(world),
        world.hooks.listening(ErrorEvent, _fail_at_once),
    ):
        world.accelerator.tune()
        termination.rank_processes = world.all_gather_object((socket.gethostname(), os.getpid()))
        try:
            status = job(world) or 0
            world.barrier()
        except InputError as error:
            raise _shared_input_error(world, world.mark_failed(f"{_BAD_INPUT}{error}")) from error
        except WorkFailedError as error:
            if any(reason.startswith(_BAD_INPUT) for reason in error.reasons.values()):
                raise _shared_input_error(world, error.reasons) from error
            raise
    return status


def _shared_input_error(world: "World", reasons: Mapping[int, str]) -> InstepError:
    """This rank's error for bad input. Each log gets the message once, with the host if only some hosts have it."""
    first = min(rank for rank, reason in reasons.items() if reason.startswith(_BAD_INPUT))
    hosts = [host for host, _ in termination.rank_processes]
    has_own_log = hosts[world.rank] != hosts[first] and world.local_rank == 0 and environment.LAUNCHER not in os.environ
    if world.rank != first and not has_own_log:
        return termination.AlreadyReported(EXIT_BAD_INPUT)
    everywhere = {hosts[rank] for rank, reason in reasons.items() if reason == reasons[first]} == set(hosts)
    return InputError(("" if everywhere else f"On {hosts[first]}: ") + reasons[first].removeprefix(_BAD_INPUT))


def _fail_at_once(event: ErrorEvent) -> None:
    """Raise a bug at once. The engine would wait to tell the other ranks, and the launcher can end them sooner."""
    if not isinstance(event.error, InstepError):
        raise event.error

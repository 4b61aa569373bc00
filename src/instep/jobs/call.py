"""The launch of a Python call's work: in this process, in the job that it belongs to, or in new ranks."""

import atexit
import gc
import linecache
import marshal
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed

from instep.console import messages, streams
from instep.devices.registry import find_accelerator
from instep.distributed.launch.environment import is_launched
from instep.distributed.launch.supervisor import Supervisor
from instep.distributed.startup import start
from instep.distributed.world import World, live_world
from instep.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError, InstepError, StoppedError
from instep.training.config import HardwareConfig
from instep.units import parse_bytes

Result = TypeVar("Result")
_SOURCES, _JOB, RESULT = "sources", "job", "result"


def is_in_job() -> bool:
    """Whether this process is a rank already: one that a launcher started, or inside `instep.start()`."""
    return live_world() is not None or is_launched() or torch.distributed.is_initialized()


def ranks_to_start(config: HardwareConfig) -> int:
    """The number of ranks to start for a call, or 0 if the work belongs in this process."""
    if is_in_job():
        return 0
    processes = config.processes or find_accelerator(config.device).default_processes()
    return processes if processes > 1 or config.max_restarts else 0


def run_here(job: Callable[[World], Result], config: HardwareConfig) -> Result:
    """Run `job` in this process, on the live world or on a new one."""
    with streams.outliving_output(), messages.showing_notices(), _world(config) as world:
        if config.processes not in (None, world.size, world.local_size):
            raise InputError(f"processes={config.processes}, but this job already has {world.size}. Leave it out.")
        try:
            return job(world)
        finally:
            gc.collect()  # the next call needs this one's memory
            world.accelerator.release_memory()


@contextmanager
def _world(config: HardwareConfig) -> Iterator[World]:
    if (world := live_world()) is not None:
        if config.device not in ("auto", world.accelerator.name):
            raise InputError(f"device={config.device!r}, but the open world is on {world.accelerator.name}.")
        if config.max_memory is not None:
            world.accelerator.cap_memory(parse_bytes(config.max_memory))
        yield world
        return
    world = start(config.device, timeout=config.timeout, max_memory=config.max_memory)
    if world.size == 1:
        with world:
            yield world
    else:  # A launcher's ranks can rendezvous only once, so their world stays open for later calls.
        try:
            yield world
        except BaseException as error:
            if not isinstance(error, InputError | StoppedError):  # those reach every rank
                world.__exit__(type(error))
            raise
        finally:
            atexit.register(world.close)


def run_in_ranks(job: Callable[[World], Result], config: HardwareConfig, processes: int) -> Result:
    """Run `job` in new rank processes, and give rank 0's result.

    The job travels by value, so a script needs no `__main__` guard and is not run again.
    """
    said: list[str] = []

    def say(message: str) -> None:
        said.append(message.removeprefix("error: "))
        if config.max_restarts:
            messages.say(message)

    with tempfile.TemporaryDirectory(prefix="instep-call-") as folder:
        _write_job(Path(folder), job, config)
        command = [sys.executable, "-P", "-m", "instep.jobs.rank", folder]
        with streams.outliving_output():
            sys.stdout.flush()
            status = Supervisor(command, processes, max_restarts=config.max_restarts, say=say).run()
        if status:
            kind = {EXIT_BAD_INPUT: InputError, EXIT_STOPPED: StoppedError}.get(status, InstepError)
            raise kind("\n".join(said) or f"A rank ended with status {status}.")
        return pickle.loads(Path(folder, RESULT).read_bytes())


def _write_job(folder: Path, job: Callable[[World], Any], config: HardwareConfig) -> None:
    (folder / _SOURCES).write_bytes(pickle.dumps((sys.path, _notebook_sources())))
    try:
        # Plain pickling would write a tensor's whole storage once for each row that is a view of it.
        torch.save((job, config), folder / _JOB, pickle_module=SimpleNamespace(__name__="", Pickler=_Pickler))
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"This call's arguments can't be sent to other processes ({error}). Open files and connections where "
            "they are used, pass processes=1, or start the script with torchrun."
        ) from error


def read_job(folder: Path) -> tuple[Callable[[World], Any], HardwareConfig]:
    """The job and its config, in a rank.

    Only the caller can write in the folder. Mapped tensors are shared among the ranks until they change.
    """
    sys.path[:], sources = pickle.loads((folder / _SOURCES).read_bytes())
    linecache.cache.update(sources)
    return torch.load(folder / _JOB, map_location="cpu", weights_only=False, mmap=True)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which leads to its source
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _notebook_sources() -> dict[str, tuple]:
    """A notebook's cells, which are in no file. Tracebacks show them, and a reward function is known by its source."""
    return {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}

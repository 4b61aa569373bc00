"""Find the device and join the other ranks."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from instep.devices.contract import Limits
from instep.devices.registry import find_accelerator
from instep.distributed.adoption import adopt
from instep.distributed.collectives import Collectives
from instep.distributed.registration import register_backend
from instep.distributed.world import World
from instep.errors import InputError
from instep.units import parse_bytes

DEFAULT_TIMEOUT = 1800.0


def start(device: str = "auto", *, timeout: float = DEFAULT_TIMEOUT, max_memory: int | str | None = None) -> World:
    """This process's world: alone, under a launcher such as torchrun, or on the group that the program has made.

    `timeout` is the seconds that a collective waits for a rank before naming it. `max_memory` caps this process.
    """
    if not 0 < timeout < 1e9:
        raise InputError(f"The time-out must be a positive number of seconds, not {timeout!r}.")
    limit = parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory
    accelerator = find_accelerator(device)
    adopted = dist.is_available() and dist.is_initialized()
    rank, size = (dist.get_rank(), dist.get_world_size()) if adopted else _place("RANK", "WORLD_SIZE", 0, 1)
    local_rank, local_size = _local_place(rank, size, timeout)
    selected = accelerator.select(local_rank, local_size)
    if limit is not None:
        accelerator.cap_memory(limit)
    if size > 1 and not adopted:
        _init_process_group(accelerator.backend, rank, size, timedelta(seconds=timeout))
    return World(
        accelerator,
        selected,
        dist.group.WORLD if adopted or size > 1 else None,
        local_rank=local_rank,
        local_size=local_size,
        timeout=timeout,
        owns_process_group=not adopted,
    )


def _place(rank_variable: str, size_variable: str, rank: int, size: int) -> tuple[int, int]:
    """A rank and a size from the environment. The arguments stand in where a variable is not set."""
    texts = os.environ.get(rank_variable, str(rank)), os.environ.get(size_variable, str(size))
    if not all(text.isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
        raise InputError(f"{rank_variable}={texts[0]} with {size_variable}={texts[1]} is no place in a job.")
    return int(texts[0]), int(texts[1])


def _local_place(rank: int, size: int, timeout: float) -> tuple[int, int]:
    """Launchers say it. The ranks of a program that made its own group find out."""
    if size > 1 and dist.is_initialized() and "LOCAL_WORLD_SIZE" not in os.environ:
        group = adopt(dist.group.WORLD, "cpu", Limits(), timeout)
        hosts = Collectives(group).all_gather_object(socket.gethostname())
        group.release()
        rank, size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    return _place("LOCAL_RANK", "LOCAL_WORLD_SIZE", rank, size)


def _init_process_group(backend: str, rank: int, size: int, timeout: timedelta) -> None:
    path = os.environ.get("INSTEP_STORE_FILE")
    needed = ("RANK",) if path else ("RANK", "MASTER_ADDR", "MASTER_PORT")
    if unset := [name for name in needed if name not in os.environ]:
        raise InputError(
            f"WORLD_SIZE is {size}, but the environment lacks {' and '.join(unset)}. "
            "Start the processes with torchrun, or unset WORLD_SIZE to run alone."
        )
    register_backend()  # in case torch was told not to load extensions
    store = dist.FileStore(path, size) if path else None
    dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=timeout)

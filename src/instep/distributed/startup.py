"""Find the device and join the other ranks."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

import torch
import torch.distributed as dist

from instep.devices.contract import Accelerator, Limits
from instep.devices.registry import find_accelerator
from instep.devices.visible_cards import first_card
from instep.distributed.collectives.adoption import adopt
from instep.distributed.collectives.api import Collectives
from instep.distributed.errors import PeerDiedError
from instep.distributed.launch import environment, rendezvous
from instep.distributed.launch.rendezvous import Arrival
from instep.distributed.launch.store import open_store
from instep.distributed.registration import register_backend
from instep.distributed.transport.members import Members
from instep.distributed.world import World
from instep.errors import InputError
from instep.notices import notice
from instep.text import counted
from instep.units import parse_bytes

DEFAULT_TIMEOUT = 1800.0


def start(device: str = "auto", *, timeout: float = DEFAULT_TIMEOUT, max_memory: int | str | None = None) -> World:
    """This process's world: alone, under torchrun or srun, or on the group that the program has made.

    `timeout` is the seconds that a collective waits for a rank before naming it. `max_memory` caps this process.
    """
    if not 0 < timeout < 1e9:
        raise InputError(f"The time-out must be a positive number of seconds, not {timeout!r}.")
    limit = parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory
    accelerator = find_accelerator(device)
    adopted = dist.is_available() and dist.is_initialized()
    if not adopted:
        environment.adopt_slurm()
    rank, size = (dist.get_rank(), dist.get_world_size()) if adopted else _place("RANK", "WORLD_SIZE", 0, 1)
    arrivals, store = [_arrival(accelerator)], None
    with _joining(rank):
        if size > 1 and adopted:
            arrivals = _gather_arrivals(arrivals[0], timeout)
        elif size > 1:
            store, arrivals = _call_roll(arrivals[0], rank, size, timeout)
        rendezvous.require_one_kind_of_device(arrivals)
        environment.note_agents(each.agent for each in arrivals)

        hosts = [each.host for each in arrivals]
        counted_place = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
        local_rank, local_size = _place("LOCAL_RANK", "LOCAL_WORLD_SIZE", *counted_place)
        selected = _select(accelerator, local_rank, local_size, arrivals, rank)
        if limit is not None:
            accelerator.cap_memory(limit)
        if store is not None:
            register_backend()  # in case torch was told not to load extensions
            patience = timedelta(seconds=timeout)
            dist.init_process_group(accelerator.backend, rank=rank, world_size=size, store=store, timeout=patience)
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


def _arrival(accelerator: Accelerator) -> Arrival:
    # A launcher that says how many ranks the host has, and shows them enough devices, leaves nothing to find out.
    sharing = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1"))
    in_doubt = sharing.isdecimal() and int(sharing) > accelerator.count()
    card = first_card(accelerator) if in_doubt else None
    return Arrival(socket.gethostname(), accelerator.name, card, environment.agent())


def _call_roll(own: Arrival, rank: int, size: int, timeout: float) -> tuple[dist.Store, list[Arrival]]:
    store, way = open_store(rank, size, timeout)
    own = Arrival(**asdict(own) | (asdict(way) if way else {}))
    store, arrivals = rendezvous.call_roll(Members(rank, tuple(range(size)), timeout), store, own)
    rendezvous.choose_interface(arrivals, rank)
    return store, arrivals


def _gather_arrivals(own: Arrival, timeout: float) -> list[Arrival]:
    group = adopt(dist.group.WORLD, "cpu", Limits(), timeout)
    arrivals = Collectives(group).all_gather_object(own)
    group.release()
    return arrivals


def _select(
    accelerator: Accelerator, local_rank: int, local_size: int, arrivals: Sequence[Arrival], rank: int
) -> torch.device:
    if rendezvous.has_own_card(arrivals, rank):
        return accelerator.select(0, 1)
    selected = accelerator.select(local_rank, local_size)
    if os.environ.get(environment.LAUNCHER) == "srun" and (devices := accelerator.default_processes()) > local_size:
        notice(
            f"srun started {counted(local_size, 'task')} on a node with {devices} devices, and a task uses one. "
            f"Pass it --ntasks-per-node={devices} to use them all."
        )
    return selected


@contextmanager
def _joining(rank: int) -> Iterator[None]:
    try:
        yield
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise PeerDiedError(
            f"Rank {rank} lost the connection to the first host while the ranks were meeting "
            f"({str(error).splitlines()[0].rstrip('.')}).",
            [0],
        ) from None

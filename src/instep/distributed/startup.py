"""`instep.start`: device selection and the rendezvous, which together make a process's world."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from instep.devices.contract import Accelerator, Limits
from instep.devices.registry import find_accelerator
from instep.devices.visible_cards import first_card
from instep.distributed.collectives.adoption import adopt, backend_timeout
from instep.distributed.collectives.api import Collectives
from instep.distributed.errors import PeerDiedError
from instep.distributed.launch import environment, rendezvous
from instep.distributed.launch.rendezvous import RankInfo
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
    rank, size = (dist.get_rank(), dist.get_world_size()) if adopted else _rank_and_size("RANK", "WORLD_SIZE", 0, 1)
    infos = [_own_info(accelerator)]
    store = None
    with _reporting_store_errors(rank):
        if size > 1 and adopted:
            infos = _gather_infos(infos[0], timeout)
        elif size > 1:
            store, infos = _rendezvous(infos[0], rank, size, timeout)
        rendezvous.require_one_kind_of_device(infos)
        environment.record_agents(each.agent for each in infos)

        hosts = [each.host for each in infos]
        by_host = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
        local_rank, local_size = _rank_and_size("LOCAL_RANK", "LOCAL_WORLD_SIZE", *by_host)
        selected = _select(accelerator, local_rank, local_size, infos, rank)
        if limit is not None:
            accelerator.cap_memory(limit)
        if store is not None:
            register_backend()  # in case torch was told not to load extensions
            longest = backend_timeout(accelerator.backend, timeout)
            dist.init_process_group(accelerator.backend, rank=rank, world_size=size, store=store, timeout=longest)
        return World(
            accelerator,
            selected,
            dist.group.WORLD if adopted or size > 1 else None,
            local_rank=local_rank,
            local_size=local_size,
            timeout=timeout,
            owns_process_group=not adopted,
        )


def _rank_and_size(rank_variable: str, size_variable: str, rank: int, size: int) -> tuple[int, int]:
    """A rank and a size from the environment. `rank` and `size` are the defaults."""
    texts = os.environ.get(rank_variable, str(rank)), os.environ.get(size_variable, str(size))
    if not all(text.isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
        raise InputError(f"{rank_variable}={texts[0]} with {size_variable}={texts[1]} is not a rank of a job.")
    return int(texts[0]), int(texts[1])


def _own_info(accelerator: Accelerator) -> RankInfo:
    """This rank's side of the rendezvous.

    Its card is looked up only if the host's ranks may outnumber the devices that this one sees.
    """
    sharing = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1"))
    in_doubt = sharing.isdecimal() and int(sharing) > accelerator.count()
    card = first_card(accelerator) if in_doubt else None
    return RankInfo(socket.gethostname(), accelerator.name, card, environment.agent())


def _rendezvous(own: RankInfo, rank: int, size: int, timeout: float) -> tuple[dist.Store, list[RankInfo]]:
    store, own_address, store_address = open_store(rank, size, timeout)
    own = replace(own, own_address=own_address, store_address=store_address)
    store, infos = rendezvous.exchange_infos(Members(rank, tuple(range(size)), timeout), store, own)
    rendezvous.choose_interface(infos, rank)
    return store, infos


def _gather_infos(own: RankInfo, timeout: float) -> list[RankInfo]:
    group = adopt(dist.group.WORLD, "cpu", Limits(), timeout)
    infos = Collectives(group).all_gather_object(own)
    group.release()
    return infos


def _select(
    accelerator: Accelerator, local_rank: int, local_size: int, infos: Sequence[RankInfo], rank: int
) -> torch.device:
    if rendezvous.has_own_card(infos, rank):
        return accelerator.select(0, 1)
    selected = accelerator.select(local_rank, local_size)
    if os.environ.get(environment.LAUNCHER) == "srun" and (devices := accelerator.default_processes()) > local_size:
        notice(
            f"srun started {counted(local_size, 'task')} on a node with {devices} devices, and a task uses one. "
            f"Pass it --ntasks-per-node={devices} to use them all."
        )
    return selected


@contextmanager
def _reporting_store_errors(rank: int) -> Iterator[None]:
    try:
        yield
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise PeerDiedError(
            f"Rank {rank} lost the connection to rank 0's host during the rendezvous "
            f"({str(error).splitlines()[0].rstrip('.')}).",
            [0],
        ) from None

"""The rendezvous: before ranks take a device or make a group, they exchange where they are and what they have."""

import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import psutil
import torch.distributed as dist

from instep.distributed.errors import name_ranks
from instep.distributed.transport.connect import await_ranks, fresh_store
from instep.distributed.transport.members import Members
from instep.errors import InputError

_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class RankInfo:
    """What a rank tells the others at the rendezvous: its host, its kind of device and its launcher."""

    host: str
    device: str
    card: str | None
    """Tells this rank's first visible device from its host's others, if a launcher may have given it its own."""
    agent: str | None
    own_address: str | None = None
    store_address: str | None = None
    """The two ends of its connection to the store, unless that is a file."""


def exchange_infos(members: Members, store: dist.Store, own: RankInfo) -> tuple[dist.Store, list[RankInfo]]:
    """A part of the store in which no earlier attempt of the job has left keys, and every rank's RankInfo.

    The keys are the same in every release, so that hosts with different ones get far enough to be told so.
    """
    store = fresh_store(members, store, "roll call")
    keys = [f"arrival/{rank}" for rank in range(members.size)]
    store.set(keys[members.rank], json.dumps(asdict(own)))
    await_ranks(members, lambda: [] if store.check(keys) else _absent(store, keys))
    infos = [RankInfo(**json.loads(text)) for text in store.multi_get(keys)]
    # Rank 0 may hold the store, and may be about to leave with an error that the others should find too.
    store.set(f"{keys[members.rank]}/read", "")
    if members.rank == 0:
        await_ranks(members, lambda: _absent(store, [f"{key}/read" for key in keys]))
    return store, infos


def _absent(store: dist.Store, keys: Sequence[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]


def require_one_kind_of_device(infos: Sequence[RankInfo]) -> None:
    first = infos[0]
    if other := next((each for each in infos if each.device != first.device), None):
        ranks = name_ranks(rank for rank, each in enumerate(infos) if each.device == other.device)
        raise InputError(
            f"A job runs on one kind of device, but rank 0 on {first.host} has {first.device} and {ranks} on "
            f"{other.host} {other.device}. Pass --device {first.device} to see why that is not found there."
        )


def has_own_card(infos: Sequence[RankInfo], rank: int) -> bool:
    """Whether the ranks of this one's host each see a different device first."""
    cards = [each.card for each in infos if each.host == infos[rank].host]
    return len(cards) > 1 and None not in cards and len(set(cards)) == len(cards)


def choose_interface(infos: Sequence[RankInfo], rank: int) -> None:
    """Tell gloo to use the network interface that carries the store's traffic, where it would pick loopback.

    gloo listens at the address of the host's name, which Debian and Ubuntu make a loopback one. Other hosts can't reach
    that.
    """
    own = infos[rank]
    outer = [each.store_address for each in infos if each.store_address and not _is_loopback(each.store_address)]
    if _INTERFACE in os.environ or not outer or not own.own_address or not _is_loopback(own.host):
        return
    wanted = outer[0] if _is_loopback(own.own_address) else own.own_address
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == wanted.partition("%")[0] for each in addresses):
            os.environ[_INTERFACE] = name
            return


def _is_loopback(name: str) -> bool:
    try:
        address = socket.getaddrinfo(name, None)[0][4][0]
    except (OSError, UnicodeError):
        return True  # which is what gloo falls back to
    return ipaddress.ip_address(address).is_loopback

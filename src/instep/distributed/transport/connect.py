"""A new group's rendezvous in the store, and the choice of its transport on the host."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist

from instep.distributed.transport.base import Transport, exchange
from instep.distributed.transport.gloo import GlooTransport
from instep.distributed.transport.members import POLL_SECONDS, Members
from instep.distributed.transport.signature import signature_of
from instep.errors import InputError
from instep.notices import notice

try:
    from instep.distributed.transport import shared_memory
except ImportError as error:
    SHARED_MEMORY_OBSTACLE: str | None = (
        f"instep's compiled part did not load ({error}); install a C compiler and then instep again"
        if sys.platform == "linux"
        else "instep's shared-memory transport is for Linux only"
    )
else:
    SHARED_MEMORY_OBSTACLE = None

_JOINING = "joining the group"


@dataclass(frozen=True)
class TransportInfo:
    """The name of a group's host transport, which carries its CPU tensors, objects and checks, and why it has it."""

    name: str
    """"shared memory", "gloo", or "none" for one process."""
    reason: str


def fresh_store(members: Members, store: dist.Store, purpose: str) -> dist.Store:
    """A part of `store` under a new prefix that all members agree on.

    A store may hold the keys of an earlier group or attempt.
    """
    store = dist.PrefixStore(f"instep/{purpose}", store)

    def absent() -> list[int]:
        return [rank for rank in range(1, members.size) if not store.check([f"{token}/joined/{rank}"])]

    def welcome() -> list[int]:
        waiting = absent()
        for rank in waiting:
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", token)
        return waiting

    token = secrets.token_hex(8)
    if members.rank == 0:
        await_ranks(members, welcome)
        store.set(f"{token}/complete", "")
    else:
        store.set(f"hello/{members.rank}", token)
        await_ranks(members, lambda: [] if store.check([f"welcome/{token}"]) else [0])
        token = store.get(f"welcome/{token}").decode()
        store.set(f"{token}/joined/{members.rank}", "")
        await_ranks(members, lambda: [] if store.check([f"{token}/complete"]) else [0], culprits=absent)
    return dist.PrefixStore(token, store)


def await_ranks(members: Members, awaited: Callable[[], list[int]], culprits: Callable[[], list[int]] = list) -> None:
    """Poll until `awaited()` lists no rank. At the time-out, name the `culprits()`, or else the awaited ranks."""
    waited = 0.0
    while ranks := awaited():
        if waited > members.timeout:
            raise members.missing(_JOINING, culprits() or ranks)
        pause = min(POLL_SECONDS, 0.001 + waited / 10)
        time.sleep(pause)
        waited += pause


def choose_transport(members: Members, gloo: GlooTransport) -> tuple[Transport, TransportInfo]:
    """Shared memory if every member can use it, and gloo otherwise."""

    def gather(value: Any) -> list[Any]:
        return exchange(gloo, members.size, signature_of(_JOINING), value)

    def fall_back(problem: str) -> tuple[Transport, TransportInfo]:
        if members.rank == 0:
            notice_once(f"Collectives use gloo, which is slower than shared memory: {problem}.")
        return gloo, TransportInfo("gloo", problem)

    own = (os.environ.get("INSTEP_TRANSPORT", ""), host_identity(), SHARED_MEMORY_OBSTACLE)
    requested, hosts, obstacles = zip(*gather(own), strict=True)
    if unknown := set(requested) - {"", "auto", "gloo"}:
        raise InputError(f"INSTEP_TRANSPORT is {min(unknown)!r}. It can be auto or gloo.")
    if "gloo" in requested:
        return gloo, TransportInfo("gloo", "INSTEP_TRANSPORT asks for it")
    if len(set(hosts)) > 1:
        return gloo, TransportInfo("gloo", f"the ranks are on {len(set(hosts))} hosts")
    if problem := next(filter(None, obstacles), None):
        return fall_back(problem)

    descriptor = path = transport = None
    try:
        if members.rank == 0:
            descriptor = shared_memory.create_segment(members.size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
    except OSError as error:
        problem = f"no shared memory could be had ({error})"
    paths, problems, cores = zip(*gather((path, problem, os.sched_getaffinity(0))), strict=True)
    if problems[0]:
        return fall_back(problems[0])

    try:
        if descriptor is None:
            descriptor = os.open(paths[0], os.O_RDWR)
        oversubscribed = members.size > len(set().union(*cores))
        transport = shared_memory.SharedMemoryTransport(members, descriptor, oversubscribed=oversubscribed)
    except OSError as error:
        problem = f"rank {members.job_ranks[members.rank]} could not attach to the shared memory ({error})"
    problem = next(filter(None, gather(problem)), None)
    if transport is None or problem:
        if transport is not None:
            transport.close()
        return fall_back(str(problem))
    members.on_leaving.append(transport.close)
    return transport, TransportInfo("shared memory", "all ranks are on one host")


def host_identity() -> tuple[str, ...]:
    """An identity of this host, equal on processes that can reach each other's file descriptors.

    Containers of one machine count as different hosts.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read(), os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")
    except OSError:
        return (socket.gethostname(),)


notice_once = cache(notice)

"""Checks that all hosts have the same command, data and model, and see one run folder. Each raises on every rank."""

import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from instep.distributed.divided import hashing_for_each_host
from instep.distributed.errors import name_ranks
from instep.distributed.rank_zero import on_each_host, on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.notices import notice
from instep.text import flag

_PATHS = {"data", "eval_data", "out"}
"""Compared only within a host. Another may mount the files elsewhere, so between hosts their contents are compared."""
_MAY_DIFFER = {"device", "processes", "micro_tokens", "max_memory", "max_restarts", "timeout", "profile"}
_PROBE = ".shared-"
SHARING_PATIENCE_SECONDS = 15.0
"""How long a network file system has to show a new file to the other hosts."""


def require_same_settings(world: World, command: str, config: Any, libraries: tuple[str, ...] = ("torch",)) -> None:
    """Refuse ranks whose settings differ. Call it first, since such ranks would make different collective calls."""
    if world.size == 1:
        return
    shown = {each.name: _shown(getattr(config, each.name)) for each in fields(config) if each.name not in _MAY_DIFFER}
    own = (
        socket.gethostname(),
        {"instep's version": version("instep"), "the command": command},
        {flag(name): text for name, text in shown.items() if name not in _PATHS},
        {flag(name): text for name, text in shown.items() if name in _PATHS},
        {name: version(name) for name in libraries},
    )
    hosts, programs, settings, paths, versions = zip(*world.all_gather_object(own), strict=True)
    differences = _differences(dict(enumerate(programs)), hosts) or _differences(dict(enumerate(settings)), hosts)
    for host in dict.fromkeys(hosts):
        local_paths = {rank: paths[rank] for rank in range(world.size) if hosts[rank] == host}
        differences = differences or _differences(local_paths, hosts)
    if differences:
        raise InputError(
            f"The job's processes were given different settings: {'; '.join(differences)}. "
            "Give every process the same command, the same config file and the same instep."
        )
    if differences := _differences(dict(enumerate(versions)), hosts):
        notice(f"The hosts have different libraries, which may compute differently: {'; '.join(differences)}.")


def agreed_contents(world: World, digests: Callable[[], Mapping[str, str]]) -> Mapping[str, str]:
    """The digest of each setting that names files, which all hosts must agree on. One rank a host calls `digests`."""
    found = hashing_for_each_host(world, lambda: (socket.gethostname(), digests()))
    first_host, first = found[0]
    changes = []
    for name in first:
        if others := sorted({host for host, theirs in found.values() if theirs.get(name) != first[name]}):
            changes.append(f"{flag(name)} has other contents on {_listed(others)} than on {first_host}")
    if changes:
        raise InputError(
            f"The hosts would not train on the same thing: {'; '.join(changes)}. "
            "Copy the files again, or keep them on a file system that all hosts share."
        )
    return first


def require_shared_folder(world: World, folder: Path, flag: str = "--out") -> None:
    """Refuse a `folder` that the hosts don't share. It must exist, for rank 0 to leave a file in it."""
    if world.size == 1 or all(world.all_gather_object(world.local_size == world.size)):
        return
    name = on_rank_zero(world, lambda: _leave_probe(folder))
    try:
        found = on_each_host(world, lambda: (socket.gethostname(), _appears(folder / name)))
    finally:
        if world.rank == 0:
            (folder / name).unlink(missing_ok=True)
    if missing := sorted({host for host, sees in found.values() if not sees}):
        raise InputError(
            f"The hosts don't share {flag} {folder}: a file that {found[0][0]} wrote there did not appear on "
            f"{_listed(missing)}. Every host uses its files, so name a folder on a file system that all of them "
            "mount, such as NFS or Lustre."
        )


def _leave_probe(folder: Path) -> str:
    try:
        for leftover in folder.glob(_PROBE + "[0-9a-f]" * 16):
            if leftover.is_file() and not leftover.stat().st_size:
                leftover.unlink()
        probe = folder / f"{_PROBE}{secrets.token_hex(8)}"
        probe.touch()
    except OSError as error:
        raise InputError(f"Can't leave a file in {folder} for the other hosts to find: {error.strerror}.") from error
    return probe.name


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SHARING_PATIENCE_SECONDS
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in reversed(path.parents[:3]):  # NFS remembers that a name was missing until its folder is opened
            with suppress(OSError):
                os.scandir(folder).close()
    return True


def _differences(by_rank: Mapping[int, Mapping[str, str]], hosts: tuple[str, ...]) -> list[str]:
    differences = []
    for name in next(iter(by_rank.values())):
        holders = defaultdict(list)
        for rank, values in by_rank.items():
            holders[values.get(name, "unknown")].append(rank)
        if len(holders) > 1:
            sides = [f"{_cut(value)} on {_where(ranks, hosts)}" for value, ranks in holders.items()]
            differences.append(f"{name} is {' and '.join(sides[:3])}")
    return differences


def _where(ranks: list[int], hosts: tuple[str, ...]) -> str:
    return f"{_listed(sorted({hosts[rank] for rank in ranks}))} ({name_ranks(ranks)})"


def _listed(hosts: list[str]) -> str:
    return ", ".join(hosts) if len(hosts) <= 4 else f"{', '.join(hosts[:3])} and {len(hosts) - 3} more hosts"


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_shown, value)) or "not set"
    if isinstance(value, Mapping):
        return _shown([f"{key}={_shown(value[key])}" for key in sorted(value)])
    if callable(value):  # its repr holds an address, which differs between processes
        return getattr(value, "__qualname__", type(value).__qualname__)
    return "not set" if value is None else str(value)


def _cut(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."

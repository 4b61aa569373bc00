"""Reach the key-value store through which a job's ranks first meet."""

import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from instep.distributed.errors import MissingRankError
from instep.errors import InputError, InstepError

_ATTEMPT_SECONDS = 2.0


@dataclass(frozen=True)
class Way:
    """The two ends of a rank's connection to the store."""

    own_address: str
    store_address: str


def open_store(rank: int, size: int, timeout: float) -> tuple[dist.Store, Way | None]:
    """The supervisor's file, or the server at MASTER_ADDR, which is torchrun's or else rank 0's own."""
    path = os.environ.get("INSTEP_STORE_FILE")
    needed = ("RANK",) if path else ("RANK", "MASTER_ADDR", "MASTER_PORT")
    if unset := [name for name in needed if not os.environ.get(name)]:
        raise InputError(
            f"WORLD_SIZE is {size}, but the environment lacks {' and '.join(unset)}. "
            "Start the processes with torchrun, or unset WORLD_SIZE to run alone."
        )
    if path:
        return dist.FileStore(path, size), None
    address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"MASTER_PORT is {port!r}, but a port is a number from 1 to 65535.")
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves:
        _resolve(address)  # torch would retry a wrong name until the time-out
        _serve(address, int(port))
    way = _await_server(rank, address, int(port), timeout)
    return dist.TCPStore(way.store_address, int(port), timeout=timedelta(seconds=timeout)), way


def _resolve(address: str) -> None:
    try:
        socket.getaddrinfo(address, None)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"The first rank's host does not know its own name {address!r}. Set MASTER_ADDR to an address of that "
            "host which the others can reach."
        ) from error


@cache  # It lasts as long as the process, so that a second world's ranks never connect to a server that is closing.
def _serve(address: str, port: int) -> dist.Store:
    try:
        # Not waiting here for the others lets the roll call name those that don't come.
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except dist.DistError as error:
        reason = "another program has it" if "EADDRINUSE" in str(error) else str(error).splitlines()[0]
        raise InstepError(
            f"Rank 0 can't wait for the other ranks on port {port} of {address}: {reason}. "
            "Set MASTER_PORT to a free port."
        ) from None


def _await_server(rank: int, address: str, port: int, timeout: float) -> Way:
    """torch's own wait is deaf to signals, and prints a stack at every attempt."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection((address, port), _ATTEMPT_SECONDS) as connection:
                return Way(connection.getsockname()[0], connection.getpeername()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise MissingRankError(
                    f"Rank {rank} on {socket.gethostname()} tried for {timeout:g} s to reach rank 0 at {address}, "
                    f"port {port} ({error.strerror or error}). Check that rank 0 has started, and that this address "
                    "and port are open to this host.",
                    [0],
                ) from None
            time.sleep(0.2)

"""The key-value store of a job's rendezvous: a file, or a TCP server."""

import os
import socket
import time
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from instep.distributed.errors import MissingRankError
from instep.errors import InputError, InstepError

_ATTEMPT_SECONDS = 2.0


def open_store(rank: int, size: int, timeout: float) -> tuple[dist.Store, str | None, str | None]:
    """The store, and the addresses of this end and of the store's end of the connection, if there is one.

    It is the supervisor's file, or the server at MASTER_ADDR, which is torchrun's or else rank 0's own.
    """
    path = os.environ.get("INSTEP_STORE_FILE")
    needed = ("RANK",) if path else ("RANK", "MASTER_ADDR", "MASTER_PORT")
    if unset := [name for name in needed if not os.environ.get(name)]:
        raise InputError(
            f"WORLD_SIZE is {size}, but the environment lacks {' and '.join(unset)}. "
            "Start the processes with torchrun, or unset WORLD_SIZE to run alone."
        )
    if path:
        return dist.FileStore(path, size), None, None
    address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"MASTER_PORT is {port!r}, but a port is a number from 1 to 65535.")
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves:
        _resolve(address)  # torch would retry a wrong name until the time-out
        _serve(address, int(port))
    own_address, store_address = _await_server(rank, address, int(port), timeout)
    return dist.TCPStore(store_address, int(port), timeout=timedelta(seconds=timeout)), own_address, store_address


def _resolve(address: str) -> None:
    try:
        socket.getaddrinfo(address, None)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Rank 0's host does not know its own name {address!r}. Set MASTER_ADDR to an address of that "
            "host which the others can reach."
        ) from error


@cache  # It lasts as long as the process, so that a second world's ranks never connect to a server that is closing.
def _serve(address: str, port: int) -> dist.Store:
    try:
        # Not waiting here for the others lets the rendezvous name those that don't come.
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except dist.DistError as error:
        reason = "another program has it" if "EADDRINUSE" in str(error) else str(error).splitlines()[0]
        raise InstepError(
            f"Rank 0 can't wait for the other ranks on port {port} of {address}: {reason}. "
            "Set MASTER_PORT to a free port."
        ) from None


def _await_server(rank: int, address: str, port: int, timeout: float) -> tuple[str, str]:
    """Wait until the store accepts a connection, and give the addresses of its two ends.

    torch's own wait handles no signals, and prints a stack at every attempt.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection((address, port), _ATTEMPT_SECONDS) as connection:
                return connection.getsockname()[0], connection.getpeername()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise MissingRankError(
                    f"Rank {rank} on {socket.gethostname()} tried for {timeout:g} s to reach rank 0 at {address}, "
                    f"port {port} ({error.strerror or error}). Check that rank 0 has started, and that this address "
                    "and port are open to this host.",
                    [0],
                ) from None
            time.sleep(0.2)

"""The lifeline: a TCP connection from each rank to rank 0, which passes every message on to all the others.

It is idle in a healthy job. A process that ends closes its connection. For a host that has lost its power or its link,
the kernels' keepalive probes do, and those are answered however busy or suspended a process is.
"""

import json
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, BaseSelector
from typing import Any

from instep.distributed.collectives.api import Collectives
from instep.distributed.transport.connect import host_identity
from instep.notices import notice

Message = dict[str, Any]
_CONNECT_SECONDS = 10.0
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}
"""A host is given up after 30 s of silence, which outlasts a network's change of route."""


class Lifeline:
    """One rank's connections. Only one thread at a time may use them."""

    def __init__(self, ranks: Collectives, selector: BaseSelector, hear: Callable[[Message], None]) -> None:
        """All ranks make it together. `hear` gets each message, and `{"lost": rank}` if one goes without a goodbye."""
        self._rank, self._selector, self._hear = ranks.rank, selector, hear
        self._connections = _connect(ranks)
        self._received = dict.fromkeys(self._connections, b"")
        for peer, connection in self._connections.items():
            _keep_alive(connection)
            selector.register(connection, EVENT_READ, lambda peer=peer: self._read(peer))

    def tell(self, message: Message, *, but: int | None = None) -> None:
        for peer, connection in self._connections.items():
            if peer != but:
                with suppress(OSError):  # Reading will show what became of it.
                    connection.sendall(json.dumps(message).encode() + b"\n")

    def close(self, *, goodbye: bool) -> None:
        if goodbye:
            self.tell({"goodbye": self._rank})
        while self._connections:
            self._connections.popitem()[1].close()

    def _read(self, peer: int) -> None:
        try:
            chunk, silent = self._connections[peer].recv(1 << 16), False
        except OSError as error:
            chunk, silent = b"", not isinstance(error, ConnectionError)
        *lines, self._received[peer] = (self._received[peer] + chunk).split(b"\n")
        for message in map(json.loads, lines) if chunk else [{"lost": peer, "silent": silent}]:
            if not chunk or "goodbye" in message:
                self._selector.unregister(connection := self._connections.pop(peer))
                connection.close()
            if "goodbye" not in message:
                self.tell(message, but=peer)
                self._hear(message)


def _connect(ranks: Collectives) -> dict[int, socket.socket]:
    """The connections by the rank at their other end. If any can't be made, no rank has one."""
    on_one_host = len(set(ranks.all_gather_object(host_identity()))) == 1
    server = _listen(ranks.size, on_one_host) if ranks.rank == 0 else None
    address = "127.0.0.1" if on_one_host else os.environ.get("MASTER_ADDR") or socket.gethostname()
    address, port, token = ranks.broadcast_object((address, server and server.getsockname()[1], secrets.token_hex(16)))
    connections: dict[int, socket.socket] = {}
    problem = None
    try:
        if server is None:
            connections[0] = socket.create_connection((address, port), _CONNECT_SECONDS)
            connections[0].sendall(f"{token}{ranks.rank:8}".encode())
        while server is not None and len(connections) < ranks.size - 1:
            connection, _ = server.accept()
            connection.settimeout(_CONNECT_SECONDS)
            hello = connection.recv(len(token) + 8, socket.MSG_WAITALL)
            if hello.startswith(token.encode()):
                connections[int(hello[len(token) :])] = connection
            else:
                connection.close()
    except OSError as error:
        problem = f"rank {ranks.rank}: {error}"
    finally:
        if server is not None:
            server.close()
    if problems := list(filter(None, ranks.all_gather_object(problem))):
        notice(
            f"Not all ranks could connect to rank 0 at {address} ({problems[-1]}). So a rank that is lost during a "
            "device's collective is noticed only at the time-out. Set MASTER_ADDR to an address of rank 0's host."
        )
        while connections:
            connections.popitem()[1].close()
    return connections


def _listen(size: int, on_one_host: bool) -> socket.socket:
    both = not on_one_host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    address = "127.0.0.1" if on_one_host else ""
    server = socket.create_server((address, 0), family=family, backlog=size, dualstack_ipv6=both)
    server.settimeout(2 * _CONNECT_SECONDS)
    return server


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

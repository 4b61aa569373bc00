"""The server's socket. It is opened before the model loads, so that a wrong address shows at once."""

import socket
from ipaddress import ip_address

from instep.endpoint import KEY_VARIABLE
from instep.errors import InputError


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host {host} lets other machines use the model. Set {KEY_VARIABLE} to a key that clients must send."
            )
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, each small chunk would wait for the client to acknowledge the last.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

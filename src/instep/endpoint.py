"""An OpenAI-compatible server's address, and requests to it."""

import json
import re
import socket
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from instep.errors import InputError

KEY_VARIABLE = "INSTEP_API_KEY"
"""The key is no flag, since any user of a machine can read a process's arguments."""
_SECONDS_TO_CONNECT = 20
_MOST_BYTES = 64 << 20


class Endpoint:
    """It follows no redirect and uses no proxy, so the prompts and the key go to that URL alone."""

    def __init__(self, url: str, flag: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "//" in url else f"http://{url}")
            self._connection = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
            # Anywhere in it, since a password with a slash in it would pass for a port and a path.
            has_more = re.search("[@?# ]", url) or parts.port == 0
            if not parts.hostname or has_more or not (url.isprintable() and parts.path.isascii()):
                raise ValueError(url)
            parts.hostname.encode("idna")
        except (KeyError, ValueError):
            raise InputError(f"{flag} must be like http://127.0.0.1:8080/v1. A key goes in {KEY_VARIABLE}.") from None
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that no HTTP header can hold. Set it again.")
        self.url, self._address, self._key = url, parts.netloc, key
        self._root = re.sub("(/v1)?((/chat)?/completions)?/*$", "", parts.path, count=1)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._sockets: set[socket.socket] = set()

    def send(self, path: str, body: Any = None, *, seconds: float) -> tuple[int, str]:
        """The response's status and text. It raises an OSError or an HTTPException if there is none.

        A request with a body is a POST. Any thread may call it. The key is blanked in a refusal that repeats it.
        """
        data = None if body is None else json.dumps(body)
        with closing(self._connection(self._address, timeout=min(seconds, _SECONDS_TO_CONNECT))) as connection:
            connection.connect()
            self._sockets.add(own := connection.sock)
            try:
                own.settimeout(seconds)
                connection.request("POST" if data else "GET", self._root + path, data, self._headers)
                response = connection.getresponse()
                text = response.read(_MOST_BYTES).decode(errors="replace")
            finally:
                self._sockets.discard(own)
        if self._key and response.status != HTTPStatus.OK:
            text = text.replace(self._key, "[key]")
        return response.status, text

    def hang_up(self) -> None:
        """End the requests that other threads are waiting on. A server then stops working on them."""
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

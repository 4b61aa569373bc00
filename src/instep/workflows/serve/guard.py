"""What every request passes before it reaches a route: who may ask, how much, and whether the client is still there."""

import asyncio
import hmac
import json
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from instep.units import format_bytes
from instep.workflows.serve.errors import ApiError

_SECONDS_FOR_BODY = 60
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class Guard:
    """ASGI middleware. With no key, the server must be listening on a loopback address."""

    def __init__(self, app: ASGIApp, key: str | None, max_body: int) -> None:
        self._app, self._key, self._max_body = app, key, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if not self._key:
                _require_local(request.headers)
            elif scope["path"] != "/health":
                _require_key(request.headers, self._key)
            body = await self._read(request)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._while_connected(scope, body, receive, send)

    async def _read(self, request: Request) -> bytes:
        problem = f"The request is larger than this server's --max-body of {format_bytes(self._max_body)}."
        too_large = ApiError(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if int(request.headers.get("content-length", 0)) > self._max_body:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_FOR_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_body:
                        raise too_large
        except TimeoutError:
            problem = f"The request's body did not arrive within {_SECONDS_FOR_BODY} seconds."
            raise ApiError(problem, HTTPStatus.REQUEST_TIMEOUT) from None
        return bytes(body)

    async def _while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if the client leaves. After the body, leaving is all that can be received."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route, leaving = asyncio.ensure_future(self._app(scope, messages.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            leaving.cancel()
        with suppress(asyncio.CancelledError):
            await route


def json_response(body: Any, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, so that half of a surrogate pair from a request can be quoted."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, _HEADERS.get(error.status))


def _require_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) or scheme.lower() != "bearer":
        problem = 'The API key is missing or wrong. Send it in the header "Authorization: Bearer KEY".'
        raise ApiError(problem, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")


def _require_local(headers: Headers) -> None:
    """Any web page can make a browser call a loopback address, directly or under a name of its own (DNS rebinding)."""
    for name, url in (("Host", f"//{headers.get('host', '')}"), ("Origin", headers.get("origin", "//localhost"))):
        if not _is_loopback(url):
            problem = f"The request's {name} is not this machine, and the server has no API key to tell who is asking."
            raise ApiError(problem, HTTPStatus.FORBIDDEN)


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False

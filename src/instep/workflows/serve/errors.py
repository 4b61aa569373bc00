"""A request's failure, in OpenAI's form."""

from http import HTTPStatus
from typing import Any

_TYPES = {HTTPStatus.UNAUTHORIZED: "authentication_error", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}


class ApiError(Exception):
    """What a client is told in place of a reply. `param` is the request's field that is at fault."""

    def __init__(
        self, message: str, status: int = HTTPStatus.BAD_REQUEST, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = HTTPStatus(status), param, code

    def body(self) -> dict[str, Any]:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        kind = _TYPES.get(self.status, "server_error" if is_ours else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

"""A request's failure, in OpenAI's form."""

from http import HTTPStatus
from typing import Any

from instep.errors import InputError, InstepError
from instep.notices import notice
from instep.text import describe_error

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


def worded(error: Exception) -> ApiError:
    """Any error as a client is told it. One that is the server's own fault also gets a notice."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, RecursionError):
        return ApiError("The request is nested too deeply.")
    problem = str(error) if isinstance(error, InstepError) else describe_error(error)
    notice(f"A request failed: {problem}")
    return ApiError(problem, HTTPStatus.INTERNAL_SERVER_ERROR)

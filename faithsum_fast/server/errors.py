"""Errors in OpenAI's shape."""

import logging
from traceback import format_tb
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.responses import JSONResponse

from faithsum_fast.errors import TOO_LONG, FaithsumError

RETRY_SECONDS = 2
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

_log = logging.getLogger("faithsum_fast")


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return _invalid(error)
        if isinstance(error, FaithsumError):
            return cls(400, str(error), code="context_length_exceeded" if TOO_LONG in str(error) else None)
        # Its message could quote a document, so the log gets only where it was raised.
        _log.error("A request failed with %s:\n%s", type(error).__name__, "".join(format_tb(error.__traceback__)))
        return cls(500, f"the server failed with an unexpected {type(error).__name__}")

    @classmethod
    def unsupported(cls, param: str, reason: str = "") -> "ApiError":
        return cls(400, f"`{param}` is not supported{reason and ': '}{reason}", param, "unsupported_parameter")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {}
        return JSONResponse(
            self.body(), self.status, headers | ({"WWW-Authenticate": "Bearer"} if self.status == 401 else {})
        )


def _invalid(error: ValidationError) -> ApiError:
    """Of the complaints about the kinds of a union, the deepest is about the one that the caller meant."""
    found = error.errors(include_url=False, include_input=False)
    worst = max((each for each in found if each["loc"][:1] == found[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    steps = [
        str(step) for step in worst["loc"] if "[" not in str(step) and step not in ("str", "int", "constrained-str")
    ]
    param = ".".join(steps)[:200]
    if worst["type"] == "extra_forbidden":
        return ApiError.unsupported(param)
    return ApiError(400, f"`{param}`: {worst['msg'].removeprefix('Value error, ')}", param or None)

"""Errors in OpenAI's shape."""

import logging
from typing import Any

from nspeed.errors import ClosedError, Error, InputError, ModelFileError, OptionError

log = logging.getLogger("nspeed")

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Error):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = dict(_HEADERS.get(status, {}))

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: BaseException) -> ApiError:
    """What the client is told. The details of a fault of ours go to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError | OptionError):
        return ApiError(str(error))
    if isinstance(error, ClosedError):
        return ApiError(str(error), status=503, code="shutting_down")
    if isinstance(error, MemoryError):
        log.warning("A request failed for lack of memory. Lower --cache_mb.")
        return ApiError("The server ran out of memory.", status=503, code="out_of_memory")
    trace = None if isinstance(error, ModelFileError) else error  # That message says it all.
    log.error("A request failed with %s: %s", type(error).__name__, error, exc_info=trace)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)

"""What a client is told of an error, in OpenAI's shape and in Anthropic's."""

import logging
from typing import Any, TypeAlias

from nspeed.errors import ClosedError, Error, InputError, ModelFileError, OptionError

Document: TypeAlias = dict[str, Any]

TOO_LONG = "context_length_exceeded"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}

log = logging.getLogger("nspeed")


class ApiError(Error):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = dict(_HEADERS.get(status, {}))

    def for_openai(self) -> Document:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Document:
        # This shape has no code, so agents look for these words to know when to shorten their history.
        message = f"prompt is too long: {self}" if self.code == TOO_LONG else str(self)
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def api_error(error: BaseException) -> ApiError:
    """The details of a fault of ours go to the log, and not to the client."""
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

"""OpenAI's request bodies and errors. A parameter that is not listed here is refused by its name."""

import hashlib
import json
import logging
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from nspeed.errors import ClosedError, Error, InputError, ModelFileError, OptionError
from nspeed.runtime.options import DECLARATIONS
from nspeed.utils.validation import Number

log = logging.getLogger("nspeed")

MOST_CHOICES = 128
MOST_LOGPROBS = 20
_MOST_FIELDS = 1000

_TEXT_ONLY = "this server takes and gives only text"
_WHY_UNSUPPORTED = {
    "audio": _TEXT_ONLY,
    "function_call": "use tool_choice and tool_calls",
    "functions": "use tools",
    "suffix": "this server only continues a prompt",
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Error):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.headers = dict(_ERROR_HEADERS.get(status, {}))

    def document(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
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


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:  # Each unknown one would get an error of its own.
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


class _Echoed(_Strict):
    """Clients send an earlier reply back with whatever fields their library has added to it."""

    model_config = ConfigDict(extra="ignore")


def _like(option: str) -> Any:
    """A field with the bounds of this generation option."""
    bounds = DECLARATIONS[option].check
    assert isinstance(bounds, Number)
    return Field(None, ge=bounds.least, le=bounds.most)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"it has a part of the type {kind!r:.40}, and {_TEXT_ONLY}")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a part has no string as its {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    if isinstance(prompt, str) or is_ids(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(isinstance(one, str) or is_ids(one) for one in prompt):
        return prompt
    raise ValueError("it must be text, a list of token ids, or a list of either")


def _tool_choice(choice: Any) -> Any:
    if choice in ("auto", "none", "required"):
        return {"mode": choice}
    if isinstance(choice, dict) and choice.get("type") == "function" and isinstance(choice.get("function"), dict):
        return {"mode": "required", "name": choice["function"].get("name") or ""}
    raise ValueError('it must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # The schema is always followed.


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ToolChoice(_Strict):
    mode: str
    name: str | None = None


class CalledFunction(_Echoed):
    name: str
    arguments: str


class ToolCall(_Echoed):
    id: str
    function: CalledFunction


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_text)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Body(_Strict):
    """What the two kinds of completion share."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Each is searched for after each token, in the thread that all requests share.
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], BeforeValidator(_listed)] = Field(
        [], max_length=64
    )
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range is narrower than that of `generate`.
    top_p: float | None = _like("top_p")
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Not OpenAI's, but common among other servers.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = _like("min_p")
    repetition_penalty: float | None = _like("repetition_penalty")
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    ignore_generation_config: bool | Annotated[list[str], Field(max_length=64)] = False
    # Only requests that agree in all three share kept prefixes.
    user: str = ""
    safety_identifier: str = ""
    cache_salt: str = ""
    # These label a request, and ask nothing of the reply.
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"

    def salt(self) -> bytes:
        """A digest, because the fields may be long or personal, and a kept prefix outlives its request."""
        return hashlib.sha256(json.dumps([self.user, self.safety_identifier, self.cache_salt]).encode()).digest()

    def for_reply(self) -> Self:
        """Without the prompt, the tools and the labels, which may be large, and would wait in the queue."""
        kept = ("n", "stream", "stream_options", "echo", "logprobs")
        return self.model_construct(**{name: value for name, value in self if name in kept})


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field([], fail_fast=True)


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], data: bytes) -> B:
    try:
        document = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate(document)
    except ValidationError as failure:
        first = failure.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in first["loc"])[1:]
    reason = _WHY_UNSUPPORTED.get(str(first["loc"][-1])) if first["loc"] else None
    if reason or first["type"] == "extra_forbidden":
        raise ApiError(f"{param} is not supported: {reason or 'leave it out'}.", param, code="unsupported_parameter")
    if first["type"] == "missing":
        raise ApiError(f"{param} is missing.", param, code="missing_required_parameter")
    problem = "it must be an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    raise ApiError(
        f"{param or 'The body'} cannot be used: {problem[0].lower()}{problem[1:]}.", param or None, code="invalid_value"
    )

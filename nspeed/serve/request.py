"""The one request that every text API is translated to, and the pieces that the translations share."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from nspeed.errors import InputError
from nspeed.media.sources import is_data_url, read_bytes
from nspeed.runtime.options import DECLARATIONS
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import Fields, unsupported
from nspeed.utils.validation import Number

MOST_LOGPROBS = 20
MOST_TOOLS = 1024
MOST_IMAGES = 32  # Each is decoded and scaled before its tokens can be counted.

_THOUGHT_PREFIX = "nspeed:"


def _like(option: str) -> Any:
    """A field with the bounds of this generation option."""
    bounds = DECLARATIONS[option].check
    assert isinstance(bounds, Number)
    return Field(None, ge=bounds.least, le=bounds.most)


# Each is searched for after each token, in the thread that all requests share.
StopStrings: TypeAlias = Annotated[
    list[Annotated[str, Field(max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    AfterValidator(lambda given: [one for one in given if one]),
]
# llama.cpp's clients send -1 for no limit.
MaxTokens: TypeAlias = Annotated[int, Field(ge=-1), AfterValidator(lambda most: None if most < 0 else most)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "auto"]
ToolName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Sampling(Fields):
    """The fields that mean the same in every text API, whether or not its own definition has them."""

    REFUSED = (
        dict.fromkeys(
            ("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            "give a JSON schema as the format of the reply",
        )
        | dict.fromkeys(("images", "image_data"), "put each image in a message, as a data URL")
        | dict.fromkeys(("allowed_token_ids", "bad_words"), "use logit_bias")
        | dict.fromkeys(
            ("structured_outputs", "use_beam_search", "stop_token_ids", "include_stop_str_in_output", "lora"),
            "leave it out",
        )
        | {"chat_template": "start the server with --chat_template", "prompt_logprobs": "use echo in a completion"}
    )

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range is narrower than that of `generate`.
    top_p: float | None = _like("top_p")
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = _like("min_p")
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = _like("repetition_penalty")
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    ignore_generation_config: bool | Annotated[list[str], Field(max_length=64)] = False
    skip_special_tokens: bool | None = None
    # Only requests that agree in all three share kept prefixes.
    user: str = ""
    safety_identifier: str = ""
    cache_salt: str = ""

    def salt(self) -> bytes:
        """A digest, because the fields may be long or personal, and a kept prefix outlives its request."""
        return hashlib.sha256(json.dumps([self.user, self.safety_identifier, self.cache_salt]).encode()).digest()


class ChatSampling(Sampling):
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    # The other names are vLLM's and llama.cpp's.
    thinking_budget: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget", "thinking_budget_tokens")
    )

    def chat_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ChatSampling.model_fields.keys() - Sampling.model_fields.keys()}


@dataclass(frozen=True, kw_only=True)
class TextRequest:
    """It has either `prompts` to continue, or `messages` in the form of the runtime's chat layer."""

    sampling: Sampling
    prompts: Sequence[str | list[int]] = ()
    messages: Sequence[Document] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # Further options of `generate`, such as tools.
    max_tokens: int | None = None  # The context may end the reply sooner.
    n: int = 1
    top_logprobs: int | None = None  # With None, no token is scored.
    # What the API calls these, for errors.
    prompt_param: str = "messages"
    schema_param: str = "response_format"


def content(parts: Iterable[str | bytes]) -> str | list[Document]:
    """A message's content, from its texts and the files of its images."""
    parts = list(parts)
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts]


def image_file(url: str, param: str) -> bytes:
    """Only bytes go on to the runtime, which would take a string for a path or an address."""
    if not is_data_url(url):
        raise unsupported(param, "this server opens no URL or file, so send the image itself, in base64")
    try:
        return read_bytes(url, f"The image in {param}")
    except InputError as error:
        raise ApiError(str(error), param, code="invalid_value") from None


def with_images_after_results(messages: Iterable[Document], param: str) -> list[Document]:
    """Templates take only text from a tool, so its images follow the results as the user's."""
    moved: list[Document] = []
    waiting: list[Document] = []
    count = 0
    for message in messages:
        if waiting and message["role"] != "tool":
            moved.append({"role": "user", "content": waiting})
            waiting = []
        parts = message["content"] if isinstance(message["content"], list) else []
        images = [part for part in parts if part["type"] == "image"]
        count += len(images)
        if images and message["role"] == "tool":
            waiting += images
            message = message | {"content": content(part["text"] for part in parts if part["type"] == "text")}
        moved.append(message)
    if count > MOST_IMAGES:
        raise ApiError(f"There are {count} images in {param}, and the limit is {MOST_IMAGES}. Leave some out.", param)
    return moved + [{"role": "user", "content": waiting}] * bool(waiting)


def function_tool(name: str, description: str, parameters: Mapping[str, Any], strict: bool) -> Document:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def tool_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> Document:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_options(
    tools: list[Document], mode: str, names: Sequence[str] | None, parallel: bool, forced: bool = False
) -> dict[str, Any]:
    """`names` are those that may be called, if not all. If `forced`, the reply is one call of the only name."""
    if not tools and (mode == "required" or names):
        raise ApiError("tool_choice asks for a call, and tools has no function.", "tool_choice")
    if unknown := set(names or ()) - {tool["function"]["name"] for tool in tools}:
        raise ApiError(f"tool_choice names {min(unknown)!r:.60}, and tools has no such function.", "tool_choice")
    if names is not None and not names:
        if mode == "required":
            raise ApiError("tool_choice asks for a call, and allows no tool.", "tool_choice")
        mode, names = "none", None
    if not tools:
        return {}
    if forced and names:
        return {"tools": tools, "tool_choice": {"type": "function", "function": {"name": names[0]}}}
    return {"tools": tools, "tool_choice": mode, "allowed_tools": names, "parallel_tool_calls": parallel}


def leave_out_tools(kinds: Iterable[str], others_are_left: bool, ignored: set[str]) -> None:
    """Agents offer a provider's own tools, such as web search, beside theirs. Alone, such a tool is the request."""
    for kind in kinds:
        if not others_are_left:
            raise unsupported("tools", f"this server runs no tool itself, so give functions in place of {kind!r:.60}")
        ignored.add(f"tools of the type {kind}")


def packed_thought(thought: str) -> str:
    """For the opaque fields in which clients carry a thought to the next turn. The client's own text is no secret."""
    return _THOUGHT_PREFIX + base64.b64encode(thought.encode()).decode()


def unpacked_thought(packed: str) -> str:
    """Nothing, if another provider made it."""
    try:
        return base64.b64decode(packed[len(_THOUGHT_PREFIX) :]).decode() if packed.startswith(_THOUGHT_PREFIX) else ""
    except ValueError:
        return ""

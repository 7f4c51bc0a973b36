"""The one request that every text API is translated to, and the fields that they all take."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from nspeed.runtime.options import DECLARATIONS
from nspeed.serve.errors import Document
from nspeed.serve.fields import Fields, declared
from nspeed.utils.validation import Number

STATELESS = "this server keeps no responses, so set store to false and send the whole history as input"
NO_SOUND = "this server writes only text, and hears sound at /v1/audio/transcriptions"
NO_LOGPROBS = "use logprobs in /v1/chat/completions"
IMAGES_IN_MESSAGES = "make each image a part of a message's content, as a data URL"

# Fields of other servers and of other routes. One that was ignored would give a wrong result with no sign of it.
_WAYS_ON = {
    "give a JSON schema as the format of the reply, in this API's own field for it": (
        "grammar json_schema regex ebnf format response_format output_format structured_outputs structural_tag "
        "guided_json guided_regex guided_choice guided_grammar"
    ),
    "use n in /v1/chat/completions": "n n_cmpl num_return_sequences",
    "use logit_bias": "allowed_token_ids bad_words",
    "use echo in a completion": "echo prompt_logprobs",
    "use tools in a chat": "tools functions",
    "use tool_choice": "function_call",
    "put its text in a message": "system instructions documents",
    "start the server with --chat_template": "chat_template",
    "this server only continues a prompt": "suffix",
    "this server runs no code": "container",
    "this server calls no other, so give their tools as functions": "mcp_servers",
    "leave it out": (
        "best_of num_beams use_beam_search stop_token_ids stop_regex include_stop_str_in_output no_stop_trim "
        "lora lora_path moderation"
    ),
    IMAGES_IN_MESSAGES: "images image_data",
    NO_LOGPROBS: "logprobs top_logprobs n_probs",
    NO_SOUND: "audio modalities",
    STATELESS: "previous_response_id conversation",
}


def _named(*names: str, **bounds: Any) -> Any:
    """A field that other APIs and servers have other names for."""
    return Field(None, validation_alias=AliasChoices(*names), **bounds)


def _like(option: str, *other_names: str) -> Any:
    """A field with the bounds of this generation option."""
    bounds = DECLARATIONS[option].check
    assert isinstance(bounds, Number)
    return _named(option, *other_names, ge=bounds.least, le=bounds.most)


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


class Sampling(Fields):
    """The fields that mean the same in every text API, whether or not its own definition has them."""

    REFUSED: ClassVar[Mapping[str, str]] = {
        name: way_on for way_on, names in _WAYS_ON.items() for name in names.split()
    }
    USUAL: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("n", "n_cmpl", "num_return_sequences", "best_of", "num_beams"), 1),
        "response_format": {"type": "text"},
        "modalities": ["text"],
    }

    max_tokens: MaxTokens | None = _named("max_tokens", "max_new_tokens", "n_predict", "num_predict")
    max_completion_tokens: MaxTokens | None = _named("max_completion_tokens", "max_output_tokens")
    stop: StopStrings | None = _named("stop_sequences", "stop")
    # To the clients of llama.cpp and vLLM, -1 is a new seed each time.
    seed: Annotated[int, AfterValidator(lambda seed: None if seed == -1 else seed)] | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range is narrower than that of `generate`.
    top_p: float | None = _like("top_p")
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = _like("min_p")
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = _like("repetition_penalty", "repeat_penalty")
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    ignore_generation_config: bool | Annotated[list[str], Field(max_length=64)] = False
    skip_special_tokens: bool | None = None
    # Only requests that agree in all three share kept prefixes.
    user: str = ""
    safety_identifier: str = ""
    cache_salt: str = ""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """A route offers the fields that it declares."""
        cls.REFUSED = {name: way_on for name, way_on in cls.REFUSED.items() if name not in declared(cls)}

    def token_limit(self, default: int | None = None) -> int | None:
        if self.model_fields_set.isdisjoint(("max_tokens", "max_completion_tokens")):
            return default
        return min((one for one in (self.max_tokens, self.max_completion_tokens) if one is not None), default=None)

    def salt(self) -> bytes:
        """A digest, because the fields may be long or personal, and a kept prefix outlives its request."""
        return hashlib.sha256(json.dumps([self.user, self.safety_identifier, self.cache_salt]).encode()).digest()


class Thinking(Fields):
    """OpenAI's and OpenRouter's `reasoning`, or Anthropic's `thinking`. A bare switch or effort will do too."""

    type: Literal["enabled", "adaptive", "between_tools", "auto", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: int | None = _named("budget_tokens", "max_tokens", ge=0)
    display: str = ""

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else {"effort": given} if isinstance(given, str) else given

    def switch(self) -> Effort | None:
        if self.type == "disabled" or self.enabled is False:
            return "none"
        return "auto" if self.type or self.enabled else None


class ChatSampling(Sampling):
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Thinking = Thinking()
    thinking: Thinking = Field(Thinking(), validation_alias=AliasChoices("thinking", "enable_thinking", "think"))
    thinking_budget: int | None = _named("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", ge=0)

    def chat_options(self, effort: Effort | None = None) -> dict[str, Any]:
        """`effort` is from a further field of the API. A switch that is off goes over every effort."""
        switches = (self.thinking.switch(), self.reasoning.switch())
        efforts = (effort, self.reasoning_effort, self.reasoning.effort, self.thinking.effort, *switches)
        budgets = (self.thinking.budget_tokens, self.reasoning.budget_tokens, self.thinking_budget)
        return {
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
            "reasoning_effort": "none" if "none" in switches else next(filter(None, efforts), None),
            "thinking_budget": next((one for one in budgets if one is not None), None),
        }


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

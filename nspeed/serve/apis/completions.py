"""OpenAI's completions and chat completions."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from nspeed.serve.apis.history import chat_messages, content, image_file, tool_call
from nspeed.serve.apis.tools import MOST_TOOLS, ToolName, function_tool, leave_out_tools, tool_options
from nspeed.serve.choices import Choice, usage
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import Echoed, Fields, missing, unsupported
from nspeed.serve.logprobs import Spelling, characters, chat_logprobs, completion_logprobs, prompt_offsets
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.protocol import Body, Reply, json_response, new_id
from nspeed.serve.request import IMAGES_IN_MESSAGES, NO_SOUND, ChatSampling, Sampling, TextRequest

_MOST_CHOICES = 128
_MOST_LOGPROBS = 20
_COMPLETION_TOKENS = 16  # OpenAI's default.


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    name: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")  # llama.cpp's, beside json_object.

    def options(self) -> dict[str, Any]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                'response_format has a json_schema if, and only if, its type is "json_schema".', "response_format"
            )
        if self.json_schema is not None:
            return {"json_schema": self.json_schema.definition, "strict": self.json_schema.strict}
        return {"json_schema": self.definition, "strict": False} if self.type == "json_object" else {}


class _Body(Body, Sampling):
    """What the two kinds of completion share."""

    n: int = Field(1, ge=1, le=_MOST_CHOICES)
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def options(self) -> dict[str, Any]:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "leave it out, or let it equal n")
        return self.response_format.options()


class _Reply(Reply):
    """A whole reply and a stream's chunks come from the same reading."""

    def __init__(self, body: _Body, choices: list[Choice], head: Document, spell: Spelling) -> None:
        self.jobs, self._choices, self._spell = [choice.job for choice in choices], choices, spell
        self._head = head | {"created": int(time.time())}
        self._n, self._counted = body.n, body.stream_options.include_usage

    @abstractmethod
    def _part(self, index: int) -> Document:
        """What is new in this choice."""

    def whole(self) -> Response:
        parts = [self._part(index) for index in range(len(self._choices))]
        return json_response(self._head | {"choices": parts, "usage": self._usage()})

    def events(self) -> Iterator[Document]:
        for index, choice in enumerate(self._choices):
            if choice.has_news:
                part = self._part(index)
                if part.get("text") or part.get("delta") or any((part["logprobs"] or {}).values()) or choice.finished:
                    yield self._head | {"choices": [part]} | ({"usage": None} if self._counted else {})
        self.finished = all(choice.finished for choice in self._choices)
        if self._counted and self.finished:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Document:
        tokens = usage(self._choices, self._n)
        return {
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.generated,
            "total_tokens": tokens.prompt + tokens.generated,
            "prompt_tokens_details": {"cached_tokens": tokens.cached},
            "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
        }


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    if isinstance(prompt, str) or is_ids(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(isinstance(one, str) or is_ids(one) for one in prompt):
        return prompt
    raise ValueError("it must be text, a list of token ids, or a list of either")


class CompletionBody(_Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        model, scores_prompt = preprocessor.model, self.echo and self.logprobs is not None
        if scores_prompt and not model.engine.scores_text:
            raise ApiError("This model reads a prompt in both directions, so echo has no logprobs.", "echo")
        request = TextRequest(
            sampling=self,
            prompts=self.prompt,
            options=self.options() | {"prompt_logprobs": scores_prompt},
            max_tokens=self.token_limit(max(_COMPLETION_TOKENS, self.min_tokens)),
            n=self.n,
            top_logprobs=self.logprobs,
            prompt_param="prompt",
        )
        choices = preprocessor.choices(request)
        texts = [one if isinstance(one, str) else model.tokenizer.decode(one) for one in self.prompt]
        return _CompletionReply(self, choices, texts, model_name, preprocessor.spell)


class _CompletionReply(_Reply):
    def __init__(
        self, body: CompletionBody, choices: list[Choice], prompts: list[str], model_name: str, spell: Spelling
    ) -> None:
        super().__init__(
            body, choices, {"id": new_id("cmpl-"), "object": "text_completion", "model": model_name}, spell
        )
        self._echo, self._prompts = body.echo, [text for text in prompts for _ in range(body.n)]
        self._offsets = [len(text) for text in self._prompts]

    def _part(self, index: int) -> Document:
        choice = self._choices[index]
        echoes = self._echo and not choice.started
        events, scored, finish = choice.read()
        text = self._prompts[index] * echoes + "".join(event.text for event in events)
        part: Document = {"index": index, "text": text, "logprobs": None, "finish_reason": finish}
        if scored is not None:
            offsets = prompt_offsets(self._prompts[index], choice.prompt, self._spell) if echoes else []
            lengths = (characters(self._spell(one.token)) for one in scored[len(offsets) :])
            *more, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
            part["logprobs"] = completion_logprobs(scored, offsets + more, self._spell)
        return part


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: str = "function"
    function: Function | None = None


class ToolChoice(Fields):
    mode: Literal["auto", "none", "required"]
    names: list[str] | None = Field(default=None, fail_fast=True)
    forced: bool = False


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return {"mode": choice}
        case {"type": "function", "function": {"name": str(name)}}:
            return {"mode": "required", "names": [name], "forced": True}
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools)} as allowed}:
            functions = (one.get("function") for one in tools if isinstance(one, dict))
            names = [one.get("name") for one in functions if isinstance(one, dict)]
            return {"mode": allowed.get("mode") or "auto", "names": names}
    raise ValueError('it must be "auto", "none", "required", or an object of the type "function" or "allowed_tools"')


class CalledFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Echoed):
    id: str
    function: CalledFunction


class Part(Echoed):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[str | None, BeforeValidator(lambda one: one.get("url") if isinstance(one, dict) else one)] = (
        None
    )

    def value(self, param: str) -> str | bytes:
        if self.type not in ("text", "refusal", "image_url"):
            raise unsupported(param, f"it has a part of the type {self.type!r:.40}. Send text and images")
        if (value := getattr(self, self.type)) is None:
            raise ApiError(f"A part of {param} has no {self.type}.", param)
        return image_file(value, param) if self.type == "image_url" else str(value)


class Message(Echoed):
    REFUSED = {"audio": NO_SOUND, "function_call": "use tool_calls", "images": IMAGES_IN_MESSAGES}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part] | None, BeforeValidator(lambda one: [{"type": "text", "text": one}] if isinstance(one, str) else one)
    ] = Field(None, fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # Some clients send the thought back under this name.
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def plain(self, param: str) -> Document:
        if self.content is None and self.role != "assistant":
            raise missing(f"{param}.content")
        if self.tool_calls and self.role != "assistant":
            raise ApiError(f"{param} has tool_calls, which only the assistant makes.", f"{param}.tool_calls")
        more = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or (isinstance(self.reasoning, str) and self.reasoning),
            "tool_calls": [tool_call(one.id, one.function.name, one.function.arguments) for one in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        parts = (part.value(f"{param}.content") for part in self.content or ())
        return {"role": self.role, "content": content(parts)} | {name: one for name, one in more.items() if one}


class ChatBody(_Body, ChatSampling):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True  # vLLM's clients turn it off beside continue_final_message.
    web_search_options: dict[str, Any] | None = None  # Even an empty one asks for a search.

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def has_media(self) -> bool:
        return any(part.type == "image_url" for message in self.messages for part in message.content or ())

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "turn it off only with continue_final_message")
        if self.web_search_options is not None:
            raise unsupported("web_search_options", "this server searches nothing, so give the model a function")
        messages = (message.plain(f"messages[{index}]") for index, message in enumerate(self.messages))
        request = TextRequest(
            sampling=self,
            messages=chat_messages(messages, "messages"),
            options=self.options() | self.chat_options() | self._tool_options(),
            max_tokens=self.token_limit(),
            n=self.n,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
        return _ChatReply(self, preprocessor.choices(request), model_name, preprocessor.spell)

    def _tool_options(self) -> dict[str, Any]:
        tools = []
        for index, tool in enumerate(self.tools):
            if tool.function:
                tools.append(function_tool(**dict(tool.function)))
            elif tool.type == "function":
                raise missing(f"tools[{index}].function")
        leave_out_tools((tool.type for tool in self.tools if not tool.function), bool(tools), self.ignored)
        choice = self.tool_choice
        return tool_options(tools, choice.mode, choice.names, self.parallel_tool_calls, choice.forced)


class _ChatReply(_Reply):
    def __init__(self, body: ChatBody, choices: list[Choice], model_name: str, spell: Spelling) -> None:
        head = {"id": new_id("chatcmpl-"), "object": f"chat.completion{'.chunk' * body.stream}", "model": model_name}
        super().__init__(body, choices, head, spell)
        self._stream, self._calls = body.stream, [0] * len(choices)

    def _part(self, index: int) -> Document:
        choice = self._choices[index]
        message: Document = {} if choice.started else {"role": "assistant", "content": ""}
        events, scored, finish = choice.read()
        calls: dict[int, Document] = {}
        for kind, text in events:
            if kind == "call":
                calls[self._calls[index]] = tool_call(new_id("call_"), text, "")
                self._calls[index] += 1
            elif kind == "arguments":
                call = calls.setdefault(self._calls[index] - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
            else:
                key = "content" if kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
        if calls:
            listed = [({"index": number} if self._stream else {}) | call for number, call in calls.items()]
            message |= {"tool_calls": listed, "content": message.get("content") or None}
        # A chat leaves a final EOS out. A completion lists it, since scorers take its last entry to be a new token.
        eos_ids = choice.job.output.options.eos_token_id
        logprobs = (
            None if scored is None else chat_logprobs([one for one in scored if one.token not in eos_ids], self._spell)
        )
        key = "delta" if self._stream else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": finish}

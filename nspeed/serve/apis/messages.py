"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from nspeed.serve import choices
from nspeed.serve.apis.history import chat_messages, content, image_file, packed_thought, tool_call, unpacked_thought
from nspeed.serve.apis.tools import MOST_TOOLS, ToolName, function_tool, leave_out_tools, tool_options
from nspeed.serve.choices import Blocks, Choice, Finish
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import Echoed, Fields, missing, unsupported
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.protocol import Body, NamedEvents, Reply, json_response, new_id
from nspeed.serve.request import ChatSampling, Effort, Sampling, TextRequest

# Claude Code's user_id names the device, the account and the session, in JSON or, in older versions, in one word.
_SESSION = re.compile(r'\A(\{"device_id":"\w+",.*)"session_id":"[\w-]*"|\A(user_\w{64}_account_[\w-]{,36})_session_.*')
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

Content: TypeAlias = Annotated[
    list["Block"],
    Field(fail_fast=True),
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]


class Source(Echoed):
    type: str
    data: str = ""
    content: Content = []


class Block(Echoed):
    """The fields of every type of block."""

    type: str
    text: str = ""
    source: Annotated[Source | None, BeforeValidator(lambda given: given if isinstance(given, dict) else None)] = None
    title: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False
    tool_name: str = ""

    @property
    def has_image(self) -> bool:
        inner = [*self.content, *(self.source.content if self.source else ())]
        return self.type == "image" or any(block.has_image for block in inner)


def _parts(blocks: list[Block], param: str) -> Iterator[str | bytes]:
    for block in blocks:
        source = block.source or Source(type="")
        if block.type in ("text", "tool_reference"):
            yield block.text or block.tool_name
        elif block.type == "image":
            yield image_file(f"data:;base64,{source.data}" if source.type == "base64" else "", param)
        elif block.type == "search_result" or (block.type == "document" and source.type in ("text", "content")):
            yield from filter(None, (block.title, source.data))
            yield from _parts(source.content or block.content, param)
        else:
            raise unsupported(param, f"this server cannot read its {block.type!r:.40} block. Send text and images")


class Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Content

    def plain(self, param: str) -> Iterator[Document]:
        """Each result is a message of its own, and they come first."""
        thoughts, calls, others = [], [], []
        for block in self.content:
            if block.type in ("thinking", "redacted_thinking") and self.role == "assistant":
                thoughts.append(block.thinking or unpacked_thought(block.signature))
            elif block.type == "tool_use" and self.role == "assistant":
                if not block.name:
                    raise ApiError(f"A tool_use block of {param} has no name.", param)
                calls.append(tool_call(block.id, block.name, block.input))
            elif block.type == "tool_result" and self.role == "user":
                result = content(["Error:"] * block.is_error + [*_parts(block.content, param)])
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            else:
                others.append(block)
        more = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
        if others or self.role == "assistant" or not self.content:
            message = {"role": self.role, "content": content(_parts(others, param))}
            yield message | {name: value for name, value in more.items() if value}


class Tool(Fields):
    type: str = "custom"
    name: ToolName = ""
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str = ""

    def user(self) -> str:
        """Without the session, or each new one would read the whole system prompt again."""
        return _SESSION.sub(r"\1\2", self.user_id)


class _Events(NamedEvents):
    keep_alive = NamedEvents().frame({"type": "ping"})

    def error_events(self, error: ApiError) -> list[Document]:
        return [error.for_anthropic()]


class MessagesBody(Body, ChatSampling):
    DIALECT = _Events
    REFUSED = {**Sampling.REFUSED, "thread": "this server keeps no history, so send all messages"}

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Content = []
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The earlier place of output_config.format.
    metadata: Metadata = Metadata()

    @property
    def has_media(self) -> bool:
        return any(
            block.has_image for blocks in (self.system, *(one.content for one in self.messages)) for block in blocks
        )

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        (choice,) = preprocessor.choices(self.request())
        return _Reply(choice, model_name, self.token_limit(), shows_thoughts=self.thinking.display != "omitted")

    def request(self) -> TextRequest:
        system = content(filter(None, _parts(self.system, "system")))
        messages: list[Document] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += message.plain(f"messages[{index}].content")
        options = self.chat_options(self.output_config.effort) | self._tool_options()
        if form := self.output_config.format or self.output_format:
            options["json_schema"] = form.definition
        # In this API, the reply goes on from a last message that is the assistant's.
        if self.continue_final_message is None and messages[-1]["role"] == "assistant":
            options["continue_final_message"] = "tool_calls" not in messages[-1]
        return TextRequest(
            sampling=self.model_copy(update={"user": self.metadata.user() or self.user}),
            messages=chat_messages(messages, "messages"),
            options=options,
            max_tokens=self.token_limit(),
            schema_param="output_config.format",
        )

    def _tool_options(self) -> dict[str, Any]:
        tools, choice = [], self.tool_choice
        for index, tool in enumerate(self.tools):
            if tool.type == "custom":
                if not tool.name:
                    raise missing(f"tools[{index}].name")
                tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        leave_out_tools((tool.type for tool in self.tools if tool.type != "custom"), bool(tools), self.ignored)
        mode, forced = choice.type if choice.type in ("auto", "none") else "required", choice.type == "tool"
        names = [choice.name] if forced else None
        return tool_options(tools, mode, names, not choice.disable_parallel_tool_use, forced)


class CountBody(MessagesBody):
    stream: Literal[False] = False

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        return _Count(preprocessor.count_tokens(self.request()))


class _Count(Reply):
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def whole(self) -> Response:
        return json_response({"input_tokens": self._tokens})


class _Reply(Reply):
    def __init__(self, choice: Choice, model_name: str, max_tokens: int | None, shows_thoughts: bool) -> None:
        self.jobs, self._choice, self._shows_thoughts = [choice.job], choice, shows_thoughts
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._max_tokens, self._blocks = max_tokens, Blocks()
        self._begun = False

    def whole(self) -> Response:
        update = self._choice.read()
        blocks = [self._block(block) for change, block in self._blocks.changes(update) if change == "stop"]
        return json_response(self._head | {"content": blocks, **self._stop(update.finish), "usage": self._usage()})

    def events(self) -> Iterator[Document]:
        if not self._begun:
            self._begun = True
            message: Document = self._head | {"content": [], **self._stop(None), "usage": self._usage()}
            yield {"type": "message_start", "message": message}
        update = self._choice.read()
        for change, block in self._blocks.changes(update):
            event = {"type": f"content_block_{change}", "index": block.index}
            if change == "start":
                yield event | {"content_block": self._block(block)}
            elif change == "stop":
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": packed_thought(block.text)}
                    yield event | {"type": "content_block_delta", "delta": delta}
                yield event
            elif block.kind == "call":
                yield event | {"delta": {"type": "input_json_delta", "partial_json": block.pieces[-1]}}
            elif block.kind == "text":
                yield event | {"delta": {"type": "text_delta", "text": block.pieces[-1]}}
            elif self._shows_thoughts:
                yield event | {"delta": {"type": "thinking_delta", "thinking": block.pieces[-1]}}
        if update.finish:
            self.finished = True
            yield {"type": "message_delta", "delta": self._stop(update.finish), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _block(self, block: choices.Block) -> Document:
        text = block.text
        if block.kind == "call":
            return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": block.arguments()}
        if block.kind == "text":
            return {"type": "text", "text": text}
        return {"type": "thinking", "thinking": text * self._shows_thoughts, "signature": text and packed_thought(text)}

    def _stop(self, finish: Finish | None) -> Document:
        sequence = self._choice.job.output.stop_string if finish == "stop" else None
        reason = "stop_sequence" if sequence else finish and _STOP_REASONS[finish]
        result = self._choice.job.result
        is_at_limit = result and result.finish_reason in ("length", "context")
        if finish == "length" and is_at_limit and len(self._choice.job.output.tokens) != self._max_tokens:
            reason = "model_context_window_exceeded"  # After max_tokens, a client would ask again with a higher one.
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Document:
        tokens = choices.usage([self._choice])
        return {
            "input_tokens": tokens.prompt - tokens.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": tokens.cached,
            "output_tokens": tokens.generated,
            "output_tokens_details": {"thinking_tokens": tokens.reasoning},
        }

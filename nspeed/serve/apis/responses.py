"""OpenAI's Responses API, without state: each request holds its whole history."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from nspeed.serve.apis.history import chat_messages, content, image_file, packed_thought, tool_call, unpacked_thought
from nspeed.serve.apis.tools import MOST_TOOLS, ToolName, function_tool, leave_out_tools, tool_options
from nspeed.serve.choices import Block, Blocks, Choice, usage
from nspeed.serve.errors import TOO_LONG, ApiError, Document
from nspeed.serve.fields import Echoed, Fields, missing, unsupported
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.protocol import Body, NamedEvents, Reply, json_response, new_id
from nspeed.serve.request import NO_LOGPROBS, STATELESS, ChatSampling, Sampling, TextRequest

# A custom tool takes free text. Models know only functions, so it is one with a single argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Part(Echoed):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def value(self, param: str) -> str | bytes:
        if self.type == "input_image":
            return image_file(self.image_url, param)
        if self.type not in ("input_text", "output_text", "text", "refusal"):
            raise unsupported(param, f"it has a part of the type {self.type!r:.40}. Send text and images")
        return self.text or self.refusal


Parts: TypeAlias = Annotated[
    list[Part],
    Field(fail_fast=True),
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]


class ToolFormat(Fields):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Fields):
    type: str
    name: ToolName = ""
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    format: ToolFormat = ToolFormat()
    tools: list["Tool"] = Field([], max_length=MOST_TOOLS, fail_fast=True)  # Those of a namespace.


class Item(Echoed):
    """The fields of every type of item."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: Parts = []
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)

    def thought(self) -> str:
        text = "\n".join(part.text for part in self.content) or unpacked_thought(self.encrypted_content)
        return text or "\n".join(part.text for part in self.summary)


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class Text(Fields):
    format: Format = Format(type="text")


class Callee(NamedTuple):
    """A tool as the client knows it."""

    namespace: str
    name: str
    is_custom: bool


def _flat_name(namespace: str, name: str) -> str:
    """What the model calls a tool, since chat templates have no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Events(NamedEvents):
    # Codex shortens its history only if it learns of this in the stream, which is where OpenAI tells it.
    streamed_errors = (TOO_LONG,)

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._response = _head() | {"model": "", "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}

    def frame(self, event: Document) -> bytes:
        self._response = event.get("response", self._response)
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def error_events(self, error: ApiError) -> list[Document]:
        document = error.for_openai()
        code = TOO_LONG if error.code == TOO_LONG else "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}, "output": []}
        return [
            # The API's definition has the fields at the top, and its clients raise only if they are under "error".
            {**document["error"], "type": "error", **document},
            {"type": "response.failed", "response": self._response | failure},
        ]


def _head() -> Document:
    return {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}


class ResponsesBody(Body, ChatSampling):
    DIALECT = _Events
    REFUSED = {**Sampling.REFUSED, "prompt": STATELESS, "background": "use stream"}

    input: Annotated[
        list[Item], BeforeValidator(lambda one: [{"role": "user", "content": one}] if isinstance(one, str) else one)
    ] = Field(fail_fast=True)
    instructions: str | None = None
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = {}

    @property
    def has_media(self) -> bool:
        return any(part.type == "input_image" for item in self.input for part in (*item.content, *item.output))

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", NO_LOGPROBS)
        tools, callees = self._functions()
        options = self.chat_options() | self._tool_options(tools, callees) | self._format_options()
        request = TextRequest(
            sampling=self,
            messages=chat_messages(self._messages(), "input"),
            options=options,
            max_tokens=self.token_limit(),
            prompt_param="input",
            schema_param="text.format",
        )
        (choice,) = preprocessor.choices(request)
        echoed = ("instructions", "metadata", "parallel_tool_calls", "temperature", "tool_choice", "top_p")
        offered = [tool for tool in self.tools if tool.type in ("function", "custom", "namespace")]
        head = self.model_dump(include=set(echoed)) | {
            "model": model_name,
            "max_output_tokens": request.max_tokens,
            "reasoning": {"effort": self.reasoning.effort},
            "tools": [tool.model_dump(exclude_unset=True) for tool in offered],
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_unset=True)},
        }
        return _Reply(choice, head, callees, packs_thoughts="reasoning.encrypted_content" in self.include)

    def _messages(self) -> list[Document]:
        messages: list[Document] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn() -> Document:
            """The items of one reply are one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        def add(key: str, text: str) -> None:
            turn()[key] = "\n".join(filter(None, (turn().get(key), text)))

        for index, item in enumerate(self.input):
            param = f"input[{index}]"
            if item.type == "item_reference" or item.model_fields_set <= {"type"}:
                raise unsupported(param, STATELESS)
            if item.type == "message":
                if item.role is None:
                    raise missing(f"{param}.role")
                said = content(part.value(f"{param}.content") for part in item.content)
                if item.role == "assistant" and isinstance(said, str):
                    add("content", said)
                else:
                    messages.append({"role": item.role, "content": said})
            elif item.type == "reasoning":
                if thought := item.thought():
                    add("reasoning_content", thought)
            elif item.type in ("function_call", "custom_tool_call"):
                if not item.name:
                    raise missing(f"{param}.name")
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = tool_call(item.call_id, _flat_name(item.namespace, item.name), arguments)
                turn().setdefault("tool_calls", []).append(call)
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                result = content(part.value(f"{param}.output") for part in item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
            elif item.type != "additional_tools":
                raise unsupported(param, f"this server cannot read an item of the type {item.type!r:.40}")
        if not messages:
            raise ApiError("input holds no message.", "input")
        return messages

    def _functions(self) -> tuple[list[Document], dict[str, Callee]]:
        """The tools as functions, and by their names what each stands for."""
        added = (tool for item in self.input if item.type == "additional_tools" for tool in item.tools)
        pairs = [
            (outer.name, tool) if outer.type == "namespace" else ("", tool)
            for outer in (*self.tools, *added)
            for tool in (outer.tools if outer.type == "namespace" else [outer])
        ]
        if len(pairs) > MOST_TOOLS:
            raise ApiError(f"There are {len(pairs)} tools, and the limit is {MOST_TOOLS}.", "tools")
        functions, callees, others = [], {}, []
        for namespace, tool in pairs:
            if tool.type not in ("function", "custom"):
                others.append(tool.type)
                continue
            if not tool.name:
                raise ApiError("One of the tools has no name.", "tools")
            name, description, is_custom = _flat_name(namespace, tool.name), tool.description, tool.type == "custom"
            if tool.format.definition:
                description += f"\nThe input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
                self.ignored.add("a custom tool's grammar, other than as its description")
            functions.append(
                function_tool(name, description, _FREE_TEXT if is_custom else tool.parameters, tool.strict)
            )
            callees[name] = Callee(namespace, tool.name, is_custom)
        leave_out_tools(others, bool(functions), self.ignored)
        return functions, callees

    def _tool_options(self, tools: list[Document], callees: dict[str, Callee]) -> dict[str, Any]:
        def names(named: Any) -> list[str]:
            match named:
                case {"type": "namespace", "name": str(name)}:
                    return [flat for flat, callee in callees.items() if callee.namespace == name] or [name]
                case {"type": "function" | "custom", "name": str(name)}:
                    if isinstance(namespace := named.get("namespace"), str) or name in callees:
                        return [_flat_name(namespace if isinstance(namespace, str) else "", name)]
                    return [flat for flat, callee in callees.items() if callee.name == name] or [name]
            return []

        match self.tool_choice:
            case "auto" | "none" | "required" as mode:
                return tool_options(tools, mode, None, self.parallel_tool_calls)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                listed = dict.fromkeys(name for one in allowed[:MOST_TOOLS] for name in names(one))
                return tool_options(tools, mode, list(listed), self.parallel_tool_calls)
            case {"type": "function" | "custom", "name": str()}:
                chosen = names(self.tool_choice)
                return tool_options(tools, "required", chosen, parallel=False, forced=len(chosen) == 1)
        raise unsupported("tool_choice", 'use "auto", "none", "required", one function or allowed_tools')

    def _format_options(self) -> dict[str, Any]:
        form = self.text.format
        if form.type == "json_schema" and form.definition is None:
            raise missing("text.format.schema")
        schema = form.definition if form.type == "json_schema" else {"type": "object"}
        return {} if form.type == "text" else {"json_schema": schema, "strict": form.strict}


class _Reply(Reply):
    def __init__(self, choice: Choice, head: Document, callees: dict[str, Callee], packs_thoughts: bool) -> None:
        self.jobs, self._choice, self._callees, self._packs_thoughts = [choice.job], choice, callees, packs_thoughts
        self._head = _head() | head
        self._blocks = Blocks()
        self._output: list[Document] = []
        self._begun = False

    def whole(self) -> Response:
        *_, last = self.events()
        return json_response(last["response"])

    def events(self) -> Iterator[Document]:
        if not self._begun:
            self._begun = True
            yield {"type": "response.created", "response": self._response("in_progress")}
            yield from self.waiting()
        update = self._choice.read()
        for change, block in self._blocks.changes(update):
            if change == "start":
                yield from self._start(block)
            elif change == "stop":
                is_cut = update.finish == "length" and self._blocks.ended
                yield from self._stop(block, "incomplete" if is_cut else "completed")
            elif not self._is_custom(block):
                yield self._piece(block, "delta", {"delta": block.pieces[-1]})
        if update.finish:
            self.finished, status = True, "incomplete" if update.finish == "length" else "completed"
            yield {"type": f"response.{status}", "response": self._response(status)}

    def waiting(self) -> list[Document]:
        """Some clients' clocks are reset only by an event, and not by a comment."""
        # Others take the event for all that has come so far. A custom tool's input comes only at its end.
        if (block := self._blocks.last) and not self._is_custom(block):
            self._output[-1] = self._output[-1] | self._filled(block)
        return [{"type": "response.in_progress", "response": self._response("in_progress")}]

    def _response(self, status: str) -> Document:
        tokens = usage([self._choice])
        counts = {
            "input_tokens": tokens.prompt,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
            "output_tokens": tokens.generated,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.prompt + tokens.generated,
        }
        return self._head | {
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if status == "in_progress" else counts,
        }

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._callees and self._callees[block.name].is_custom

    def _start(self, block: Block) -> Iterator[Document]:
        item: Document
        if block.kind == "call":
            callee = self._callees.get(block.name, Callee("", block.name, False))
            item = {"type": "function_call", "id": new_id("fc_"), "arguments": ""}
            if callee.is_custom:
                item = {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}
            item |= {"call_id": new_id("call_"), "name": callee.name}
            item |= {"namespace": callee.namespace} if callee.namespace else {}
        elif block.kind == "text":
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        else:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        self._output.append(item | {"status": "in_progress"})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._output[-1]}
        if block.kind != "call":
            yield self._about(block, "content_part.added") | {"part": _part(block)}

    def _filled(self, block: Block) -> Document:
        if self._is_custom(block):
            text = block.arguments().get("input", "")
            return {"input": text if isinstance(text, str) else json.dumps(text)}
        return {"arguments": block.text} if block.kind == "call" else {"content": [_part(block)]}

    def _stop(self, block: Block, status: str) -> Iterator[Document]:
        filled = self._filled(block)
        if self._is_custom(block):
            yield self._piece(block, "delta", {"delta": filled["input"]})
            yield self._piece(block, "done", filled)
        elif block.kind == "call":
            yield self._piece(block, "done", filled | {"name": self._output[-1]["name"]})
        else:
            yield self._piece(block, "done", {"text": block.text})
            yield self._about(block, "content_part.done") | {"part": _part(block)}
            if block.kind == "reasoning" and self._packs_thoughts:
                filled["encrypted_content"] = packed_thought(block.text)
        self._output[-1] = self._output[-1] | filled | {"status": status}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._output[-1]}

    def _about(self, block: Block, kind: str) -> Document:
        event = {"type": f"response.{kind}", "item_id": self._output[-1]["id"], "output_index": block.index}
        return event if block.kind == "call" else event | {"content_index": 0}

    def _piece(self, block: Block, stage: str, fields: Document) -> Document:
        names = {"call": "function_call_arguments", "text": "output_text", "reasoning": "reasoning_text"}
        name = "custom_tool_call_input" if self._is_custom(block) else names[block.kind]
        return self._about(block, f"{name}.{stage}") | fields | ({"logprobs": []} if block.kind == "text" else {})


def _part(block: Block) -> Document:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": []}
    return {"type": "reasoning_text", "text": block.text}

"""One chat's prompt, and what that says about its reply."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.runtime.chat.formats import THINK, CallFormat, ReplyFormat, Thought, other_spellings
from nspeed.runtime.chat.markers import Pattern, atoms, is_tag, marker
from nspeed.runtime.chat.messages import REPAIRS, standard_messages, uses_tools, with_system, with_tools
from nspeed.runtime.chat.parser import DeclaredCalls, Region, ReplySyntax
from nspeed.runtime.chat.probe import Message, TemplateProbe
from nspeed.runtime.chat.reasoning import effort_variables
from nspeed.runtime.chat.response_template import ResponseTemplate
from nspeed.runtime.chat.template import REASONING_FIELDS
from nspeed.runtime.chat.tools import Tool, ToolChoice, callable_tools
from nspeed.runtime.chat.worker import WAY_OUT

_SURROGATE = re.compile("[\ud800-\udfff]")
# It marks the end of a message that is to be continued. Digits pass unchanged through all that templates do to text.
_CUT = str(10**15 + secrets.randbelow(9 * 10**15))
_TAIL = 400  # The characters of a prompt in which its last marker is looked for.


class ChatTokenizer(Protocol):
    """What a chat needs of `Tokenizer`, which itself builds on this package."""

    @property
    def response_template(self) -> ResponseTemplate | None: ...
    def template_for(self, with_tools: bool) -> str: ...
    def probe(self, template: str) -> TemplateProbe: ...
    def rendered(self, template: str, messages: Any, prompted: bool, tools: Any, variables: Any) -> str: ...
    def encode_rendered(
        self,
        render: Callable[[Any, Any], str],
        messages: Any,
        tools: Any,
        placeholders: Collection[str],
        check: Callable[[str], None],
        template: str,
    ) -> list[int]: ...


@dataclass(frozen=True)
class ChatSettings:
    """The generation options that bear on a chat."""

    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default=ToolChoice("auto"))
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    continue_final_message: bool = False


class Leads(NamedTuple):
    """What a model has to write before each kind of part, from the start of its reply or from the end of a thought."""

    thoughts: Sequence[str]
    answer: str
    calls: str  # The call's format has the rest.


@dataclass(frozen=True)
class ReplyPlan:
    syntax: ReplySyntax
    call_formats: Sequence[CallFormat]  # The model's own comes first.
    at_start: Leads
    after_thought: Leads
    closings: Mapping[Region, str]  # The text that ends each kind of thought.
    thinking_budget: int | None
    begun: str  # The text that the reply goes on from.

    @property
    def may_be_long(self) -> bool:
        thinks = self.syntax.open_thought or self.at_start.thoughts
        return bool(self.syntax.tools or (thinks and self.thinking_budget != 0))


class ChatPrompt:
    """After `encode`, `reply` tells how to read what the model writes next."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        settings: ChatSettings,
        is_constrained: bool,
        check: Callable[[str], None] | None = None,
    ) -> None:
        """`check` sees the prompt's text before that is encoded."""
        self.reply: ReplyPlan | None = None
        self._tokenizer, self._settings, self._is_constrained, self._check = tokenizer, settings, is_constrained, check
        self._callable = callable_tools(settings.tools, settings.tool_choice, settings.allowed_tools)

    def encode(
        self,
        messages: Sequence[Any],
        with_media: Callable[[Any, Callable[[Any], str]], str] = lambda chat, render: render(chat),
        placeholders: Collection[str] = (),
    ) -> list[int]:
        """`with_media` renders them with the places of their images and sounds. Text may spell the `placeholders`."""
        settings, tokenizer = self._settings, self._tokenizer
        template = settings.chat_template or tokenizer.template_for(bool(self._callable))
        probe, standard = tokenizer.probe(template), standard_messages(messages)
        variables = effort_variables(settings.reasoning_effort, template) | dict(settings.chat_template_kwargs or {})
        begun = _open_last(standard, probe) if settings.continue_final_message else None
        prompts: list[str] = []

        def rendered(chat: list[Message], tools: list[Any] | None, own_variables: Mapping[str, Any]) -> str:
            try:
                return tokenizer.rendered(template, chat, begun is None, tools, own_variables)
            except ModelFileError as error:
                if settings.chat_template is None:
                    raise
                cause = str(error).removeprefix("The model's chat template ").removesuffix(WAY_OUT)
                raise OptionError(f"The chat_template {cause}Correct it.") from None

        def render(others: list[Any], given: Sequence[Message]) -> str:
            own_variables, *tools = others
            chat = [dict(message) for message in given]
            if tools or uses_tools(chat):
                chat = with_tools(chat, tools, probe.tool_use)
            listed = tools if tools and probe.tool_use.lists_tools else None
            text = _repaired(with_system(chat, probe), lambda chat: rendered(chat, listed, own_variables))
            if begun is not None:
                text, found, _ = text.partition(_CUT)
                if not found:
                    raise InputError(
                        "The model's chat template leaves the last message out, so it cannot be continued."
                    )
            # JavaScript cuts strings by UTF-16 units, and half an emoji must not end a conversation for good.
            return (
                text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if _SURROGATE.search(text) else text
            )

        def check(text: str) -> None:
            prompts.append(text)
            if self._check:
                self._check(text)

        definitions = [
            tool.definition(with_refs=not tool.parameters.keys() & {"$defs", "definitions"} or probe.shows_definitions)
            for tool in settings.tools
            if self._callable
        ]
        ids = tokenizer.encode_rendered(
            lambda chat, others: with_media(chat, partial(render, others)),
            standard,
            [variables, *definitions],
            placeholders,
            check,
            template,
        )
        self.reply = self._plan(probe, prompts[0][-_TAIL:].rstrip(), begun)
        return ids

    def _plan(self, probe: TemplateProbe, tail: str, begun: Message | None) -> ReplyPlan:
        settings, replies, declared = self._settings, probe.replies, self._tokenizer.response_template
        # Fine-tunes think in these tags whatever their template says.
        closings = {_region(one): one.closing for one in (*replies.thoughts, THINK)}
        openings = [one.opening for one in replies.thoughts]
        framing: list[str | Pattern] = [*replies.framing()]
        formats = [probe.tool_use.form, *other_spellings(probe.tool_use.form)] if self._callable else []
        calls: list[CallFormat | DeclaredCalls] = [*formats]
        if declared:
            closings = dict.fromkeys(declared.thoughts, declared.closing_text) | closings
            openings, framing = [*declared.opening_texts, *openings], [*framing, *declared.framing]
            # The template's own format can be streamed and constrained, so it is tried first. A guess is not.
            calls = [*calls, *declared.calls] if formats and probe.tool_use.writes_calls else [*declared.calls, *calls]
        is_closed = _ends_with_closing(tail, replies)
        text = (begun or {}).get("content", "")
        open_thought = _left_open(list(closings), text) if text else None
        if begun and not text and begun.get("reasoning_content"):
            open_thought = next(iter(closings))
        elif not text and not is_closed:
            open_thought = next((one for one in closings if _ends_with(tail, one.opening)), None)
            open_thought = open_thought or (declared.first_thought if declared else None)
        syntax = ReplySyntax(
            list(closings),
            framing,
            calls,
            self._callable,
            one_call=not settings.parallel_tool_calls or settings.tool_choice.name is not None,
            must_call=settings.tool_choice.mode == "required",
            is_constrained=self._is_constrained,
            open_thought=open_thought,
            is_begun=bool(text or (begun and open_thought)),
        )
        answer = "" if text or tail.endswith(replies.answer_opening.strip()) else replies.answer_opening
        at_start = Leads([] if text or is_closed else openings, answer, "")
        after_thought = Leads(
            [], replies.restart + replies.answer_opening, probe.tool_use.after_thought if formats else ""
        )
        # Some models cannot be told not to think. Their thought is closed as soon as it opens.
        budget = 0 if settings.reasoning_effort == "none" else settings.thinking_budget
        return ReplyPlan(syntax, formats, at_start, after_thought, closings, budget, "" if open_thought else text)


def _region(thought: Thought) -> Region:
    first, *rest = atoms(thought.opening.strip()) or [""]
    return Region(marker(thought.opening), marker(thought.closing), is_channel=is_tag(first) and bool(rest))


def _open_last(messages: list[Message], probe: TemplateProbe) -> Message:
    """Mark where the last message is cut, and give it as it was. One with only reasoning is cut in that."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or not isinstance(last["content"], str):
        raise InputError("continue_final_message needs a last message that is the assistant's, and has only text.")
    content, reasoning = last["content"], next(filter(None, map(last.get, REASONING_FIELDS)), None)
    thoughts = probe.replies.thoughts
    # An open thought goes where this template looks for one. Some would put a closed one before it in the text.
    if thoughts and not reasoning and (left := _left_open([*map(_region, (*thoughts, THINK))], content)):
        text = content.lstrip()
        if thought := text[left.opening.match(text, 0).end() :].lstrip():
            content, reasoning = "", thought
    if content or not isinstance(reasoning, str):
        messages[-1] = last | {"content": content + _CUT}
    elif thoughts and not probe.shows_reasoning:
        messages[-1] = last | {"content": thoughts[0].opening + reasoning + _CUT}
    else:
        messages[-1] = last | {"content": ""} | dict.fromkeys(REASONING_FIELDS, reasoning + _CUT)
    return last | {"content": content, "reasoning_content": reasoning}


def _repaired(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    try:
        return render(messages)
    except InputError as error:
        first = error
    for repair in REPAIRS:
        if (repaired := repair(messages)) != messages:
            try:
                return render(messages := repaired)
            except InputError:
                continue
    raise first


def _matches(text: str, pattern: Pattern) -> list[Any]:
    found, start = [], pattern.find(text, 0)
    while start < len(text):
        found.append(pattern.match(text, start))
        start = pattern.find(text, start + 1)
    return list(filter(None, found))


def _ends_with(text: str, pattern: Pattern) -> bool:
    # A declared opening may end in a line break, which the text has lost.
    return any(found.end() >= len(text) for found in _matches(text + "\n", pattern))


def _ends_with_closing(text: str, replies: ReplyFormat) -> bool:
    # Where an answer has an opening, each part may be a message of its own, and the user's closes as a thought does.
    return text.endswith(replies.answer_opening.strip() or tuple(one.closing.strip() for one in replies.thoughts))


def _left_open(thoughts: Sequence[Region], text: str) -> Region | None:
    """The thought that some text begins with and does not close."""
    for one in thoughts:
        if one.opening.match(text.lstrip(), 0) and not (one.closing and _matches(text, one.closing)):
            return one
    return None

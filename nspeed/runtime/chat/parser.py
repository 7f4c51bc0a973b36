"""Splits a reply into reasoning, text and tool calls while it streams."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from nspeed.runtime.chat.arguments import ArgumentReader, MalformedError, ValueReader, as_arguments, read_value
from nspeed.runtime.chat.formats import CallFormat
from nspeed.runtime.chat.markers import Pattern, Reading, Scanner, atoms, is_tag, marker
from nspeed.runtime.chat.tools import Tool

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_GAP = "\n\n"
_LEADING_BLANKS = re.compile(r"\A(?:\s*\n|\s+)")  # The first line keeps its indentation.
_RUNS = re.compile(rb"\x00+|\x01+")


class Region(NamedTuple):
    """The part of a reply between two patterns. With no `closing` it runs to the end."""

    opening: Pattern
    closing: Pattern | None
    is_channel: bool = False  # Its opening is a header that no text would quote, so it counts after some text too.


class DeclaredCalls(NamedTuple):
    """A region that is read once it is whole. `read` gets its text, the patterns' groups and the tools."""

    region: Region
    read: Callable[[str, dict[str, Any], Mapping[str, Tool]], list[tuple[str, dict[str, Any]]]]


class _Watched(NamedTuple):
    pattern: Pattern
    anywhere: bool  # Otherwise only before any text.
    read: "Callable[[ReplyParser], Reading[bool]]"  # It gives False if the text only looked like it.


@dataclass(frozen=True)
class ReplySyntax:
    """All that one chat's reply may hold, and where the prompt has left it."""

    thoughts: Sequence[Region] = ()
    framing: Sequence[str | Pattern] = ()  # Markers that are passed over.
    calls: Sequence[CallFormat | DeclaredCalls] = ()
    tools: Mapping[str, Tool] = field(default_factory=dict)  # Those that it may call.
    one_call: bool = False
    must_call: bool = False
    is_constrained: bool = False  # Its text is JSON or fits a regex, and so has no markers in it or calls beside it.
    open_thought: Region | None = None
    is_begun: bool = False  # It goes on from some text.

    @cached_property
    def call_openings(self) -> list[_Watched]:
        watched = []
        for form in self.calls if self.tools else ():
            if isinstance(form, DeclaredCalls):
                watched.append(_Watched(form.region.opening, True, partial(ReplyParser._declared_calls, form=form)))
                continue
            # Without a tag, only its place tells a call from some JSON in the text.
            opening = _before_list(form)
            for text in [opening] if opening.strip() else "{[":
                is_tagged = any(map(is_tag, atoms(opening)[:4])) or "<" in opening.lstrip()[:2] or "```" in opening
                watched.append(_Watched(marker(text), is_tagged, partial(ReplyParser._calls, form=form)))
        return watched

    @cached_property
    def in_thoughts(self) -> "ReplySyntax":
        """That of the calls which end a thought. No grammar holds there, so there are none where one is needed."""
        needs_grammar = self.must_call or self.is_constrained or any(tool.strict for tool in self.tools.values())
        return ReplySyntax((), self.framing, self.calls, {} if needs_grammar else self.tools)

    @cached_property
    def watched(self) -> list[_Watched]:
        """Of several that match at one place, the first counts."""
        watched = list(self.call_openings)
        for thought in self.thoughts:
            watched.append(_Watched(thought.opening, thought.is_channel, partial(ReplyParser._open, thought=thought)))
        for one in sorted(self.framing, key=lambda one: -len(one) if isinstance(one, str) else 0):
            anywhere = not isinstance(one, str) or is_tag(atoms(one.strip())[0])
            pattern = marker(one) if isinstance(one, str) else one
            watched.append(_Watched(pattern, anywhere, partial(ReplyParser._pass_over, pattern=pattern)))
        # A model that will not think may close a thought that nobody opened.
        closings = [one.closing for one in self.thoughts if one.closing]
        return watched + [_Watched(one, False, partial(ReplyParser._pass_over, pattern=one)) for one in closings]


def _before_list(form: CallFormat) -> str:
    """Objects may come in a list or not, whatever the template does."""
    return form.opening.rstrip().removesuffix("[") if form.head else form.opening


class OpenCall(NamedTuple):
    tool: Tool
    form: CallFormat
    start: int  # Of its arguments, in the scanner's text.


class ReplyParser:
    """`feed` and `finish` give pairs of a kind and some text: those of `Event`, and "special" for special tokens."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self.syntax = syntax
        self.thought = syntax.open_thought  # The one that is open.
        self.call: OpenCall | None = None  # The one whose arguments are being read.
        self.calls = 0  # How many have begun.
        self.is_broken = False  # Whether one was left unfinished.
        self.is_done = False  # Whether nothing more may follow.
        self._scanner = Scanner()
        self._special = b""  # For each character of the scanner's text, whether it is part of a special token.
        self._pieces: list[tuple[str, str]] = []
        self._has_text = syntax.is_begun and not self.thought
        self._has_reasoning = syntax.is_begun and bool(self.thought)
        self._is_fresh = not self._has_text  # Whether a part of the reply may begin here.
        self._is_framed = False  # Whether a marker has passed, so that blanks before the text are the format's.
        self._blanks = ""  # They wait, because those before a marker are dropped.
        self._gap = ""  # It keeps the texts of two messages of the reply apart.
        self._resume: tuple[int, int] | None = None  # While a marker is being tried: its place, and `calls` there.
        self._reading: Reading[None] | None = None

    def feed(self, text: str, special: bool = False) -> list[tuple[str, str]]:
        scanner = self._scanner
        if self._resume is None:
            scanner.text, self._special, scanner.at = scanner.text[scanner.at :], self._special[scanner.at :], 0
        scanner.text += text
        self._special += bytes([special]) * len(text)
        self._reading = self._reading or self._reply()
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, is_cut: bool = False) -> list[tuple[str, str]]:
        """The reply `is_cut` if a limit or a stop has ended it, and not the model."""
        self._scanner.ended, self._scanner.is_cut = True, is_cut
        pieces = self.feed("")
        keeps_blanks = not (self.thought or self.calls or self.syntax.must_call) and (
            self._has_text or not self._is_framed
        )
        return pieces + [("text", self._blanks)] * bool(self._blanks and keeps_blanks)

    def fork(self) -> Self:
        """A generator cannot be copied, so the child reads again whatever call is under way."""
        child = copy.copy(self)
        child._scanner, child._reading, child._pieces = copy.copy(self._scanner), None, []
        if self._resume and not self.is_done:
            child._scanner.at, child.calls = self._resume
            child.call = None
            child.feed("")
        return child

    @property
    def is_in_text(self) -> bool:
        """Whether all so far has been given out, and more text would be too."""
        return not (self.thought or self._resume or self._blanks or self._is_fresh)

    @property
    def is_undecided(self) -> bool:
        """Whether the latest text may be the start of a call."""
        return self._resume is not None and self.call is None

    def unread(self) -> str:
        """The text that may be the start of a marker."""
        return self._scanner.text[self._resume[0] :] if self._resume else ""

    def arguments_so_far(self) -> str:
        return self._scanner.text[self.call.start :] if self.call else ""

    def _reply(self) -> Reading[None]:
        scanner = self._scanner
        while not self.is_done:
            if self.thought:
                yield from self._think([self.thought.closing] if self.thought.closing else [])
                if self.thought or self.is_done:
                    return
            stop = min(
                (one.pattern.find(scanner.text, scanner.at) for one in self._watched()), default=len(scanner.text)
            )
            if stop > scanner.at:
                self._give(scanner.at, stop)
                scanner.at = stop
            elif stop < len(scanner.text):
                yield from self._try_markers()
            elif scanner.ended:
                return
            else:
                yield

    def _think(self, closings: list[Pattern]) -> Reading[None]:
        scanner = self._scanner
        openings = [one.pattern for one in self.syntax.in_thoughts.call_openings if one.anywhere]
        while end := (yield from scanner.until([*closings, *openings], self._give)):
            start = scanner.at
            if any(one.match(scanner.text, start) for one in closings):
                scanner.at = end.end()
            else:
                self._resume = start, self.calls
                self.is_done = yield from self._final_calls(closings)
                self._resume = None
                if not self.is_done:
                    scanner.at = start + 1
                    self._give(start, scanner.at)
                    continue
            self.thought, self._blanks, self._gap, self._is_framed = None, "", _GAP, True
            return

    def _final_calls(self, closings: list[Pattern]) -> Reading[bool]:
        """Models call tools without closing their thought. Such calls count if the reply ends with them."""
        scanner, trial, pieces = self._scanner, ReplyParser(self.syntax.in_thoughts), list[tuple[str, str]]()

        def feed(start: int, stop: int) -> None:
            pieces.extend(trial.feed(scanner.text[start:stop]))

        def is_decided() -> bool:
            return trial.is_done or trial._has_text

        end = yield from scanner.until(closings, feed, is_decided)
        if not is_decided():
            scanner.at = end.end() if end else scanner.at
            if (yield from scanner.peek()) or scanner.is_cut:
                return False
            pieces += trial.finish()
        if trial._has_text or trial.is_broken or not trial.calls:
            return False
        starts = [index for index, (kind, _) in enumerate(pieces) if kind == "call"]
        self._pieces += pieces[: starts[1]] if self.syntax.one_call and trial.calls > 1 else pieces
        self.calls += trial.calls
        return True

    def _watched(self) -> list[_Watched]:
        if self._is_fresh:
            return self.syntax.watched
        return [] if self.syntax.is_constrained else [one for one in self.syntax.watched if one.anywhere]

    def _try_markers(self) -> Reading[None]:
        scanner, start = self._scanner, self._scanner.at
        self._resume = start, self.calls
        for one in self._watched():
            if (yield from scanner.here(one.pattern)) and (yield from one.read(self)) and scanner.at > start:
                self._is_fresh = self._is_framed = True
                break
            scanner.at = start
        else:
            # Where a limit has cut a header short, the words between its special tokens are no text.
            is_header = scanner.is_cut and any(self._special[start:])
            if is_header and any(one.pattern.is_undecided(scanner.text, start) for one in self._watched()):
                scanner.at = len(scanner.text)
            else:
                scanner.at += 1
                self._give(start, scanner.at)
        self._resume = None

    def _give(self, start: int, stop: int) -> None:
        for run in _RUNS.finditer(self._special, start, stop):
            text = self._scanner.text[run.start() : run.end()]
            if not run.group()[0]:
                self._give_text(text)
            elif not self.thought:
                self._give_blanks(self._has_text and not self.calls)
                self._pieces.append(("special", text))

    def _give_blanks(self, wanted: bool) -> None:
        if wanted and self._blanks:
            self._pieces.append(("text", self._blanks))
            self._blanks = ""

    def _give_text(self, text: str) -> None:
        syntax, text = self.syntax, self._blanks + text
        has_begun = self._has_reasoning if self.thought else self._has_text
        # Blanks at the end can be given at once, where no call can follow them.
        holds = self.thought or (syntax.tools and not syntax.is_constrained) or not (has_begun or text.strip())
        certain = text.rstrip() if holds else text
        self._blanks = text[len(certain) :]
        if not certain:
            return
        if self.thought:
            is_inside = has_begun and not self._gap
            self._pieces.append(("reasoning", certain if is_inside else self._gap * has_begun + certain.lstrip()))
            self._has_reasoning, self._gap = True, ""
        elif syntax.must_call or (self.calls and syntax.is_constrained):
            self.is_done |= bool(self.calls)
        else:
            if self._is_framed and not has_begun:
                certain = certain.lstrip() if syntax.is_constrained else _LEADING_BLANKS.sub("", certain)
            elif has_begun and not certain[0].isspace():
                certain = self._gap + certain
            self._pieces.append(("text", certain))
            self._has_text, self._is_fresh, self._gap = True, False, ""

    def _open(self, thought: Region) -> Reading[bool]:
        yield from self._pass_over(thought.opening)
        self.thought, self._blanks = thought, ""
        return True

    def _pass_over(self, pattern: Pattern) -> Reading[bool]:
        self._scanner.at = (yield from self._scanner.here(pattern)).end()
        self._gap = _GAP
        return True

    def _calls(self, form: CallFormat) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from self._call(form, _before_list(form))):
            return False
        separators = [form.between] * (form.between is not None) + [",", ";", ""] * bool(form.head)
        while not self.is_done and not self.is_broken:
            for separator in separators:
                if (yield from self._call(form, separator or "")):
                    break
            else:
                break
        # Models leave out parts of the closing, so each is read if it is there.
        for atom in [] if self.is_done else ["]"] * bool(form.head) + atoms(form.closing):
            if not atom.isspace():
                yield from scanner.read(atom)
        self.is_done |= bool(form.stop and not self.is_done and (yield from scanner.read(form.stop)))
        return True

    def _call(self, form: CallFormat, opening: str) -> Reading[bool]:
        """Nothing is given out or read until the text has named a tool and come to its arguments."""
        scanner, start, before = self._scanner, self._scanner.at, self.calls
        try:
            found = (yield from scanner.read(opening)) if opening.strip() else None
            tool = self.syntax.tools.get(found.groupdict().get("name")) if found else None
            if form.head and (found or not opening.strip()):
                yield from scanner.read("[")
                yield from self._object(form)
            elif tool and (yield from self._reader(form, tool).are_next()):
                yield from self._arguments(form, tool)
        except MalformedError:
            if self.call and scanner.is_cut:
                scanner.at = len(scanner.text)
            self.is_broken |= self.call is not None
            self.call = None
        if self.calls == before:
            scanner.at = start
        return self.calls > before

    def _object(self, form: CallFormat, depth: int = 0) -> Reading[None]:
        """Its members may come in any order, with others beside them, or inside a "function" as OpenAI has them."""
        scanner, tools, before = self._scanner, self.syntax.tools, self.calls
        values, members = ValueReader(scanner, lambda text: None), dict[str, Any]()
        *_, (name_key, _) = [("name", ""), *re.findall(r'"([^"]*)"(:\s*"\x01")', form.head)]
        argument_keys = (*_ARGUMENT_KEYS, *re.findall(r'"([^"]*)":\s*$', form.head))

        def named() -> Tool | None:
            name = members.get(name_key, members.get("name", members.get("function")))
            if name is not None and not (isinstance(name, str) and name in tools):
                raise MalformedError
            return tools.get(name or "")

        def member() -> Reading[None]:
            key = yield from values.key()
            tool = tools.get(key) if "\x01" in argument_keys else named() if key in argument_keys else None
            if self.calls > before:
                yield from read_value(scanner)
            elif tool:
                yield from self._arguments(form, tool)
            elif key == "function" and not depth and (yield from scanner.peek()) == "{":
                yield from self._object(form, 1)
            elif key in (name_key, "name", "function", "type", "id", *argument_keys) or f'"{key}"' in form.head:
                members[key] = yield from read_value(scanner)
                named()
            else:
                raise MalformedError

        yield from values.members("{", "}", member)
        given = [members[key] for key in argument_keys if key in members]
        if self.calls == before and (tool := named()) and (given or form.opening.strip("[ \n")):
            self._whole_call(tool.name, as_arguments(given[0] if given else None))

    def _reader(self, form: CallFormat, tool: Tool) -> ArgumentReader:
        syntax, exact = self.syntax, tool.strict or self.syntax.must_call or self.syntax.is_constrained
        return ArgumentReader(self._scanner, self._write_arguments, form, tool, syntax.tools, exact)

    def _arguments(self, form: CallFormat, tool: Tool) -> Reading[None]:
        self._pieces.append(("call", tool.name))
        self.call, self.calls = OpenCall(tool, form, self._scanner.at), self.calls + 1
        yield from self._reader(form, tool).read()
        self.call, self.is_done = None, self.syntax.one_call

    def _write_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(("arguments", text))

    def _whole_call(self, name: str, arguments: dict[str, Any]) -> None:
        if not self.is_done:
            self._pieces += [("call", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]
            self.calls, self.is_done = self.calls + 1, self.syntax.one_call

    def _declared_calls(self, form: DeclaredCalls) -> Reading[bool]:
        scanner, (opening, closing, _) = self._scanner, form.region
        found = yield from scanner.here(opening)
        scanner.at = found.end()
        end = yield from scanner.until([closing] if closing else [], lambda *span: None)
        groups = found.groupdict() | (end.groupdict() if end else {})
        text, scanner.at = scanner.text[found.end() : scanner.at], end.end() if end else scanner.at
        with suppress(MalformedError):
            calls = form.read(text, groups, self.syntax.tools)
            for call in calls:
                self._whole_call(*call)
            return bool(calls)
        return False

"""A chat's reply, token by token: its events, with stop strings applied to its text."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

from nspeed.runtime.chat.events import Event
from nspeed.runtime.chat.parser import ReplyParser, ReplySyntax
from nspeed.runtime.tokenizer.detokenizer import Detokenizer, StopStrings
from nspeed.runtime.tokenizer.tokenizer import Tokenizer


class TokenReader:
    """Feeds tokens to a parser. Special ones are spelled out, since markers are made of them."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Iterable[int], syntax: ReplySyntax, skip_special_tokens: bool = True
    ) -> None:
        # Cleaning up spaces would change a value that a grammar has passed.
        self._is_exact = bool(syntax.tools or syntax.is_constrained)
        self.parser, self.detokenizer = ReplyParser(syntax), Detokenizer(tokenizer, prompt_ids, verbatim=self._is_exact)
        self.tokenizer, self._skips = tokenizer, skip_special_tokens

    def fork(self) -> Self:
        child = copy.copy(self)
        child.parser, child.detokenizer = self.parser.fork(), self.detokenizer.fork()
        return child

    def push(self, token: int) -> list[tuple[str, str]]:
        detokenizer = self.detokenizer
        if spelling := self.tokenizer.special_text(token):
            return self.parser.feed(detokenizer.flush()) + self.parser.feed(spelling, special=self._skips)
        text = detokenizer.push(token)
        # A line break may be a byte token, and a grammar cannot wait for the end of their run.
        if self._is_exact and (waiting := detokenizer.peek()) and "\ufffd" not in waiting:
            text += detokenizer.flush()
        return self.parser.feed(text)

    def finish(self, is_cut: bool) -> list[tuple[str, str]]:
        return self.parser.feed(self.detokenizer.flush()) + self.parser.finish(is_cut)


class ReplyStream:
    """Like `TextStream`, but it gives events. A stop string ends only the text, and not a thought or a call."""

    def __init__(self, reader: TokenReader, stop: Sequence[str]) -> None:
        self.reasoning_tokens = 0
        self.stops = StopStrings(stop)
        self._reader = reader
        self._ending: str | None = None  # The spelling of its EOS, once that has come.

    @property
    def stopped(self) -> bool:
        return self.stops.stopped or self._reader.parser.is_done

    @property
    def is_cut(self) -> bool:
        return self.stops.is_cut

    @property
    def has_broken_call(self) -> bool:
        return self._reader.parser.is_broken

    def fork(self) -> Self:
        child = copy.copy(self)
        child._reader, child.stops = self._reader.fork(), copy.copy(self.stops)
        return child

    def push(self, token: int) -> list[Event]:
        if self.stopped:
            return []
        parser = self._reader.parser
        was_thinking = parser.thought is not None
        pieces = self._reader.push(token)
        self.reasoning_tokens += was_thinking or parser.thought is not None
        events = self._events(pieces)
        if parser.is_in_text and self.stops.strings and (text := self.stops.push("", self._reader.detokenizer.peek())):
            events.append(Event("text", text))
        return events

    def end_with(self, token: int) -> list[Event]:
        """An EOS adds no text. A stop string may end in a special one."""
        self._ending = self._reader.tokenizer.special_text(token)
        return []

    def flush(self) -> list[Event]:
        ending = [("special", self._ending)] if self._ending else []
        return self._events([*self._reader.finish(is_cut=self._ending is None), *ending, ("end", "")])

    def _events(self, pieces: list[tuple[str, str]]) -> list[Event]:
        events, stops = [], self.stops
        for kind, piece in pieces:
            if stops.stopped:
                break
            if kind in ("text", "special"):
                events.append(Event("text", stops.push(piece) if kind == "text" else stops.push("", special=piece)))
            else:
                events.append(Event("text", stops.flush()))
                events += [] if stops.stopped else [Event(cast(Any, kind), piece)]
        return [event for event in events if event.text]

"""Splits a reply into text and tool calls as its tokens come, and keeps the calls to their grammar."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from llguidance import LLTokenizer

from nspeed.formats.source import Floats
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.serve.tool_calls.grammar import ToolCallGrammar


@dataclass
class ToolCall:
    name: str
    pieces: list[str] = field(default_factory=list)  # Of its arguments.


class ToolCallParser:
    """`restrict` is a logits processor and `after_token` a stopping criterion. `pieces` and `calls` only grow.

    It reads the tokens' bytes, because a format's special tokens add nothing to the text. Stop strings end only text.
    """

    def __init__(
        self,
        grammar: ToolCallGrammar,
        tokens: LLTokenizer,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str],
    ) -> None:
        self.pieces: list[str] = []
        self.calls: list[ToolCall] = []
        self._form, self._free, self._tokens = grammar.form, grammar.free, tokens
        self._constraint = grammar.constraint.fork()
        # A bare call must begin the reply, or any JSON in the text would be taken for one.
        self._after_text = grammar.free and not grammar.form.is_bare
        stops = [*stop, self._form.trigger] if self._after_text else stop
        self._text = TextStream(tokenizer, prompt, stops, verbatim=not grammar.free)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread = ""
        self._held = ""  # Text that may yet turn out to be part of an opening, or the blank before one.
        self._calling = False
        self._lead = self._form.opening.removeprefix(self._form.trigger)  # What comes before the next name.
        self._depth, self._in_string, self._escaped = 0, False, False
        self._in_arguments = False

    def restrict(self, ids: list[int], scores: Floats) -> None:
        if self._calling or not self._free:
            self._constraint.restrict(scores)

    def after_token(self, ids: list[int], scores: Floats) -> bool:
        token = ids[-1]
        complete = (self._calling or not self._free) and self._constraint.completed_by(token)
        if token < self._tokens.eos_token:
            self._unread += self._decoder.decode(self._tokens.decode_bytes([token]))
        if not self._calling and self._read_text(token):
            return True
        while self._calling and (self._read_arguments() if self._in_arguments else self._read_name()):
            pass
        return complete

    def finish(self) -> None:
        """Give out the text that was held back."""
        if not self._calling and (self._free or not self._form.trigger.startswith(self._unread)):
            self.pieces.append(self._held + self._text.flush())

    def _read_text(self, token: int) -> bool:
        """Whether a stop string has ended the reply."""
        trigger = self._form.trigger
        self._held += self._text.push(token)
        before, found, after = self._unread.partition(trigger)
        if found and (self._after_text or not before.strip()):
            self._calling, self._unread = True, after
            if self._after_text:
                self.pieces.append((self._held + self._text.flush()).rstrip())
            if self._free:
                # The token that completed the trigger was chosen freely. Whatever of its rest does not fit is dropped.
                self._decoder.reset()
                rest = self._tokens.greedy_tokenize(after)
                self._unread = self._tokens.decode_str(rest[: self._constraint.take(rest)])
            return False
        if self._after_text:
            self._unread = self._unread[-len(trigger) :]
        elif trigger.startswith(self._unread.lstrip()):
            return self._text.stopped and not self._unread.strip()
        if certain := self._held.rstrip():
            self.pieces.append(certain)
            self._held = self._held[len(certain) :]
        return self._text.stopped

    def _read_name(self) -> bool:
        if not self._unread.startswith(self._lead):
            return False
        name, found, after = self._unread[len(self._lead) :].partition(self._form.middle)
        if found:
            self.calls.append(ToolCall(name))
            self._unread, self._lead, self._in_arguments = after, self._form.between or "", True
        return bool(found)

    def _read_arguments(self) -> bool:
        """The grammar has made them a JSON object, so it is enough to find where that ends."""
        length = 0
        while self._in_arguments and length < len(self._unread):
            character = self._unread[length]
            length += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self._in_arguments = self._depth > 0
        self.calls[-1].pieces.append(self._unread[:length])
        self._unread = self._unread[length:]
        return not self._in_arguments

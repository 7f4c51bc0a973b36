"""A request's choices as OpenAI's documents. A whole reply and a stream's chunks come from the same reading."""

import secrets
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from nspeed.serve.logprobs import Scored, Spelling, characters, chat_logprobs, completion_logprobs, prompt_offsets
from nspeed.serve.preprocess import Choice
from nspeed.serve.protocol import Body, CompletionBody

Document = dict[str, Any]


class _Cursor:
    """How much of a choice has been sent. The scheduler's thread only appends, so reading needs no lock."""

    def __init__(self, choice: Choice, spell: Spelling) -> None:
        self.choice, self._spell = choice, spell
        self.started = self.finished = False
        self._pieces = self._scored = 0
        self._call_pieces: list[int] = []
        self._offset = len(choice.prompt_text)

    def completion(self, echo: bool) -> Document:
        choice, first = self.choice, not self.started
        reason, text, scored = self._read()
        text = choice.prompt_text + text if echo and first else text
        part: Document = {"text": text, "logprobs": None, "finish_reason": reason}
        if scored is not None:
            offsets = prompt_offsets(choice.prompt_text, choice.prompt, self._spell) if echo and first else []
            lengths = (characters(self._spell(one.token)) for one in scored[len(offsets) :])
            *more, self._offset = accumulate(lengths, initial=self._offset)
            part["logprobs"] = completion_logprobs(scored, offsets + more, self._spell)
        return part

    def chat(self, key: str) -> Document:
        first = not self.started
        reason, text, scored = self._read()
        message: Document = {"role": "assistant", "content": text} if first else {"content": text} if text else {}
        if calls := list(self._calls(indexed=key == "delta")):
            message |= {"tool_calls": calls, "content": text or None}
        if reason == "stop" and self._call_pieces:
            reason = "tool_calls"
        # A chat leaves a final EOS out. A completion lists it, since scorers take its last entry to be a new token.
        eos_ids = self.choice.job.output.options.eos_token_id
        logprobs = (
            None if scored is None else chat_logprobs([one for one in scored if one.token not in eos_ids], self._spell)
        )
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _read(self) -> tuple[str | None, str, list[Scored] | None]:
        choice, result = self.choice, self.choice.job.result
        self.started, self.finished = True, result is not None
        if result and choice.tool_parser:
            choice.tool_parser.finish()
        pieces = (choice.tool_parser or choice.job.output).pieces[self._pieces :]
        self._pieces += len(pieces)
        scored = None if choice.scored is None else choice.scored[self._scored :]
        self._scored += len(scored or ())
        reason = None if result is None else "length" if result.finish_reason in ("length", "context") else "stop"
        return reason, "".join(pieces), scored

    def _calls(self, indexed: bool) -> Iterator[Document]:
        for index, call in enumerate(self.choice.tool_parser.calls[:] if self.choice.tool_parser else []):
            delta: Document = {"index": index} if indexed else {}
            if new := index == len(self._call_pieces):
                self._call_pieces.append(0)
                delta |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            pieces = call.pieces[self._call_pieces[index] :]
            self._call_pieces[index] += len(pieces)
            if (arguments := "".join(pieces)) or new:
                yield delta | {"function": ({"name": call.name} if new else {}) | {"arguments": arguments}}


class Reply:
    def __init__(self, body: Body, choices: list[Choice], model_name: str, spell: Spelling) -> None:
        self._body, self._choices = body, choices
        self._cursors = [_Cursor(choice, spell) for choice in choices]
        chat = not isinstance(body, CompletionBody)
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * body.stream}" if chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Document:
        """Once every choice has its result."""
        parts = [self._part(index) for index in range(len(self._cursors))]
        return self._head | {"choices": parts, "usage": self._usage()}

    def chunks(self) -> Iterator[Document]:
        """What is new since the last call, and the usage once all is sent."""
        counted = self._body.stream_options.include_usage
        for index, cursor in enumerate(self._cursors):
            if cursor.finished or not _prompt_is_read(cursor.choice):
                continue
            part = self._part(index)
            if part.get("text") or part.get("delta") or any((part["logprobs"] or {}).values()) or cursor.finished:
                yield self._head | {"choices": [part]} | ({"usage": None} if counted else {})
        if counted and self.finished:
            yield self._head | {"choices": [], "usage": self._usage()}

    @property
    def finished(self) -> bool:
        return all(cursor.finished for cursor in self._cursors)

    def _part(self, index: int) -> Document:
        cursor, body = self._cursors[index], self._body
        if isinstance(body, CompletionBody):
            return {"index": index} | cursor.completion(body.echo)
        return {"index": index} | cursor.chat("delta" if body.stream else "message")

    def _usage(self) -> Document:
        """A prompt counts once, however many choices it has."""
        firsts = self._choices[:: self._body.n]
        prompt = sum(len(choice.prompt) for choice in firsts)
        cached = sum(choice.job.result.timings.reused_tokens for choice in firsts if choice.job.result)
        completion = sum(len(choice.job.output.tokens) for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _prompt_is_read(choice: Choice) -> bool:
    if choice.job.result is None and choice.scored is not None and choice.job.output.options.prompt_logprobs:
        return len(choice.scored) > len(choice.prompt)
    return choice.job.result is not None or bool(choice.job.output.tokens)

"""`ns-run -i`: a conversation. Each turn sends all of it, and the model reuses the part that it has cached."""

import os
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from nspeed.cli.common import note
from nspeed.cli.run.output import ReplyPrinter, note_limits
from nspeed.cli.run.prompts import Message, piped_lines
from nspeed.errors import InputError
from nspeed.media.images import read_image
from nspeed.runtime.chat.events import Event, assistant_message, joined
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import split_media
from nspeed.runtime.results import Result
from nspeed.utils.platform.shell import can_edit_lines, is_terminal

HELP = "Ctrl-C stops a reply. Esc then Enter adds a line. /clear forgets the conversation, and /exit or Ctrl-D ends it."
_IMAGE_HELP = " /image PATH_OR_URL adds an image to the next message."


class Conversation:
    def __init__(self, model: Model, system_messages: Sequence[Message], options: Mapping[str, Any]) -> None:
        self._model = model
        self._system_messages = list(system_messages)
        self._options = options
        self._turns: list[Message] = []  # All but the system messages.
        self.images: list[Any] = []  # For the next message.

    def clear(self) -> None:
        self._turns, self.images = [], []

    def attach(self, source: str) -> None:
        self._model.media.require("image")
        # A terminal puts quotes around a file that is dropped on it.
        if not (source := source.strip().strip("'\"")):
            raise InputError("/image needs a path or a URL after it.")
        self.images.append(read_image(os.path.expanduser(source)))  # noqa: PTH111 (Path would spoil a URL.)

    def reply(self, text: str, show: Callable[[Event], None]) -> Result | None:
        """A reply that is interrupted is kept as far as it was written. With none, the message is forgotten too.

        After a reply with calls, the next messages are their results. The model goes on once it has them all.
        """
        parts, self.images = [{"type": "image", "image": image} for image in self.images], []
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        if waiting := self.unanswered_calls():
            question |= {"role": "tool", "tool_call_id": waiting[0]["id"]}
            if len(waiting) > 1:
                self._turns.append(question)
                return None
        turns = self._recent_turns(question)
        events: list[Event] = []
        with self._model.stream([*self._system_messages, *turns, question], **self._options) as stream:
            try:
                for event in stream.events():
                    events.append(event)
                    show(event)
            finally:
                if stream.result:
                    self._turns = [*turns, question, stream.result.message]
                elif text := joined(events, "text"):
                    self._turns = [*turns, question, assistant_message(text, joined(events, "reasoning"), [])]
        assert stream.result is not None
        return stream.result

    def unanswered_calls(self) -> list[dict[str, Any]]:
        for results, message in enumerate(reversed(self._turns)):
            if message["role"] != "tool":
                return list(message.get("tool_calls", [])[results:])
        return []

    def _recent_turns(self, question: Message) -> list[Message]:
        """As many of the last turns as leave room for a reply."""
        context = min(self._model.context_length, self._options.get("max_length", sys.maxsize))
        options, (given,) = split_media(self._options, None)
        generator = self._model.generator
        call = generator.prepare(options)

        def length(turns: list[Message]) -> int:
            return len(generator.chat(call, [*self._system_messages, *turns, question], media=given).ids)

        limit = call.options.max_new_tokens
        if length(self._turns) <= context - (context // 4 if limit < 0 else min(limit, context // 4)):
            return self._turns
        # A turn begins with the user's message, and the one that a result belongs to has to stay.
        starts = [index for index, one in enumerate([*self._turns, question]) if one["role"] == "user"]
        if (alone := length(self._turns[starts[-1] :])) > context:
            raise InputError(
                f"That message takes {alone} tokens in the chat template, and the context holds {context}. Shorten it."
            )
        # What is left has to be read anew. Freeing half of the context makes that rare.
        dropped = bisect_left(starts[:-1], True, key=lambda start: length(self._turns[start:]) <= context // 2)
        if dropped:
            note(f"The context is nearly full, so the model forgets the oldest turns: {dropped} of {len(starts) - 1}.")
        return self._turns[starts[dropped] :]


def converse(
    model: Model,
    first: Sequence[str],
    system_messages: Sequence[Message],
    options: Mapping[str, Any],
    out: TextIO,
    images: Sequence[Any] = (),
    encoding: str | None = None,
) -> Iterator[Result]:
    """Answer the `first` messages and then those on stdin, and give each reply that runs to its end."""
    if model.tokenizer.chat_template is None and "chat_template" not in options:
        raise InputError(
            "This model has no chat template, which -i needs. If it is a chat model, as Ollama's files often are, "
            "take the original's with --tokenizer HUB_ID. Otherwise use -p."
        )
    typing = is_terminal(sys.stdin)
    conversation = Conversation(model, system_messages, options)
    conversation.images += images
    hints = HELP + _IMAGE_HELP * ("image" in model.media.settings)
    for text in _messages(first, hints if typing else None, encoding):
        try:
            if text.strip() in ("/exit", "/quit", "/bye"):
                return
            if text.strip() == "/clear":
                conversation.clear()
                note("The conversation is forgotten.")
            elif text.strip() in ("/help", "/?"):
                note(hints)
            elif text.split()[:1] == ["/image"]:
                conversation.attach(text.strip().removeprefix("/image"))
            elif text.strip():
                if result := conversation.reply(text, show := ReplyPrinter(out)):
                    show.end(result)
                    print(file=out, flush=True)
                    note_limits(Counter([result.finish_reason]), model.context_length)
                    yield result
                    print(file=out, flush=True)
                if waiting := conversation.unanswered_calls():
                    note(f"Your next message is the result of {waiting[0]['function']['name']}.")
        except KeyboardInterrupt:
            if not typing:
                raise
            print("\n", file=out, flush=True)
        except InputError as error:
            if not typing:
                raise
            note(f"Error: {error}")


def _messages(first: Sequence[str], hints: str | None, encoding: str | None) -> Iterator[str]:
    yield from first
    if not hints:
        yield from piped_lines(encoding)
    else:
        note(hints)
        yield from _typed() if can_edit_lines() else _typed_plainly()


def _typed_plainly() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input()
        except KeyboardInterrupt:
            note("\n/exit ends the conversation.")
        except EOFError:
            return


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # The prompt is drawn on stderr, so that stdout holds only the replies.
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("/exit or Ctrl-D ends the conversation.")
        except EOFError:
            return

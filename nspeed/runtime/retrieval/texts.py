"""The tokens of a text, or of a query and a document, as sentence-transformers makes and cuts them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from nspeed.errors import InputError, TooLongError
from nspeed.formats.retrieval import RetrievalSettings
from nspeed.runtime.tokenizer.tokenizer import Frame, Tokenizer
from nspeed.utils.validation import token_list

# Usual texts have 3 or 4 characters in a token, so one that fits is seldom encoded twice.
_CHARACTERS_PER_TOKEN = 16
_LEAST_PART = 1 << 14


class Encoded(NamedTuple):
    ids: list[int]
    token_types: list[int] | None = None
    pool_start: int = 0  # The tokens before this one are a prompt that is not pooled.


class TextEncoder:
    """Safe to call from several threads. Its errors leave it to the caller to say which text is meant."""

    def __init__(self, tokenizer: Tokenizer, settings: RetrievalSettings, most_tokens: int, known_tokens: int) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._most_tokens, self._known_tokens = most_tokens, known_tokens

    @cached_property
    def _text_frame(self) -> Frame:
        return self._tokenizer.frame(pair=False)

    @cached_property
    def _pair_frame(self) -> Frame:
        return self._tokenizer.frame(pair=True)

    def pool_start(self, prompt: str) -> int:
        if self._settings.include_prompt or not prompt:
            return 0
        ids = self._tokenizer.encode(prompt)
        return len(ids) - bool(ids and self._tokenizer.special_text(ids[-1]))

    def text(self, text: object, prompt: str, pool_start: int, truncate: bool) -> Encoded:
        """`text` may also be token ids, which run as they are."""
        if isinstance(text, str):
            return self._checked(self._framed(self._text_frame, [self.words(prompt + text)], truncate).ids, pool_start)
        if isinstance(text, bytes | Mapping) or not isinstance(text, Iterable):
            raise InputError(f"It must be a string or a list of token ids, not {type(text).__name__}.")
        ids = token_list(text, self._known_tokens)
        if len(ids) > self._most_tokens:
            if not truncate:
                raise self._too_long(len(ids))
            end = [token for token, _ in takewhile(lambda one: one[0] is not None, reversed(self._text_frame))][::-1]
            kept = ids[len(ids) - len(end) :] if ids[len(ids) - len(end) :] == end else []
            ids = (ids[: max(0, self._most_tokens - len(kept))] + kept)[: self._most_tokens]
        return self._checked(ids)

    def words(self, text: str) -> list[int]:
        """The ids without special tokens. Of a huge text, they are only a start that is more than twice too long."""
        length = max(_LEAST_PART, _CHARACTERS_PER_TOKEN * self._most_tokens)
        # What follows can change only the last few tokens of a part.
        while length < len(text):
            if len(ids := self._tokenizer.encode(text[:length], False)) > self._far_too_many:
                return ids
            length *= 4
        return self._tokenizer.encode(text, False)

    @property
    def _far_too_many(self) -> int:
        return max(2 * self._most_tokens, _LEAST_PART // _CHARACTERS_PER_TOKEN)

    def pair(self, query: list[int], document: str, truncate: bool) -> Encoded:
        """For a cross-encoder. `query` has the `words` of the prompt and the query."""
        ids, token_types, _ = self._framed(self._pair_frame, [query, self.words(document)], truncate)
        return self._checked(ids)._replace(token_types=token_types)

    def question(self, prompt: str, query: str, document: str, truncate: bool) -> Encoded:
        """For a language model, which is asked about the pair. Only the document is ever cut."""
        ids = self._in_template(prompt, query, document)
        if len(ids) > self._most_tokens:
            bare = self._in_template(prompt, query, "")
            if len(bare) >= self._most_tokens:
                raise TooLongError(
                    f"The query and the model's template take all of its {self._most_tokens:,} tokens. "
                    "Shorten the query."
                )
            if not truncate:
                raise self._too_long(len(ids))
            # With two different documents, the ids agree at their end as far as they are the template's.
            ends = zip(*(reversed(self._in_template(prompt, query, one)) for one in "a1"), strict=False)
            end = len(list(takewhile(lambda pair: pair[0] == pair[1], ends)))
            ids = ids[: self._most_tokens - end] + ids[len(ids) - end :]
        return self._checked(ids)

    def _in_template(self, prompt: str, query: str, document: str) -> list[int]:
        def render(messages: Sequence[Mapping[str, str]], _: object) -> str:
            return "".join(text for text, _ in self._settings.framed(prompt, *(one["content"] for one in messages)))

        messages = [{"role": "user", "content": text} for text in (query, document)]
        return self._tokenizer.encode_template(render, messages, self._settings.template or "")

    def _framed(self, frame: Frame, texts: list[list[int]], truncate: bool) -> Encoded:
        around = len(frame) - len(texts)
        if (count := around + sum(map(len, texts))) > self._most_tokens:
            if not truncate or around >= self._most_tokens:
                raise self._too_long(count)
            texts = _longest_first(texts, self._most_tokens - around)
        ids: list[int] = []
        token_types: list[int] = []
        remaining = iter(texts)
        for token, token_type in frame:
            part = next(remaining) if token is None else [token]
            ids += part
            token_types += [token_type] * len(part)
        return Encoded(ids, token_types)

    def _checked(self, ids: list[int], pool_start: int = 0) -> Encoded:
        if len(ids) <= pool_start:
            raise InputError(f"It has no tokens{' after its prompt' * bool(pool_start)}. Leave it out.")
        return Encoded(token_list(ids, self._known_tokens), None, pool_start)

    def _too_long(self, count: int) -> TooLongError:
        found = f"over {self._far_too_many:,}" if count > self._far_too_many else f"{count:,}"
        return TooLongError(
            f"It has {found} tokens, and the model's maximum context length is {self._most_tokens:,}. "
            "Split it, or set truncate to cut it off."
        )


def _longest_first(texts: list[list[int]], room: int) -> list[list[int]]:
    """Cut one or two texts to `room` tokens in all. The shorter of two keeps up to half."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return [first[:kept], second[: room - kept]]

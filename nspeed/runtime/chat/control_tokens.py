"""Keeps the text of a chat's messages from becoming control tokens, such as those that open and close a turn.

The chat is rendered once more with a mark inside whatever could spell such a token. The tokens that are whole in that
rendering are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

# Digits pass unchanged through all that templates do to text, such as `tojson`, `trim` and `upper`.
_MARK = str(10**11 + secrets.randbelow(9 * 10**11))
# The opening brackets, and the small and full-width forms that a tokenizer may normalise to them.
_BRACKETS = "<[\ufe64\uff1c\uff3b"
# Some tokenizers do not flag their turn markers as special. DeepSeek's have full-width bars.
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# The app or the model wrote these messages, so they may keep tags that templates look for, such as <think>.
_TRUSTED_ROLES = ("system", "developer", "assistant")


class _Span(NamedTuple):
    id: int
    start: int
    end: int


class ControlTokens:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        sentencepiece_encode: Callable[[str, Container[int]], list[int]] | None,
        templates: str,
    ) -> None:
        self._backend, self._sentencepiece_encode = backend, sentencepiece_encode
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        added = {token_id: token for token_id, token in self._added.items() if token.content}
        if backend.encode_special_tokens:  # Then no text yields a special token.
            added = {token_id: token for token_id, token in added.items() if not token.special}
        turn_markers = {i for i, token in added.items() if token.special or _BARRED.fullmatch(token.content)}
        written = set(_TAG.findall(templates))
        self._ids = frozenset(turn_markers | {i for i, token in added.items() if token.content in written})
        self._turn_markers = tuple(added[i].content for i in turn_markers)
        self._spellings = tuple(added[i].content for i in self._ids)
        self._starts = "".join(sorted({*_BRACKETS, *(text[0] for text in self._spellings)}))

    def marked(self, item: Any, placeholders: Collection[str] = ()) -> Any:
        """A message or a tool's definition with the marks. `placeholders`, as of images, are left whole."""
        is_trusted = isinstance(item, Mapping) and item.get("role") in _TRUSTED_ROLES
        tokens = self._turn_markers if is_trusted else self._spellings
        places = re.compile("|".join([*map(re.escape, placeholders), f"([{re.escape(self._starts)}])"]))

        def mark(found: re.Match[str]) -> str:
            # In untrusted text any bracket counts, since a template may join or cut text so that it spells a token.
            is_start = found[1] and (
                (not is_trusted and found[1] in _BRACKETS) or found.string.startswith(tokens, found.start())
            )
            return found[0] + _MARK if is_start else found[0]

        def visit(value: Any) -> Any:
            if isinstance(value, str):
                return places.sub(mark, value)
            if isinstance(value, Mapping):
                return {visit(key): visit(inner) for key, inner in value.items()}
            return [visit(inner) for inner in value] if isinstance(value, list | tuple) else value

        return visit(item)

    def others_spell(self, messages: Iterable[Mapping[str, Any]], placeholders: Collection[str]) -> bool:
        """Whether a user's or a tool's message spells a control token."""
        text = "".join(str(one.get("content")) for one in messages if one.get("role") not in _TRUSTED_ROLES)
        return any(token in text for token in self._spellings if token not in placeholders)

    def keep_only_templates(
        self, ids: list[int], marked_text: str, around: tuple[list[int], list[int]], spelled: bool
    ) -> list[int]:
        """The chat's `ids` if all their control tokens are the template's, or else ids with the others as text.

        `around` has the ids, such as BOS, that the tokenizer put before and after the text. If `others_spell` a control
        token, finding the same tokens proves nothing: a template may leave its own out for the message's.
        """
        before, after = around
        spans = self._find(marked_text)
        own = [span.id for span in spans]
        if not spelled and own == [i for i in ids[len(before) : len(ids) - len(after)] if i in self._ids]:
            return ids
        starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), None]
        texts = [marked_text[start:end].replace(_MARK, "") for start, end in zip(starts, ends, strict=True)]
        return [*before, *self._encode_between(texts, own), *after]

    def _find(self, text: str) -> list[_Span]:
        """Where `text` spells control tokens. A span leaves out the spaces that its token swallows."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        spans = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._ids and (at := text.find(content := self._added[token_id].content, start, end)) >= 0:
                spans.append(_Span(token_id, at, at + len(content)))
        return spans

    def _encode_between(self, texts: Sequence[str], tokens: Sequence[int]) -> list[int]:
        """The ids of `texts` with one of `tokens` between each two. No text yields a control token."""
        if self._sentencepiece_encode:
            encoded = [self._sentencepiece_encode(text, self._ids) for text in texts]
        else:
            encoded = self._encode_apart(texts, tokens)
        ids: list[int] = []
        for text, found, token in zip(texts, encoded, [*tokens, None], strict=True):
            for one in found:
                # A Unigram or SentencePiece model has control tokens among its own pieces too.
                is_spelled = one in self._ids and self._added[one].content in text
                ids += self._letters(self._added[one].content) if is_spelled else [one]
            ids += [] if token is None else [token]
        return ids

    def _encode_apart(self, texts: Sequence[str], tokens: Sequence[int]) -> list[list[int]]:
        """The ids of each text. They depend on the control tokens around it, so a twin of the tokenizer encodes the
        whole chat. In the twin, control tokens have a random suffix, which no text can spell.
        """
        suffix = secrets.token_hex(8)
        twin = tokenizers.Tokenizer(self._backend.model)  # It shares the vocabulary.
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        twin.encode_special_tokens = self._backend.encode_special_tokens
        names = {i: token.content + suffix * (i in self._ids) for i, token in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        twin.add_tokens(
            [
                tokenizers.AddedToken(names[i], **{flag: getattr(token, flag) for flag in flags})
                for i, token in self._added.items()
            ]
        )
        original = {twin.token_to_id(name): i for i, name in names.items()}
        whole = texts[0] + "".join(names[token] + text for token, text in zip(tokens, texts[1:], strict=True))
        encoded: list[list[int]] = [[]]
        (encoding,) = twin.encode_batch([whole], add_special_tokens=False)
        for one, piece in zip(encoding.ids, encoding.tokens, strict=True):
            if suffix in piece:
                encoded.append([])
            else:  # The twin numbers the added tokens anew.
                encoded[-1].append(one if twin.model.token_to_id(piece) == one else original.get(one, one))
        return encoded

    def _letters(self, text: str) -> list[int]:
        return [token.id for letter in text for token in self._backend.model.tokenize(letter)]

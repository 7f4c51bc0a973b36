"""Keeps the text of a chat's messages from becoming control tokens, such as those that open and close a turn.

The chat is rendered once more with a mark inside whatever could spell such a token. The tokens that are whole in that
rendering are the template's own.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from nspeed.runtime.tokenizer.vocabulary import Vocabulary

# Digits pass unchanged through all that templates do to text, such as `tojson`, `trim` and `upper`.
_MARK = str(10**11 + secrets.randbelow(9 * 10**11))
# With those that a tokenizer may normalise to them.
_BRACKETS = "<[\ufe64\uff1c\uff3b"
# Some tokenizers do not flag their turn markers as special. DeepSeek's have full-width bars.
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# An app writes these, or the model did. They keep tags such as <think> and <tool_call>, which templates look for.
_OWN_ROLES = ("system", "developer", "assistant")


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary, templates: str) -> None:
        self._vocabulary = vocabulary
        added = {token_id: token for token_id, token in vocabulary.added_tokens.items() if token.content}
        if vocabulary.splits_special_tokens:
            added = {token_id: token for token_id, token in added.items() if not token.special}
        turn_markers = {i for i, token in added.items() if token.special or _BARRED.fullmatch(token.content)}
        written = set(_TAG.findall(templates))
        self.ids = frozenset(turn_markers | {i for i, token in added.items() if token.content in written})
        self._in_own_text = tuple(added[i].content for i in turn_markers)
        self._in_any_text = tuple(added[i].content for i in self.ids)
        self._starts = "".join(sorted({*_BRACKETS, *(text[0] for text in self._in_any_text)}))

    def marked(self, item: Any, placeholders: Collection[str] = ()) -> Any:
        """A message or a tool's definition with the marks. `placeholders`, as of images, are left whole."""
        is_own = not isinstance(item, Mapping) or item.get("role", "system") in _OWN_ROLES
        tokens = self._in_own_text if is_own else self._in_any_text
        places = re.compile("|".join([*map(re.escape, placeholders), f"([{re.escape(self._starts)}])"]))

        def mark(found: re.Match[str]) -> str:
            # Any bracket counts in others' text, since a template may join the pieces of a token, or cut between them.
            is_start = found[1] and (
                (not is_own and found[1] in _BRACKETS) or found.string.startswith(tokens, found.start())
            )
            return found[0] + _MARK if is_start else found[0]

        def walk(value: Any) -> Any:
            if isinstance(value, str):
                return places.sub(mark, value)
            if isinstance(value, Mapping):
                return {walk(key): walk(inner) for key, inner in value.items()}
            return [walk(inner) for inner in value] if isinstance(value, list | tuple) else value

        return walk(item)

    def others_spell(self, messages: Iterable[Mapping[str, Any]], placeholders: Collection[str]) -> bool:
        """Whether a user's or a tool's message spells a control token."""
        text = "".join(str(one.get("content")) for one in messages if one.get("role") not in _OWN_ROLES)
        return any(token in text for token in self._in_any_text if token not in placeholders)

    def only_templates(self, ids: list[int], marked_text: str, add_special_tokens: bool, spelled: bool) -> list[int]:
        """The chat's `ids` if all their control tokens are the template's, or else ids with the others as text.

        If `others_spell` one, the same tokens prove nothing: a template may leave its own out for the message's.
        """
        before, after = self._vocabulary.frame if add_special_tokens else ([], [])
        own = [found for found in self._vocabulary.find_added(marked_text) if found.id in self.ids]
        present = [i for i in ids[len(before) : len(ids) - len(after)] if i in self.ids]
        if not spelled and [found.id for found in own] == present:
            return ids
        starts, ends = [0, *(found.end for found in own)], [*(found.start for found in own), None]
        texts = [marked_text[start:end].replace(_MARK, "") for start, end in zip(starts, ends, strict=True)]
        return [*before, *self._vocabulary.encode_between(texts, [found.id for found in own], self.ids), *after]

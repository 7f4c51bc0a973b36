"""Refuses a tokenizer.json that would crash the tokenizers library or exhaust the memory, before the library sees it.

Its size is capped, and the library checks the rest. Only a few small parts can do harm at any size, and only those are
parsed here, because parsing the whole document twice would slow every start.
"""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from nspeed.errors import ModelFileError

MOST_CHARACTERS = 1 << 26
MOST_VALUES = 1 << 22
MOST_IDS = 1 << 22
MOST_EOS_IDS = 1024  # Beam search ranks that many candidates for each beam.
# The library frees a Unigram model's trie by recursion, and overflows the stack if a token is long enough.
LONGEST_TOKEN = 4096
MOST_TRIE_CHARACTERS = 1 << 22  # Of all added tokens, and of all pieces of a Unigram model.
MOST_STAGES = 1024
MOST_PATTERN_CHARACTERS = 1 << 16
MOST_GROWTH = 256
MOST_TOKENS_AROUND = 64

_BEFORE_VALUE = re.compile(r'"\s*:\s*(?=[\[{])')
_ESCAPED_LETTER = re.compile(r"\\u00[5-7]")
# These types of stage lengthen a text only by their `content` or `prepend`. Any other stage is taken to double it.
_PLAIN_TYPES = (
    "Sequence",
    "Replace",
    "Prepend",
    "Split",
    "Digits",
    "Punctuation",
    "Strip",
    "StripAccents",
    "Fuse",
    "ByteFallback",
)
_LENGTHENING_FIELDS = {"suffix", "cleanup", "replacement", "clean_text"}
_USUAL_EXPANSION = 16  # Unicode's own rules make up to 18 characters of one.


def check_limit(found: float, most: int, what: str) -> None:
    if found > most:
        raise ModelFileError(f"The model's tokenizer is past the limit of {most:,} {what}. Use another model file.")


def checked_document(text: str) -> str:
    """The text to give to the library. JSON that is not laid out as a tokenizer may raise any error."""
    check_limit(len(text), MOST_CHARACTERS, "characters of JSON")
    if len(text) > MOST_VALUES // 2:  # An object takes several times the memory of another value.
        check_limit(text.count(",") + text.count("[") + 4 * text.count("{"), MOST_VALUES, "JSON values")
    if _ESCAPED_LETTER.search(text):  # It could hide a part's name.
        text = json.dumps(json.loads(text), ensure_ascii=False)
    added = [token["content"] for token in _part(text, "added_tokens") or ()]
    unigram_pieces = [piece for piece, _ in _part(text, "vocab", opening="[") or ()]
    for tokens in (added, unigram_pieces):
        check_limit(max(map(len, tokens), default=0), LONGEST_TOKEN, "characters in a token")
        check_limit(sum(map(len, tokens)), MOST_TRIE_CHARACTERS, "characters in all its added tokens or pieces")
    check_limit(_longest_list(_part(text, "post_processor")), MOST_TOKENS_AROUND, "tokens around a text")
    # The library runs the normalizer on the added tokens while it loads, so this cannot wait until afterwards.
    check_stages([*_stages(_part(text, "normalizer")), *_stages(_part(text, "pre_tokenizer"))])
    check_stages(list(_stages(_part(text, "decoder"))))
    return text


def _part(text: str, name: str, opening: str = "[{") -> Any:
    """The list or object of this name, or None. A token of that name has a number instead."""
    starts, at = [], -1
    while (at := text.find(name, at + 1)) >= 0:  # A regular expression takes twice as long over the vocabulary.
        if (found := _BEFORE_VALUE.match(text, at + len(name))) and text[found.end()] in opening:
            starts.append(found.end())
    if len(starts) > 1:
        raise ValueError(f"it has {name} twice")
    return json.JSONDecoder().raw_decode(text, starts[0])[0] if starts else None


def _longest_list(value: object) -> int:
    if isinstance(value, dict):
        return max(map(_longest_list, value.values()), default=0)
    return max([len(value), *map(_longest_list, value)]) if isinstance(value, list) else 0


def _stages(stage: Any) -> Iterator[dict[str, Any]]:
    """The library also knows a stage by its fields alone, so those count here, whatever its type."""
    if stage is not None:
        if not isinstance(stage, dict):
            raise ValueError("one of its steps is not an object")
        yield stage
        for name in ("normalizers", "pretokenizers", "decoders"):
            for inner in stage.get(name, ()):
                yield from _stages(inner)


def check_stages(stages: list[dict[str, Any]]) -> None:
    """Stages that each lengthen a text can together make gigabytes of one letter."""
    check_limit(len(stages), MOST_STAGES, "steps")
    patterns = (pattern for stage in stages for pattern in stage.get("pattern", {}).values())
    check_limit(sum(map(len, patterns)), MOST_PATTERN_CHARACTERS, "characters of patterns")
    # Any text may have grown by the factor `everywhere`, and a character that a replacement writes by its `own`.
    everywhere, own = 1.0, dict[str, float]()
    for stage in stages:
        if (old := stage.get("pattern", {}).get("String")) and "content" in stage:
            new = stage["content"]
            growth = len(new) / sum(1 / own.get(character, 1) for character in old)
            own |= {character: max(growth, own.get(character, 1)) for character in set(new)}
        # Characters are told apart only while they are few, or this check would itself take long.
        if (factor := _growth(stage)) > 1 or len(own) > MOST_STAGES:
            everywhere, own = everywhere * factor * max(own.values(), default=1), {}
        check_limit(everywhere * max(own.values(), default=1), MOST_GROWTH, "characters that it may make of one")


def _growth(stage: dict[str, Any]) -> float:
    """The factor by which a stage may lengthen a text, leaving aside the replacement of a fixed string."""
    factor: float = 1 if stage.get("type") in _PLAIN_TYPES and not stage.keys() & _LENGTHENING_FIELDS else 2
    if table := stage.get("precompiled_charsmap"):
        # The table is a trie, followed by the replacement texts, each of which ends with a zero.
        data = base64.b64decode(table + "==")
        texts = data[4 + int.from_bytes(data[:4], "little") :].decode(errors="replace")
        factor *= max(1, max(map(len, texts.split("\0"))) / _USUAL_EXPANSION)
    if "pattern" in stage and not stage["pattern"].get("String"):  # It may match between any two characters.
        factor *= 1 + len(stage.get("content", ""))
    return factor * (1 + len(stage.get("prepend", "")))

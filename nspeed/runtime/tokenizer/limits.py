"""Refuses a tokenizer.json that would crash the tokenizers library or exhaust the memory, before the library sees it.

Parsing it here as well would slow every start. So only its small parts are parsed, and the vocabulary is scanned.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from nspeed.errors import ModelFileError

MOST_CHARACTERS = 1 << 26
MOST_VALUES = 1 << 22
MOST_IDS = 1 << 22
MOST_ADDED_TOKENS = 1 << 18
# The library frees a Unigram model's trie by recursion, and overflows the stack if a token is long enough.
LONGEST_TOKEN = 4096
MOST_TRIE_CHARACTERS = 1 << 22  # Of all added tokens, and of all pieces of a Unigram model.
MOST_STEPS = 1024
MOST_PATTERN_CHARACTERS = 1 << 16
MOST_GROWTH = 256
MOST_FRAME_TOKENS = 64

_PARTS = ("normalizer", "pre_tokenizer", "decoder", "post_processor", "added_tokens", "vocab")
_BEFORE_VALUE = re.compile(r'"\s*:\s*(?=[\[{])')
_ESCAPED_LETTER = re.compile(r"\\u00[5-7]")
_DELIMITER = re.compile(r'"(?<!\\")')
# These lengthen a text only by their `content` or `prepend`. Any other step is taken to double it.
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


def check_document(text: str) -> None:
    """JSON that is malformed, or is not laid out as a tokenizer, may raise any error."""
    check_limit(len(text), MOST_CHARACTERS, "characters of JSON")
    if len(text) > MOST_VALUES // 2:  # An object takes several times the memory of another value.
        check_limit(text.count(",") + text.count("[") + 4 * text.count("{"), MOST_VALUES, "JSON values")
    if _ESCAPED_LETTER.search(text):  # It could hide a part's name.
        text = json.dumps(json.loads(text, object_pairs_hook=_without_repeats), ensure_ascii=False)
    parts: dict[str, Any] = {}
    scanned = 0
    for start, name in sorted((at, part) for part in _PARTS for at in _values_of(part, text)):
        if start < scanned:
            continue
        if name in parts:
            raise ValueError(f"it has {name} twice")
        if name == "vocab" and text[start] == "{":
            parts[name] = []
        else:
            _check_strings(text, scanned, start)
            parts[name], scanned = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, start)
    _check_strings(text, scanned, len(text))

    added = parts.get("added_tokens", [])
    check_limit(len(added), MOST_ADDED_TOKENS, "added tokens")
    for tokens in ([token["content"] for token in added], [piece for piece, _ in parts.get("vocab", [])]):
        check_limit(max(map(len, tokens), default=0), LONGEST_TOKEN, "characters in a token")
        check_limit(sum(map(len, tokens)), MOST_TRIE_CHARACTERS, "characters in all its added tokens or pieces")
    check_limit(_longest_list(parts.get("post_processor")), MOST_FRAME_TOKENS, "tokens around a text")
    check_limit(len(str(parts.get("post_processor"))), MOST_PATTERN_CHARACTERS, "characters of its post-processor")
    check_steps([*_steps(parts.get("normalizer")), *_steps(parts.get("pre_tokenizer"))])
    check_steps(list(_steps(parts.get("decoder"))))


def _values_of(name: str, text: str) -> Iterator[int]:
    """Where each object or list of this name starts, at any depth. A token of that name has a number instead."""
    at = -1
    while (at := text.find(name, at + 1)) >= 0:  # With its quotes, the search would stop at every token.
        if text[at - 1 : at] == '"' and (found := _BEFORE_VALUE.match(text, at + len(name))):
            yield found.end()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return found


def _check_strings(text: str, start: int, stop: int) -> None:
    """A string of twice the limit covers a whole stretch, so one look at each stretch finds it."""
    stretch = LONGEST_TOKEN + 1
    for at in range(start, stop - stretch, stretch):
        if not _DELIMITER.search(text, at, at + stretch):
            check_limit(stretch, LONGEST_TOKEN, "characters in a token")


def _longest_list(value: object) -> int:
    if isinstance(value, dict):
        return max(map(_longest_list, value.values()), default=0)
    return max([len(value), *map(_longest_list, value)]) if isinstance(value, list) else 0


def _steps(step: Any) -> Iterator[dict[str, Any]]:
    """The library also knows a step by its fields alone, so those count here, whatever its type."""
    if step is not None:
        if not isinstance(step, dict):
            raise ValueError("one of its steps is not an object")
        yield step
        for name in ("normalizers", "pretokenizers", "decoders"):
            for inner in step.get(name, ()):
                yield from _steps(inner)


def check_steps(steps: list[dict[str, Any]]) -> None:
    """Steps that each lengthen a text can together make gigabytes of one letter."""
    check_limit(len(steps), MOST_STEPS, "steps")
    patterns = (pattern for step in steps for pattern in step.get("pattern", {}).values())
    check_limit(sum(map(len, patterns)), MOST_PATTERN_CHARACTERS, "characters of patterns")
    # A character is at least 1 / (everywhere * its own) of one that was given.
    everywhere, own = 1.0, dict[str, float]()
    for step in steps:
        if (old := step.get("pattern", {}).get("String")) and "content" in step:
            new = step["content"]
            growth = len(new) / sum(1 / own.get(character, 1) for character in old)
            own |= {character: max(growth, own.get(character, 1)) for character in set(new)}
        # Characters are told apart only while they are few, or this check would itself take long.
        if (factor := _growth(step)) > 1 or len(own) > MOST_STEPS:
            everywhere, own = everywhere * factor * _most(own.values()), {}
        check_limit(everywhere * _most(own.values()), MOST_GROWTH, "characters that it may make of one")


def _most(factors: Iterable[float]) -> float:
    return max(factors, default=1)


def _growth(step: dict[str, Any]) -> float:
    """By all but the replacement of a fixed text."""
    factor: float = 1 if step.get("type") in _PLAIN_TYPES and not step.keys() & _LENGTHENING_FIELDS else 2
    if table := step.get("precompiled_charsmap"):
        # A trie that points into texts, each of which ends with a zero.
        data = base64.b64decode(table + "==")
        texts = data[4 + int.from_bytes(data[:4], "little") :].decode(errors="replace")
        factor *= max(1, max(map(len, texts.split("\0"))) / _USUAL_EXPANSION)
    if "pattern" in step and not step["pattern"].get("String"):  # It may match between any two characters.
        factor *= 1 + len(step.get("content", ""))
    return factor * (1 + len(step.get("prepend", "")))

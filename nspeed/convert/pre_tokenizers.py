"""Finds llama.cpp's name for the way that a BPE tokenizer splits text into words, from the steps in tokenizer.json."""

from typing import Any

_WORDS = "ByteLevel, splitting as GPT-2 does"
_BYTES = "ByteLevel"
_EACH_DIGIT = "Digits, each alone"
_DIGITS = "Digits"
_PUNCTUATION = "Punctuation, Contiguous"

_CONTRACTION_OR_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS_OR_SPACE = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# (the steps, whether a word in the vocabulary skips the merges) -> the name. Where llama.cpp has several names for one
# way of splitting, any of them gives the same ids.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((_WORDS,), False): "gpt-2",
    ((_EACH_DIGIT, _WORDS), False): "smollm",
    ((_CONTRACTION_OR_WORD + r"|\p{N}{1,3}|" + _SYMBOLS_OR_SPACE, _BYTES), True): "llama-bpe",
    ((_CONTRACTION_OR_WORD + r"|\p{N}{1,3}|" + _SYMBOLS_OR_SPACE, _BYTES), False): "dbrx",
    ((_CONTRACTION_OR_WORD + r"|\p{N}|" + _SYMBOLS_OR_SPACE, _BYTES), False): "qwen2",
    ((_TEKKEN, _BYTES), True): "tekken",
    ((_PUNCTUATION, _WORDS, _DIGITS, "[0-9][0-9][0-9]"), False): "falcon",
    ((r" ?[^(\s|.,!?…。，、।۔،)]+", _BYTES), False): "bloom",  # noqa: RUF001
}


def pre_tokenizer_name(document: dict[str, Any]) -> str | None:
    """The value of tokenizer.ggml.pre for a tokenizer.json, or None if we know of none that splits text alike."""
    normalizers = [step.get("type") for step in steps(document.get("normalizer"), "normalizers")]
    if normalizers not in ([], ["NFC"]):
        return None
    splits = tuple(_describe(step) for step in steps(document.get("pre_tokenizer"), "pretokenizers"))
    name = _NAMES.get((splits, bool(document["model"].get("ignore_merges"))))
    return "olmo" if name == "gpt-2" and normalizers else name  # GPT-NeoX's tokenizer goes by this name there.


def steps(part: dict[str, Any] | None, list_key: str) -> list[dict[str, Any]]:
    """A part of tokenizer.json as a flat list, however its sequences nest."""
    if part is None:
        return []
    if part.get("type") == "Sequence":
        return [step for item in part[list_key] for step in steps(item, list_key)]
    return [part]


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _WORDS if step.get("use_regex", True) else _BYTES
        case {"type": "Digits", "individual_digits": individual}:
            return _EACH_DIGIT if individual else _DIGITS
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return _PUNCTUATION
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern
    return "unknown"

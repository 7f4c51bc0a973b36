"""llama.cpp's names for the pre-tokenizers of byte-level BPE (tokenizer.ggml.pre), as steps of tokenizer.json."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Step: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class PreTokenizer:
    """What a name in a GGUF file stands for, taken from the family's published tokenizer."""

    names: tuple[str, ...]  # We write the first.
    steps: tuple[Step, ...]
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary skips the merges.
    add_bos: bool = False  # For a file that does not say.


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_BYTES: Step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_WORDS: Step = _BYTES | {"use_regex": True}  # GPT-2's pattern is built in.
_EACH_DIGIT: Step = {"type": "Digits", "individual_digits": True}
_NUMBERS: Step = {"type": "Digits", "individual_digits": False}
_PUNCTUATION: Step = {"type": "Punctuation", "behavior": "Contiguous"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = r"\p{N}{1,3}"


def _by_letters(number: str, marks: str = "") -> tuple[Step, ...]:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    symbols = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return _split(f"{_CONTRACTION}|{_LEAD}{letters}+|{number}|{symbols}|{_SPACES}"), _BYTES


def _by_case(number: str, ending: str = "") -> tuple[Step, ...]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return _split(rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"), _BYTES


# DeepSeek spells out its classes of characters. They are escaped here because normalising this file would alter them.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_SYMBOLS = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_DEEPSEEK_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", rf"\s?[{_DEEPSEEK_SYMBOLS}]+", r"\s+$", _DEEPSEEK_ASIAN)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2"), (_WORDS,)),
    PreTokenizer(("olmo", "mpt"), (_WORDS,), nfc=True),
    PreTokenizer(("smollm", "starcoder", "refact"), (_EACH_DIGIT, _WORDS)),
    PreTokenizer(("command-r",), (_EACH_DIGIT, _WORDS), nfc=True),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3"), _by_letters(_THREE_DIGITS), ignore_merges=True, add_bos=True),
    PreTokenizer(("glm4", "chatglm-bpe"), _by_letters(_THREE_DIGITS), ignore_merges=True),
    PreTokenizer(("dbrx", "smaug-bpe"), _by_letters(_THREE_DIGITS)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), _by_letters(r"\p{N}"), nfc=True),
    PreTokenizer(("stablelm2",), _by_letters(r"\p{N}")),
    PreTokenizer(("qwen35",), _by_letters(r"\p{N}", marks=r"\p{M}"), nfc=True),
    PreTokenizer(("tekken", "pixtral"), _by_case(r"\p{N}"), ignore_merges=True, add_bos=True),
    PreTokenizer(("gpt-4o",), _by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?")),
    PreTokenizer(("falcon",), (_PUNCTUATION, _WORDS, _NUMBERS, _split("[0-9][0-9][0-9]"))),
    PreTokenizer(("bloom",), (_split(r" ?[^(\s|.,!?…。，、।۔،)]+"), _BYTES)),  # noqa: RUF001
    PreTokenizer(("deepseek-llm",), (*map(_split, _DEEPSEEK_LLM), _EACH_DIGIT, _BYTES)),
    PreTokenizer(("deepseek-coder",), (*map(_split, _DEEPSEEK_CODER), _EACH_DIGIT, _BYTES)),
    PreTokenizer(("deepseek-v3",), (*map(_split, _DEEPSEEK_V3), _BYTES)),
)
BY_NAME = {name: entry for entry in _PRE_TOKENIZERS for name in entry.names}


def recognise(document: dict[str, Any]) -> PreTokenizer | None:
    """The entry that splits text as this tokenizer.json does, and of those the one that is otherwise most like it."""
    normalizers = [step.get("type") for step in steps(document.get("normalizer"), "normalizers")]
    if normalizers not in ([], ["NFC"]):
        return None
    splits = [_canonical(step) for step in steps(document.get("pre_tokenizer"), "pretokenizers")]
    ignore_merges = bool(document["model"].get("ignore_merges"))
    return max(
        (entry for entry in _PRE_TOKENIZERS if list(entry.steps) == splits),
        key=lambda entry: (entry.ignore_merges == ignore_merges, entry.nfc == bool(normalizers)),
        default=None,
    )


def steps(part: Step | None, list_key: str) -> list[Step]:
    """A part of tokenizer.json as a flat list, however its sequences nest."""
    if part is None:
        return []
    if part.get("type") == "Sequence":
        return [step for item in part[list_key] for step in steps(item, list_key)]
    return [part]


def _canonical(step: Step) -> Step:
    """The table's spelling of a step that publishers write in several ways."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _WORDS if step.get("use_regex", True) else _BYTES
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior, "invert": invert}:
            # Keeping only the matches is the same as isolating them where the pattern matches all text.
            if behavior == "Isolated" or (behavior == "Removed" and invert and pattern.endswith(r"|\s+")):
                return _split(pattern.replace("\r", r"\r").replace("\n", r"\n"))
    return step

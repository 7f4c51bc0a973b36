"""llama.cpp's names for the pre-tokenizers of BPE (tokenizer.ggml.pre), as steps of tokenizer.json."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Step: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class PreTokenizer:
    """What a name in a GGUF file stands for. Where llama.cpp only approximates the published pattern, it is that."""

    names: str  # With spaces between them.
    steps: tuple[Step, ...]
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary skips the merges.
    add_bos: bool = False  # For a file that does not say.
    always_bos: bool = False  # Also for one that says otherwise, as early files of Gemma 4 do.
    replaced: tuple[tuple[str, str], ...] = ()  # Patterns, and what takes the place of their matches in the text.
    prefix: str = ""  # It goes before the text, ahead of those replacements.
    lowercase: bool = False
    marks_spaces: bool = True  # Unless it is byte-level, a space becomes SentencePiece's mark.

    @property
    def name(self) -> str:
        """The one that we write."""
        return self.names.partition(" ")[0]

    @property
    def is_byte_level(self) -> bool:
        """If not, it merges characters and has tokens for spare bytes, as SentencePiece does."""
        return any(step["type"] == "ByteLevel" for step in self.steps)


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_BYTES: Step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_WORDS: Step = _BYTES | {"use_regex": True}  # GPT-2's pattern is built in.
_EACH_DIGIT: Step = {"type": "Digits", "individual_digits": True}
_NUMBERS: Step = {"type": "Digits", "individual_digits": False}
_PUNCTUATION: Step = {"type": "Punctuation", "behavior": "Contiguous"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SUFFIX = f"{_CONTRACTION}?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_TO_ONE_BREAK = r"\s*[\r\n]|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _splits(*patterns: str) -> tuple[Step, ...]:
    return *map(_split, patterns), _BYTES


def _by_letters(
    number: str, letter: str = r"\p{L}", symbols: str = rf"{_SYMBOLS}[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{number}|{symbols}|{spaces}"


def _cased(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(number: str, ending: str = "") -> str:
    return rf"{_cased(ending)}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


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
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_MARKED_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
)
_DEEPSEEK_V3 = rf"{_MARKED_WORDS}[\r\n]*|{_SPACES}"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_LINES = r"[^\n]+|[\n]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # Groups of three digits, counted from the right.
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_CJK}"
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]")
_HALVING_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_KIMI_WORDS = _cased(_SUFFIX, *(rf"{case[:-1]}&&[^\p{{Han}}]]" for case in (_UPPER, _LOWER)))

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA_3, _QWEN_2 = _by_letters(_THREE_DIGITS), _by_letters(_DIGIT)
_TEKKEN, _GPT_4O = _by_case(_DIGIT), _by_case(_THREE_DIGITS, _SUFFIX)

# Where a tokenizer.json fits several entries equally, the first counts.
_PRE_TOKENIZERS = (
    PreTokenizer(
        "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en jina-v2-code jina-v2-de "
        "jina-v2-es mellum modern-bert roberta-bpe trillion",
        (_WORDS,),
    ),
    PreTokenizer("olmo mpt", (_WORDS,), nfc=True),
    PreTokenizer("smollm starcoder refact codeshell exaone mellum2 minerva-7b", (_EACH_DIGIT, _WORDS)),
    PreTokenizer("command-r", (_EACH_DIGIT, _WORDS), nfc=True),
    PreTokenizer("falcon", (_PUNCTUATION, _WORDS, _NUMBERS, _split("[0-9][0-9][0-9]"))),
    PreTokenizer("chameleon", (*map(_split, _CHAMELEON), _WORDS), add_bos=True),
    # Words are runs of letters.
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0",
        _splits(_LLAMA_3),
        ignore_merges=True,
        add_bos=True,
    ),
    PreTokenizer("glm4 glm5 chatglm-bpe", _splits(_LLAMA_3), ignore_merges=True),
    PreTokenizer("dbrx smaug-bpe", _splits(_LLAMA_3)),
    PreTokenizer("qwen2 deepseek-r1-qwen", _splits(_QWEN_2), nfc=True),
    PreTokenizer("stablelm2 domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open", _splits(_QWEN_2)),
    PreTokenizer("bailingmoe bailingmoe2 llada-moe", _splits(_by_letters(_DIGIT, spaces=_TO_ONE_BREAK))),
    PreTokenizer(
        "qwen35",
        _splits(_by_letters(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
        nfc=True,
    ),
    PreTokenizer("laguna", _splits(_LINES, _QWEN_2)),
    PreTokenizer("ufakzeka", _splits(_QWEN_2.removeprefix(f"{_CONTRACTION}|"))),
    PreTokenizer("seed-coder", _splits(_by_letters(r"\p{N}{1}", symbols=r" ?[^\s\p{L}\p{N}\r\n]+"))),
    PreTokenizer("minicpm5", _splits(_THREE_DIGITS, _by_letters(r"\p{N}+")), ignore_merges=True),
    PreTokenizer("k2-horizon", _splits(_by_letters(_THREE_DIGITS, r"(?:\p{L}|\p{M}|\u200C|\u200D)"))),
    PreTokenizer("jais-2", _splits(_by_letters(_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_HALVING_SPACES}|\s{{1}}"))),
    PreTokenizer(
        "exaone-moe",
        _splits(_by_letters(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)", rf"{_SYMBOLS}[\r\n/]?", _TO_ONE_BREAK)),
    ),
    # A capital after a small letter starts a word.
    PreTokenizer("tekken pixtral", _splits(_TEKKEN), ignore_merges=True, add_bos=True),
    PreTokenizer(
        "nemotron-3.5-embed", _splits(_TEKKEN), ignore_merges=True, add_bos=True, replaced=(("(?<=[\\[<])\u200c", ""),)
    ),
    PreTokenizer("tekken-num3", _splits(_by_case(rf"{_THOUSANDS}|\p{{N}}{{1,2}}")), ignore_merges=True, add_bos=True),
    PreTokenizer("gpt-4o kanana2 llama4 minimax-m2 talkie", _splits(_GPT_4O)),
    PreTokenizer("inkling2 granite-embed-multi-97m", _splits(_GPT_4O), ignore_merges=True),
    PreTokenizer("tiny_aya cohere2moe", _splits(r"\d{1,3}(?=(?:\d{3})*\b)", _GPT_4O)),
    PreTokenizer("youtu", _splits(_YOUTU_SCRIPTS, _by_case(_DIGIT, _SUFFIX)), ignore_merges=True),
    PreTokenizer("flint", _splits(_THREE_DIGITS, _CJK, rf"{_cased(_SUFFIX)}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")),
    PreTokenizer("kimi-k2", _splits(rf"[\p{{Han}}]+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}")),
    # Scripts are split apart first.
    PreTokenizer("deepseek-llm", (*map(_split, _DEEPSEEK_LLM), _EACH_DIGIT, _BYTES)),
    PreTokenizer("deepseek-coder", (*map(_split, _DEEPSEEK_CODER), _EACH_DIGIT, _BYTES)),
    PreTokenizer("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", _splits(_THREE_DIGITS, _CJK, _DEEPSEEK_V3)),
    PreTokenizer("spark2_5", _splits(_THREE_DIGITS, _CJK, rf"{_MARKED_WORDS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT)),
    PreTokenizer(
        "afmoe", (_split(_THOUSANDS) | {"behavior": "MergedWithPrevious"}, *_splits(_AFMOE_SCRIPTS, _DEEPSEEK_V3))
    ),
    # Longer stretches stay whole.
    PreTokenizer("bloom gpt3-finnish poro-chat", _splits(_BLOOM)),
    PreTokenizer("viking", _splits(_BLOOM, _DIGIT)),
    PreTokenizer("superbpe", _splits(r"\p{N}+", r"(?=(\d{3})+(?!\d))")),
    PreTokenizer("zonos3", _splits(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)")),
    PreTokenizer("gemma4 granite-embed-multi-311m", (_split(_LINES),), add_bos=True, always_bos=True),
    PreTokenizer("sarvam-moe domyn-small", (_split(_LINES),)),
    # Every line starts with a space, and every space starts a word.
    PreTokenizer(
        "mmbert",
        (_split("\\n+|\u2581[^\u2581\\n]*"),),
        replaced=(("\\A (?=[\\n \u2581])", ""), ("\\n(?=[^\\n \u2581])", "\n ")),
        prefix=" ",
    ),
    # These do not keep the text's spaces as they are.
    PreTokenizer(
        "soprano",
        (_split(_DIGIT), _split(r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+")),
        replaced=((r"\s+", " "),),
        lowercase=True,
        marks_spaces=False,
    ),
    PreTokenizer("whitespace", ({"type": "WhitespaceSplit"},), marks_spaces=False),
    # llama.cpp's guess, for a tokenizer that the file's converter did not know.
    PreTokenizer("default", _splits(r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]")),
)
BY_NAME = {name: entry for entry in _PRE_TOKENIZERS for name in entry.names.split()}


def recognise(document: dict[str, Any]) -> PreTokenizer | None:
    """The entry that splits text as this tokenizer.json does, and of those the one that is otherwise most like it."""
    normalizers = [step.get("type") for step in steps(document.get("normalizer"), "normalizers")]
    if normalizers not in ([], ["NFC"]):
        return None
    splits = [_canonical(step) for step in steps(document.get("pre_tokenizer"), "pretokenizers")]
    ignore_merges = bool(document["model"].get("ignore_merges"))
    return max(
        (entry for entry in _PRE_TOKENIZERS if entry.is_byte_level and list(entry.steps) == splits),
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

"""GGUF to tokenizer.json: rebuilds the tokenizer of a file that has only llama.cpp's vocabulary."""

import base64
import json
import logging
import re
import string
from collections.abc import Container, Sequence
from operator import methodcaller
from typing import Any, TypeAlias

import numpy as np

from nspeed.convert.tokenizer.encoder_steps import Piece, frame
from nspeed.convert.tokenizer.ggml_vocabulary import (
    OFFER_TOKENIZER,
    SPACE_MARK,
    StoredVocabulary,
    TokenType,
    damaged,
    tokenizer_kind,
)
from nspeed.convert.tokenizer.pre_tokenizers import BY_NAME, PreTokenizer
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_bool, get_int, get_ints, get_str
from nspeed.formats.source import Metadata, MetadataValue
from nspeed.runtime.tokenizer.limits import check_limit

log = logging.getLogger("nspeed")

Document: TypeAlias = dict[str, Any]

_LOWEST_SCORE = -1e9
_MAX_SQUARED_LENGTHS = 1 << 28  # Trying every split of a piece costs the square of its length.
_LONGEST_WORD = 100  # BERT takes a longer one for unknown.
_ENCODERS = ("bert", "modern-bert")
_TOOL_TEMPLATE = f"{keys.CHAT_TEMPLATE}.tool_use"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_from_vocabulary(metadata: Metadata) -> dict[str, MetadataValue]:
    """Rebuild the tokenizer from the tokenizer.ggml.* keys. Lay the result over `metadata`."""
    model = tokenizer_kind(metadata)
    if model in ("", "none", "no_vocab"):
        raise ModelFileError(f"The model file has no tokenizer. {OFFER_TOKENIZER}")
    if model not in BUILDERS:
        raise ModelFileError(
            f"The model file's kind of tokenizer, {model!r:.60}, is unknown to nspeed. {OFFER_TOKENIZER}"
        )
    vocabulary = StoredVocabulary(metadata)
    document = json.dumps(BUILDERS[model](vocabulary), ensure_ascii=False, separators=(",", ":"))
    return {keys.TOKENIZER_JSON: document, **special_token_keys(vocabulary), **chat_keys(vocabulary)}


def special_token_keys(vocabulary: StoredVocabulary) -> dict[str, MetadataValue]:
    found: dict[str, MetadataValue] = {
        keys.SPECIAL_TOKENS: json.dumps(vocabulary.special_tokens(), ensure_ascii=False),
        keys.EOS_IDS: np.array(vocabulary.eos_ids, np.uint32),
    }
    for role, key in (("bos", keys.BOS_ID), ("pad", keys.PAD_ID)):
        if role in vocabulary.roles:
            found[key] = vocabulary.roles[role]
    return found


def chat_keys(vocabulary: StoredVocabulary) -> dict[str, MetadataValue]:
    """The chat template and generation settings that llama.cpp would use for another tool's file."""
    metadata = vocabulary.metadata
    found: dict[str, MetadataValue] = {}
    if template := _chat_template(metadata):
        found |= {keys.CHAT_TEMPLATE: template, keys.CHAT_STARTS_WITH_BOS: vocabulary.adds_bos()}
    suppressed = [one for one in get_ints(metadata, keys.SUPPRESSED_IDS, []) if 0 <= one < len(vocabulary.tokens)]
    if suppressed and keys.GENERATION_CONFIG not in metadata:
        found[keys.GENERATION_CONFIG] = json.dumps({"suppress_tokens": suppressed})
    return found


def _chat_template(metadata: Metadata) -> str:
    """The key may hold only the name of a format that is built into llama.cpp, which must not become the prompt."""
    template = get_str(metadata, keys.CHAT_TEMPLATE, "")
    if template in ("", "chatml"):
        return get_str(metadata, _TOOL_TEMPLATE, "") or (template and CHATML)
    if re.fullmatch(r"[\w.-]{1,60}", template):
        cause = f"The model file only names its chat format, {template}. Convert the checkpoint with ns-convert."
        return f"{{{{ raise_exception('{cause}') }}}}"
    return template


def _pre_tokenizer(name: str) -> PreTokenizer:
    if not name:
        raise ModelFileError(f"The model file does not name its pre-tokenizer, which splits text. {OFFER_TOKENIZER}")
    if name not in BY_NAME:
        raise ModelFileError(f"The model file's pre-tokenizer {name!r:.60} is unknown to nspeed. {OFFER_TOKENIZER}")
    if name == "default":
        log.warning(
            "The model file's pre-tokenizer is 'default', so text is split by llama.cpp's general rule, which may not "
            f"be the model's own. {OFFER_TOKENIZER}"
        )
    return BY_NAME[name]


def _bpe_with_merges(vocabulary: StoredVocabulary) -> Document:
    metadata, pre_tokenizer = vocabulary.metadata, _pre_tokenizer(vocabulary.pre_tokenizer_name())
    merges = vocabulary.texts(keys.MERGES, OFFER_TOKENIZER)
    if not _all_join(merges, vocabulary.ids):
        bad = next(merge for merge in merges if not _all_join([merge], vocabulary.ids))
        raise damaged(f"the merge {bad!r:.60} does not join two of its tokens into a third", OFFER_TOKENIZER)
    normalizers: list[Document] = [{"type": "NFC"}] if get_bool(metadata, keys.NFC, pre_tokenizer.nfc) else []
    if pre_tokenizer.prefix:
        normalizers.append({"type": "Prepend", "prepend": pre_tokenizer.prefix})
    normalizers += [replace_step(old, new, "Regex") for old, new in pre_tokenizer.replaced]
    if pre_tokenizer.lowercase or (pre_tokenizer.name == "whitespace" and get_bool(metadata, keys.LOWERCASE, False)):
        normalizers.append({"type": "Lowercase"})
    steps = pre_tokenizer.steps
    decoder: Document = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    unknown = None if pre_tokenizer.marks_spaces else vocabulary.special_tokens().get("unk_token")
    if not pre_tokenizer.marks_spaces:
        decoder = {"type": "Fuse"}
    elif not pre_tokenizer.is_byte_level:
        scheme = get_str(metadata, keys.PREPEND_SCHEME, "never")
        if scheme not in ("never", "first"):
            raise damaged(f"{keys.PREPEND_SCHEME} is {scheme!r:.60}, not never or first", OFFER_TOKENIZER)
        steps = ({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}, *steps)
        decoder = _sentencepiece_decoder(scheme == "first" or bool(pre_tokenizer.prefix))
    return {
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": post_processor(vocabulary),
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignore_merges,
            "byte_fallback": not pre_tokenizer.is_byte_level,
            "unk_token": unknown if unknown in vocabulary.ids else None,
            "vocab": vocabulary.ids,
            "merges": merges,
        },
    }


def _all_join(merges: list[str], ids: dict[str, int]) -> bool:
    """The tokenizers library would panic on some bad merges. These passes run in C, as there are up to 500,000."""
    return (
        set(map(methodcaller("count", " "), merges)) == {1}
        and all(map(ids.__contains__, " ".join(merges).split(" ")))
        and all(map(ids.__contains__, map(methodcaller("replace", " ", ""), merges)))
    )


def _sentencepiece_bpe(vocabulary: StoredVocabulary) -> Document:
    """As in SentencePiece, each stretch of text between special tokens gets the space in front, if there is one."""
    prefix = get_bool(vocabulary.metadata, keys.ADD_SPACE_PREFIX, True)
    normalizers = [*_squeeze_spaces(vocabulary), replace_step(" ", SPACE_MARK)]
    if prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE_MARK})
    unknown = vocabulary.special_tokens().get("unk_token")
    return {
        "added_tokens": _added_tokens(vocabulary, _rstrip_tokens(vocabulary)),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "post_processor": post_processor(vocabulary),
        "decoder": _sentencepiece_decoder(prefix),
        "model": {
            "type": "BPE",
            "unk_token": unknown if unknown in vocabulary.ids else None,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids,
            "merges": _merges_from_scores(vocabulary),
        },
    }


def _merges_from_scores(vocabulary: StoredVocabulary) -> list[str]:
    """SentencePiece joins whichever neighbours make the best-scored piece, so every split of a piece is a merge."""
    scores = vocabulary.numbers(keys.SCORES, OFFER_TOKENIZER).astype(np.float64)
    lengths = np.fromiter(map(len, vocabulary.tokens), np.int64)
    squares = float(np.square(lengths, dtype=np.float64).sum())
    check_limit(squares, _MAX_SQUARED_LENGTHS, "for the sum of its tokens' squared lengths")
    # Of equal scores it takes the leftmost. They occur among runs of spaces, where that is the longest.
    order = np.lexsort((-lengths, -scores))
    order = order[np.isin(vocabulary.types[order], (TokenType.NORMAL, TokenType.USER_DEFINED))]
    pieces = [piece for piece in map(vocabulary.tokens.__getitem__, order.tolist()) if " " not in piece]
    known = set(pieces)
    return [
        f"{left} {right}"
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in known and (right := piece[cut:]) in known
    ]


def _rstrip_tokens(vocabulary: StoredVocabulary) -> set[str]:
    """Phi-3's role tokens swallow the line break after them, which GGUF has no key for."""
    family, name = (get_str(vocabulary.metadata, f"general.{key}", "").lower() for key in ("architecture", "name"))
    if family not in ("phi3", "phimoe") and "phi-3" not in name and "phi3" not in name:  # Some are recast as Llamas.
        return set()
    marked = {
        vocabulary.tokens[token_id] for token_id in vocabulary.with_type(TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    return marked - {"<unk>", "<s>", "<|endoftext|>"}


def _unigram(vocabulary: StoredVocabulary) -> Document:
    metadata = vocabulary.metadata
    prefix = get_bool(metadata, keys.ADD_SPACE_PREFIX, False)
    normalizers = _squeeze_spaces(vocabulary)
    if (table := metadata.get(keys.CHARACTER_MAP)) is not None:
        normalizers.insert(0, {"type": "Precompiled", "precompiled_charsmap": _character_map(table)})
    scores = np.maximum(vocabulary.numbers(keys.SCORES, OFFER_TOKENIZER), _LOWEST_SCORE).tolist()
    # This model's ids cannot have gaps, so a spare row before the last token is a piece with no text.
    pieces = [("", 0.0)] * (max(vocabulary.ids.values(), default=0) + 1)
    for text, token_id in vocabulary.ids.items():
        pieces[token_id] = (text, scores[token_id])
    unknown = vocabulary.ids.get(vocabulary.special_tokens().get("unk_token", ""))
    scheme = "always" if prefix else "never"
    return {
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme},
        "post_processor": post_processor(vocabulary),
        "decoder": _sentencepiece_decoder(prefix),
        "model": {
            "type": "Unigram",
            "unk_id": unknown,
            "vocab": pieces,
            "byte_fallback": TokenType.BYTE in vocabulary.types,
        },
    }


def _word_piece(vocabulary: StoredVocabulary) -> Document:
    metadata = vocabulary.metadata
    if (unknown := vocabulary.special_tokens().get("unk_token")) not in vocabulary.ids:
        raise damaged("it has no token for an unknown word", OFFER_TOKENIZER)
    # Older files do not say, but only a vocabulary that keeps the case has capitals.
    lowercase = get_bool(metadata, keys.LOWERCASE, vocabulary.ids.keys().isdisjoint(string.ascii_uppercase))
    cases = {"lowercase": lowercase, "strip_accents": get_bool(metadata, keys.STRIP_ACCENTS, lowercase)}
    return {
        "added_tokens": [one | {"normalized": not one["special"]} for one in _added_tokens(vocabulary)],
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **cases},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": post_processor(vocabulary),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": _LONGEST_WORD,
            "vocab": vocabulary.ids,
        },
    }


def _character_map(table: object) -> str:
    """SentencePiece's normalisation rules: the size of a trie, the trie, and then the replacements."""
    data = table.tobytes() if isinstance(table, np.ndarray) and table.itemsize == 1 else b""
    trie_end = 4 + int.from_bytes(data[:4], "little")
    replacements = data[trie_end:]
    if (
        trie_end == 4
        or trie_end % 4
        or not replacements
        or replacements.decode(errors="ignore").encode() != replacements
    ):
        raise damaged(f"{keys.CHARACTER_MAP} is not a table of SentencePiece's", OFFER_TOKENIZER)
    return base64.b64encode(data).decode()


def replace_step(old: str, new: str, kind: str = "String") -> Document:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _squeeze_spaces(vocabulary: StoredVocabulary) -> list[Document]:
    if not get_bool(vocabulary.metadata, keys.REMOVE_EXTRA_SPACES, False):
        return []
    return [replace_step(" {2,}", " ", "Regex"), replace_step(r"\A | \z", "", "Regex")]


def _sentencepiece_decoder(prefix: bool) -> Document:
    decoders = [replace_step(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": decoders}


def _added_tokens(vocabulary: StoredVocabulary, rstrip: Container[str] = ()) -> list[Document]:
    """The tokens that are looked for in the raw text, before anything else."""
    return [
        {
            "id": token_id,
            "content": vocabulary.tokens[token_id],
            "special": bool(vocabulary.types[token_id] != TokenType.USER_DEFINED),
            "normalized": False,
            "single_word": vocabulary.tokens[token_id] in ("sop", "eop"),  # ChatGLM's, and not those in "people".
            "lstrip": False,
            "rstrip": vocabulary.tokens[token_id] in rstrip,
        }
        for token_id in vocabulary.with_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def post_processor(vocabulary: StoredVocabulary) -> Document:
    """Puts BOS and EOS around a text as the file asks."""

    def side(role: str, is_added: bool) -> list[tuple[str, int, str]]:
        if not is_added:
            return []
        if role not in vocabulary.roles:
            raise damaged(f"every text is to get the {role.upper()} token, and it names none", OFFER_TOKENIZER)
        return [(role, vocabulary.roles[role], vocabulary.tokens[vocabulary.roles[role]])]

    architecture, kind = get_str(vocabulary.metadata, "general.architecture", ""), tokenizer_kind(vocabulary.metadata)
    if kind == "bert" or architecture in _ENCODERS:
        closing = "sep" if kind == "bert" or "eos" not in vocabulary.roles else "eos"
        (_, first, _), (_, last, _) = *side("bos", True), *side(closing, True)
        # RoBERTa doubles the separator, and BERT gives the second text a token type of its own.
        between = [(last, 0)] if architecture == "bert" and kind != "bert" else []
        second = int(kind == "bert" and get_int(vocabulary.metadata, keys.TYPE_COUNT, 1) > 1)
        single: list[Piece] = [(first, 0), ("A", 0), (last, 0)]
        return frame(single, [*single, *between, ("B", second), (last, second)], vocabulary.tokens)
    adds_eos = get_bool(vocabulary.metadata, keys.ADD_EOS, get_str(vocabulary.metadata, keys.MODEL, "") == "t5")
    return template_processor(side("bos", vocabulary.adds_bos()), side("eos", adds_eos))


def template_processor(before: Sequence[tuple[str, int, str]], after: Sequence[tuple[str, int, str]]) -> Document:
    """A post-processor that puts special tokens around each text. Each is given as a name, its id and its text."""
    prefix, suffix = ([{"SpecialToken": {"id": name, "type_id": 0}} for name, _, _ in side] for side in (before, after))
    single = [*prefix, {"Sequence": {"id": "A", "type_id": 0}}, *suffix]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    special = {name: {"id": name, "ids": [token_id], "tokens": [text]} for name, token_id, text in (*before, *after)}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


# By tokenizer.ggml.model.
BUILDERS = dict.fromkeys(("gpt2", "gemma4", "whitespace"), _bpe_with_merges) | {
    "llama": _sentencepiece_bpe,
    "t5": _unigram,
    "bert": _word_piece,
}

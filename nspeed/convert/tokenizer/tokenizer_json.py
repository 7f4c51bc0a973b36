"""Rebuilds a tokenizer.json from a GGUF vocabulary, for each of the tokenizer models that llama.cpp names."""

import base64
from collections.abc import Callable, Container
from operator import methodcaller
from typing import Any, TypeAlias

import numpy as np

from nspeed.convert.tokenizer.ggml_vocabulary import OFFER_TOKENIZER, SPACE_MARK, StoredVocabulary, TokenType, damaged
from nspeed.convert.tokenizer.pre_tokenizers import BY_NAME
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_bool, get_str
from nspeed.runtime.tokenizer.limits import check_limit

Document: TypeAlias = dict[str, Any]

_LOWEST_SCORE = -1e9
_MOST_HALVING = 1 << 28  # Halving a piece in every way takes the square of its length, in time and in memory.


def _byte_pairs(vocabulary: StoredVocabulary) -> Document:
    metadata = vocabulary.metadata
    name = get_str(metadata, keys.PRE_TOKENIZER, "")
    if name in ("", "default"):
        raise ModelFileError(f"The model file does not name its pre-tokenizer, which splits text. {OFFER_TOKENIZER}")
    if name not in BY_NAME:
        raise ModelFileError(f"The model file's pre-tokenizer {name!r:.60} is unknown to nspeed. {OFFER_TOKENIZER}")
    splitting = BY_NAME[name]
    merges = vocabulary.texts(keys.MERGES, OFFER_TOKENIZER)
    if not _all_join(merges, vocabulary.ids):
        bad = next(merge for merge in merges if not _all_join([merge], vocabulary.ids))
        raise damaged(f"the merge {bad!r:.60} does not join two of its tokens into a third", OFFER_TOKENIZER)
    return {
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": {"type": "NFC"} if get_bool(metadata, keys.NFC, splitting.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting.steps},
        "post_processor": post_processor(vocabulary),
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "ignore_merges": splitting.ignore_merges, "vocab": vocabulary.ids, "merges": merges},
    }


def _all_join(merges: list[str], ids: dict[str, int]) -> bool:
    """The tokenizers library would panic on some bad merges. These passes run in C, as there are up to 500,000."""
    return (
        set(map(methodcaller("count", " "), merges)) == {1}
        and all(map(ids.__contains__, " ".join(merges).split(" ")))
        and all(map(ids.__contains__, map(methodcaller("replace", " ", ""), merges)))
    )


def _sentencepiece_pairs(vocabulary: StoredVocabulary) -> Document:
    """As in SentencePiece, each stretch of text between special tokens gets the space in front, if there is one."""
    prefix = get_bool(vocabulary.metadata, keys.ADD_SPACE_PREFIX, True)
    normalizers = [*_squeeze_spaces(vocabulary), replace_step(" ", SPACE_MARK)]
    if prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE_MARK})
    unknown = vocabulary.special_tokens().get("unk_token")
    return {
        "added_tokens": _added_tokens(vocabulary, _eats_spaces(vocabulary)),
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
    """SentencePiece joins whichever neighbours make the best-scored piece, so every way to halve a piece is a merge."""
    scores = vocabulary.numbers(keys.SCORES, OFFER_TOKENIZER).astype(np.float64)
    lengths = np.fromiter(map(len, vocabulary.tokens), np.int64)
    squares = float(np.square(lengths, dtype=np.float64).sum())
    check_limit(squares, _MOST_HALVING, "for the sum of its tokens' squared lengths")
    # Of equal scores it takes the leftmost. They occur among runs of spaces, where that is the longest.
    order = np.lexsort((-lengths, -scores))
    order = order[np.isin(vocabulary.kinds[order], (TokenType.NORMAL, TokenType.USER_DEFINED))]
    pieces = [piece for piece in map(vocabulary.tokens.__getitem__, order.tolist()) if " " not in piece]
    known = set(pieces)
    return [
        f"{left} {right}"
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in known and (right := piece[cut:]) in known
    ]


def _eats_spaces(vocabulary: StoredVocabulary) -> set[str]:
    """Phi-3's role markers swallow the line break after them, which GGUF has no key for."""
    family, name = (get_str(vocabulary.metadata, f"general.{key}", "").lower() for key in ("architecture", "name"))
    if family not in ("phi3", "phimoe") and "phi-3" not in name and "phi3" not in name:  # Some are recast as Llamas.
        return set()
    marked = {
        vocabulary.tokens[token_id] for token_id in vocabulary.with_kind(TokenType.CONTROL, TokenType.USER_DEFINED)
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
            "byte_fallback": TokenType.BYTE in vocabulary.kinds,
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


def _added_tokens(vocabulary: StoredVocabulary, eat_spaces: Container[str] = ()) -> list[Document]:
    """The tokens that are looked for in the raw text, before anything else."""
    return [
        {
            "id": token_id,
            "content": vocabulary.tokens[token_id],
            "special": bool(vocabulary.kinds[token_id] != TokenType.USER_DEFINED),
            "normalized": False,
            "single_word": vocabulary.tokens[token_id] in ("sop", "eop"),  # ChatGLM's, and not those in "people".
            "lstrip": False,
            "rstrip": vocabulary.tokens[token_id] in eat_spaces,
        }
        for token_id in vocabulary.with_kind(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def post_processor(vocabulary: StoredVocabulary) -> Document:
    """Puts BOS and EOS around a text as the file asks."""
    template: list[Document] = [{"Sequence": {"id": "A", "type_id": 0}}]
    special = {}
    adds_eos = get_bool(vocabulary.metadata, keys.ADD_EOS, get_str(vocabulary.metadata, keys.MODEL, "") == "t5")
    for role, is_added, place in (("bos", vocabulary.adds_bos(), 0), ("eos", adds_eos, 2)):
        if is_added:
            if role not in vocabulary.roles:
                raise damaged(f"every text is to get the {role.upper()} token, and it names none", OFFER_TOKENIZER)
            token_id = vocabulary.roles[role]
            special[role] = {"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
            template.insert(place, {"SpecialToken": {"id": role, "type_id": 0}})
    pair = [*template, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": template, "pair": pair, "special_tokens": special}


BUILDERS: dict[str, Callable[[StoredVocabulary], Document]] = {
    "gpt2": _byte_pairs,
    "llama": _sentencepiece_pairs,
    "t5": _unigram,
}

"""Checkpoint to GGUF: the tokenizer, chat templates, EOS ids and generation settings as metadata.

Our runtime uses the embedded tokenizer.json. The tokenizer.ggml.* and general.sampling.* keys are for llama.cpp.
"""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from nspeed.convert import llama_cpp_notes
from nspeed.convert.config import CONFIG_NAME, optional_config
from nspeed.convert.generation_config import decoder_config, listed_eos_ids, read_generation_config
from nspeed.convert.tokenizer.chat_templates import (
    DEFAULT,
    processor_templates,
    response_keys,
    template_keys,
    tokenizer_templates,
)
from nspeed.convert.tokenizer.ggml_vocabulary import (
    ENDINGS,
    ROLES,
    SPACE_MARK,
    TURN_ENDINGS,
    TokenType,
    marked_piece,
    spare_text,
)
from nspeed.convert.tokenizer.hf_tokenizer import SENTENCEPIECE_FILES, load_tokenizer
from nspeed.convert.tokenizer.pre_tokenizers import recognise, steps
from nspeed.convert.tokenizer.remote_code.to_gguf import read_remote_code_tokenizer
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import MetadataValue

log = logging.getLogger("nspeed")

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Publishers often forget to mark these as special, and llama.cpp's files have them as control tokens regardless.
_CONTROL_TOKEN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
_NO_SCORE = -1000.0
_SPARE_SCORE = -10000.0
_SPLITS_DIFFERENTLY = "llama.cpp may split text differently from this tokenizer. nspeed itself follows it exactly."
_LLAMA_CPP_FLOATS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def tokenizer_metadata(folder: Path, vocab_size: int) -> dict[str, MetadataValue]:
    """Every key that describes the tokenizer in `folder`, for an embedding with `vocab_size` rows."""
    config = optional_config(folder / CONFIG_NAME)
    decoder, generation = decoder_config(config), read_generation_config(folder, config)
    eos_ids = listed_eos_ids(generation, config, decoder)
    # These are read first, as transformers would blame the vocabulary for a damaged one.
    templates = tokenizer_templates(folder)
    if DEFAULT not in templates:
        templates |= processor_templates(folder)
    if remote := read_remote_code_tokenizer(folder, vocab_size, templates):
        metadata, templates, beyond = remote.metadata, remote.chat_templates, remote.ids_beyond_rows
        eos_ids += remote.eos_ids  # The publishers' chat code stops at tokens that no config lists.
    else:
        tokenizer = load_tokenizer(folder, config)
        metadata = _standard_metadata(folder, tokenizer, {**config.values, **decoder.values}, vocab_size)
        beyond = sum(token_id >= vocab_size for token_id in tokenizer.get_vocab().values())
        eos_ids += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # gpt-oss's first configs, and those of many fine-tunes, would let a reply run on after a tool call.
        added = tokenizer.added_tokens_encoder
        eos_ids += [added[text] for texts in TURN_ENDINGS if added.keys() >= {*texts} for text in texts]

    if beyond:
        log.warning(
            f"The model's embedding has {vocab_size:,} rows, and {beyond:,} of the tokenizer's ids lie beyond them. "
            "A prompt that holds one of those tokens will be refused."
        )
    metadata |= template_keys(templates) | response_keys(folder)
    # The model can never produce an id that it has no row for.
    eos_ids = [token_id for token_id in dict.fromkeys(eos_ids) if 0 <= token_id < vocab_size]
    metadata[keys.EOS_IDS] = np.array(eos_ids, np.uint32)
    metadata |= _llama_cpp_eos_keys(
        eos_ids, get_int(metadata, keys.EOS_ID, None), cast(list[str], metadata[keys.TOKENS])
    )
    if generation.values:
        metadata[keys.GENERATION_CONFIG] = json.dumps(generation.values, separators=(",", ":"))
    return metadata | _llama_cpp_sampling_keys(generation.values, vocab_size)


def _standard_metadata(folder: Path, tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    # transformers ignores this setting for BPE, where it would drop real spaces.
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    cleans_up = bool(tokenizer.clean_up_tokenization_spaces) and not is_bpe
    return {
        **_ggml_keys(folder, tokenizer, config, rows),
        "tokenizer.ggml.clean_spaces": cleans_up,
        keys.TOKENIZER_JSON: tokenizer.backend_tokenizer.to_str(),
        keys.SPECIAL_TOKENS: json.dumps(tokenizer.special_tokens_map, ensure_ascii=False),
        keys.SPLIT_SPECIAL_TOKENS: bool(tokenizer.split_special_tokens),
        keys.CLEAN_UP_SPACES: cleans_up,
    }


def _ggml_keys(folder: Path, tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    """llama.cpp's keys for transformers' `tokenizer`, with exactly one token for each of the embedding's `rows`."""
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens, types = _tokens(tokenizer, document, rows)
    model = document["model"]
    if model["type"] == "BPE" and not model.get("byte_fallback"):
        fields = _byte_pair_fields(document)
    elif model["type"] in ("BPE", "Unigram"):
        fields = _sentencepiece_fields(folder, tokenizer, model, tokens, types)
    elif model["type"] == "WordPiece" and (document["normalizer"] or {}).get("type") == "BertNormalizer":
        fields = _word_piece_fields(document["normalizer"])
        tokens = list(map(marked_piece, tokens, types))
    else:
        llama_cpp_notes.note(
            f"llama.cpp will not be able to tokenize for this file, whose tokenizer is {model['type']}."
        )
        fields = {"model": "none"}
    fields |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    for role, name in ROLES.items():
        for token_id in (getattr(tokenizer, f"{role}_token_id", None), config.get(f"{role}_token_id")):
            if type(token_id) is int and 0 <= token_id < rows:
                fields.setdefault(f"{name}_token_id", token_id)
    if fields["model"] == "bert":  # llama.cpp needs both.
        for role, token_id in (("bos", tokenizer.cls_token_id), ("eos", tokenizer.sep_token_id)):
            if token_id is not None and token_id < rows:
                fields.setdefault(f"{role}_token_id", token_id)
    # Which tokens get added is read off a sample, since there are several ways to configure it.
    added = tokenizer.backend_tokenizer.encode("a").special_tokens_mask
    fields |= {"add_bos_token": added[:1] == [1], "add_eos_token": len(added) > 1 and added[-1] == 1}
    if any(step["type"] == "NFC" for step in steps(document["normalizer"], "normalizers")):
        fields["normalizer.nfc"] = True
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def _tokens(tokenizer: Any, document: dict[str, Any], rows: int) -> tuple[list[str], list[TokenType]]:
    known = {token_id: (text, TokenType.NORMAL) for text, token_id in tokenizer.get_vocab().items()}
    for added in document["added_tokens"]:
        text = added["content"]
        if added["special"] or _CONTROL_TOKEN.fullmatch(text):
            known[added["id"]] = (text, TokenType.CONTROL)
        else:  # llama.cpp looks for these in the raw text.
            known[added["id"]] = (text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED)
    listed = [known.get(token_id) or (spare_text(token_id), TokenType.UNUSED) for token_id in range(rows)]
    return [text for text, _ in listed], [token_type for _, token_type in listed]


def _byte_pair_fields(document: dict[str, Any]) -> dict[str, MetadataValue]:
    pre_tokenizer = recognise(document)
    if pre_tokenizer is None or pre_tokenizer.ignore_merges != bool(document["model"].get("ignore_merges")):
        llama_cpp_notes.note(_SPLITS_DIFFERENTLY)
    # A space separates the two halves, so one inside a half takes its byte-level form.
    merges = [" ".join(half.replace(" ", "\u0120") for half in pair) for pair in document["model"]["merges"]]
    return {"model": "gpt2", "pre": pre_tokenizer.name if pre_tokenizer else "default", "merges": merges}


def _word_piece_fields(normalizer: dict[str, Any]) -> dict[str, MetadataValue]:
    lowercase, strips = normalizer["lowercase"], normalizer["strip_accents"]
    fields: dict[str, MetadataValue] = {"model": "bert", "pre": "default", "normalizer.lowercase": lowercase}
    fields["normalizer.strip_accents"] = lowercase if strips is None else strips
    return fields


def _sentencepiece_fields(
    folder: Path, tokenizer: Any, model: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> dict[str, MetadataValue]:
    """Also marks the byte tokens and the unknown token in `types`."""
    if model["type"] == "Unigram":
        llama_cpp_notes.note(_SPLITS_DIFFERENTLY)
        by_text = dict(model["vocab"])
    else:
        by_text = _published_scores(folder) or _merge_scores(model["merges"])
    scores, unknown = [], tokenizer.unk_token
    for token_id, text in enumerate(tokens):
        scores.append(_SPARE_SCORE if types[token_id] == TokenType.UNUSED else by_text.get(text, _NO_SCORE))
        if text == unknown:
            types[token_id] = TokenType.UNKNOWN
        elif _BYTE_TOKEN.fullmatch(text):
            types[token_id] = TokenType.BYTE
    first = tokenizer.tokenize("a")[:1]
    return {
        "model": "t5" if model["type"] == "Unigram" else "llama",
        "pre": "default",
        "scores": np.array(scores, np.float32),
        "add_space_prefix": any(text.startswith(SPACE_MARK) for text in first),
    }


def _published_scores(folder: Path) -> dict[str, float]:
    """The scores in the folder's SentencePiece model, if it has one that can be read."""
    for path in filter(Path.is_file, (folder / name for name in SENTENCEPIECE_FILES)):
        from sentencepiece import SentencePieceProcessor

        try:
            pieces = SentencePieceProcessor(model_proto=path.read_bytes())
        except (OSError, RuntimeError):
            continue
        return {pieces.id_to_piece(index): pieces.get_score(index) for index in range(len(pieces))}
    return {}


def _merge_scores(merges: list[list[str]]) -> dict[str, float]:
    """SentencePiece makes the best-scored piece first, so falling scores reproduce the order of the merges."""
    pieces = dict.fromkeys(left + right for left, right in merges)
    return {piece: -float(rank) for rank, piece in enumerate(pieces)}


def _llama_cpp_eos_keys(eos_ids: Sequence[int], first: int | None, tokens: Sequence[str]) -> dict[str, MetadataValue]:
    """GGUF has three keys for ids that end a reply. llama.cpp knows some more by their text, so those come last."""
    ranked = sorted(eos_ids, key=lambda token_id: (token_id != first, tokens[token_id] in ENDINGS))
    names = (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID)
    if missed := [tokens[token_id] for token_id in ranked[len(names) :] if tokens[token_id] not in ENDINGS]:
        llama_cpp_notes.note(f"GGUF has no room for all of the EOS ids, so llama.cpp will not stop at {missed!r:.200}.")
    return dict(zip(names, ranked, strict=False))


def _llama_cpp_sampling_keys(settings: Mapping[str, Any], rows: int) -> dict[str, MetadataValue]:
    """A value that is out of range is left out here, and reported when the model runs."""
    metadata: dict[str, MetadataValue] = {
        f"general.sampling.{theirs}": float(value)
        for ours, theirs in _LLAMA_CPP_FLOATS.items()
        if type(value := settings.get(ours, "")) in (int, float) and 0 <= value < 1e38
    }
    if type(top_k := settings.get("top_k")) is int and -1 <= top_k < 2**31:
        metadata["general.sampling.top_k"] = np.int32(top_k)
    listed = settings.get("suppress_tokens")
    if isinstance(listed, list) and (ids := [one for one in listed if type(one) is int and 0 <= one < rows]):
        metadata[keys.SUPPRESSED_IDS] = np.array(ids, np.int32)
    return metadata

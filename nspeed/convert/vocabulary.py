"""The keys that the runtime's tokenizer reads, for a GGUF file that has only llama.cpp's vocabulary."""

import json
from os import PathLike

import numpy as np

from nspeed.convert.shape import Weights
from nspeed.convert.stored_vocabulary import OFFER_TOKENIZER, StoredVocabulary
from nspeed.convert.tokenizer_json import BUILDERS
from nspeed.convert.tokenizer_source import check_same_tokens, read_tokenizer, with_file_bos
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.metadata import get_ints, get_str
from nspeed.formats.source import Metadata, MetadataValue, ModelSource


def tokenizer_from_vocabulary(metadata: Metadata) -> dict[str, MetadataValue]:
    """Rebuild the tokenizer from the tokenizer.ggml.* keys. Lay the result over `metadata`."""
    model = get_str(metadata, keys.MODEL, "none")
    if model in ("none", "no_vocab"):
        raise ModelFileError(f"The model file has no tokenizer. {OFFER_TOKENIZER}")
    if model not in BUILDERS:
        raise ModelFileError(
            f"The model file's kind of tokenizer, {model!r:.60}, is unknown to nspeed. {OFFER_TOKENIZER}"
        )
    vocabulary = StoredVocabulary(metadata)
    document = json.dumps(BUILDERS[model](vocabulary), ensure_ascii=False, separators=(",", ":"))
    return {keys.TOKENIZER_JSON: document, **_marker_keys(vocabulary)}


def tokenizer_from_source(
    tokenizer: str | PathLike[str], model: ModelSource, token: str | None = None
) -> dict[str, MetadataValue]:
    """Take the tokenizer from a hub id, a checkpoint's folder or a tokenizer.json. Lay the result over the file's keys.

    A fine-tuned model often shares its base's tokens, so the file keeps its own chat template and EOS ids.
    """
    if not isinstance(tokenizer, str | PathLike) or tokenizer == "":
        raise OptionError(f"The tokenizer must be a hub id, a folder or a tokenizer.json, not {tokenizer!r:.60}.")
    metadata = model.metadata
    if keys.TOKENS not in metadata:
        embedding = model.tensors[Weights(model.tensors)["token_embd"].weight]
        return read_tokenizer(tokenizer, embedding.shape[0], token).keys
    vocabulary = StoredVocabulary(metadata)
    source = read_tokenizer(tokenizer, len(vocabulary.tokens), token)
    check_same_tokens(source, vocabulary)
    own = _marker_keys(vocabulary)
    merged = own | source.keys
    if keys.SPECIAL_TOKENS not in source.keys:  # A tokenizer.json alone, without the settings that go beside it.
        merged[keys.TOKENIZER_JSON] = with_file_bos(source, vocabulary)
    if keys.CHAT_TEMPLATE in metadata:
        merged |= {keys.CHAT_TEMPLATE: metadata[keys.CHAT_TEMPLATE], keys.SPECIAL_TOKENS: own[keys.SPECIAL_TOKENS]}
    eos_ids = [token_id for part in (metadata, own, source.keys) for token_id in get_ints(part, keys.EOS_IDS, [])]
    return merged | {keys.EOS_IDS: np.array(list(dict.fromkeys(eos_ids)), np.uint32)}


def _marker_keys(vocabulary: StoredVocabulary) -> dict[str, MetadataValue]:
    markers: dict[str, MetadataValue] = {
        keys.SPECIAL_TOKENS: json.dumps(vocabulary.special_tokens(), ensure_ascii=False),
        keys.EOS_IDS: np.array(vocabulary.eos_ids, np.uint32),
    }
    if "bos" in vocabulary.roles:
        markers[keys.BOS_ID] = vocabulary.roles["bos"]
    return markers

"""The keys that the runtime's tokenizer reads, for a GGUF file that has only llama.cpp's vocabulary."""

import json
import re
from os import PathLike

import numpy as np

from nspeed.convert.hparams import Weights
from nspeed.convert.tokenizer.ggml_vocabulary import OFFER_TOKENIZER, StoredVocabulary
from nspeed.convert.tokenizer.override import check_same_tokens, read_tokenizer, with_file_bos
from nspeed.convert.tokenizer.tokenizer_json import BUILDERS
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_ints, get_str
from nspeed.formats.source import Metadata, MetadataValue, ModelSource

_TOOL_TEMPLATE = f"{keys.CHAT_TEMPLATE}.tool_use"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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
    return {keys.TOKENIZER_JSON: document, **_marker_keys(vocabulary), **_reply_keys(vocabulary)}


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
        merged = {key: value for key, value in merged.items() if not key.startswith(keys.CHAT_TEMPLATE)}
        merged[keys.SPECIAL_TOKENS] = own[keys.SPECIAL_TOKENS]
    if keys.TOKENIZER_JSON not in metadata:
        merged |= _reply_keys(vocabulary)
    eos_ids = [token_id for part in (metadata, own, source.keys) for token_id in get_ints(part, keys.EOS_IDS, [])]
    return merged | {keys.EOS_IDS: np.array(list(dict.fromkeys(eos_ids)), np.uint32)}


def _marker_keys(vocabulary: StoredVocabulary) -> dict[str, MetadataValue]:
    markers: dict[str, MetadataValue] = {
        keys.SPECIAL_TOKENS: json.dumps(vocabulary.special_tokens(), ensure_ascii=False),
        keys.EOS_IDS: np.array(vocabulary.eos_ids, np.uint32),
    }
    for role, key in (("bos", keys.BOS_ID), ("pad", keys.PAD_ID)):
        if role in vocabulary.roles:
            markers[key] = vocabulary.roles[role]
    return markers


def _reply_keys(vocabulary: StoredVocabulary) -> dict[str, MetadataValue]:
    """What llama.cpp makes of another tool's file when it chats and generates."""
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
        return get_str(metadata, _TOOL_TEMPLATE, "") or (template and _CHATML)
    if re.fullmatch(r"[\w.-]{1,60}", template):
        cause = f"The model file only names its chat format, {template}. Convert the checkpoint with ns-convert."
        return f"{{{{ raise_exception('{cause}') }}}}"
    return template

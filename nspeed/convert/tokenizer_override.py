"""Reads the tokenizer that --tokenizer names, and checks that it is the one a model file was made with."""

import json
import os
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from nspeed.convert import hub
from nspeed.convert.hparams import Weights
from nspeed.convert.tokenizer.from_gguf import chat_keys, post_processor, special_token_keys
from nspeed.convert.tokenizer.ggml_vocabulary import OFFER_TOKENIZER, SPACE_MARK, StoredVocabulary, TokenType
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.errors import CheckpointError, OptionError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_ints, get_str
from nspeed.formats.source import MetadataValue, ModelSource
from nspeed.paths import PathLike
from nspeed.utils.validation import failing_as

_RUNTIME_KEYS = (
    keys.TOKENIZER_JSON,
    keys.CHAT_TEMPLATE,
    f"{keys.CHAT_TEMPLATE}.tool_use",
    keys.RESPONSE_TEMPLATE,
    keys.BOS_ID,
    keys.EOS_IDS,
    keys.SPECIAL_TOKENS,
    keys.SPLIT_SPECIAL_TOKENS,
    keys.CLEAN_UP_SPACES,
    keys.SENTENCEPIECE,
    keys.REPLACEMENTS,
)


def tokenizer_from_source(
    tokenizer: PathLike, model: ModelSource, token: str | None = None
) -> dict[str, MetadataValue]:
    """Take the tokenizer from a hub id, a checkpoint's folder or a tokenizer.json. Lay the result over the file's keys.

    A fine-tuned model often shares its base's tokens, so the file keeps its own chat template and EOS ids.
    """
    if not isinstance(tokenizer, str | os.PathLike) or tokenizer == "":
        raise OptionError(f"The tokenizer must be a hub id, a folder or a tokenizer.json, not {tokenizer!r:.60}.")
    metadata = model.metadata
    if keys.TOKENS not in metadata:
        embedding = model.tensors[Weights(model.tensors)["token_embd"].weight]
        return _read_tokenizer(tokenizer, embedding.shape[0], token)[0]
    vocabulary = StoredVocabulary(metadata)
    given, backend = _read_tokenizer(tokenizer, len(vocabulary.tokens), token)
    _check_same_tokens(os.fspath(tokenizer), backend, vocabulary)
    own = special_token_keys(vocabulary)
    merged = own | given
    # A tokenizer.json that comes alone may have left its BOS rule to tokenizer_config.json, so the file's rule counts.
    if keys.SPECIAL_TOKENS not in given and not backend.num_special_tokens_to_add(False) and vocabulary.adds_bos():
        document = json.loads(get_str(given, keys.TOKENIZER_JSON)) | {"post_processor": post_processor(vocabulary)}
        merged[keys.TOKENIZER_JSON] = json.dumps(document, ensure_ascii=False)
    if keys.CHAT_TEMPLATE in metadata:
        merged = {key: value for key, value in merged.items() if not key.startswith(keys.CHAT_TEMPLATE)}
        merged[keys.SPECIAL_TOKENS] = own[keys.SPECIAL_TOKENS]
    if keys.TOKENIZER_JSON not in metadata:
        merged |= chat_keys(vocabulary)
    eos_ids = [token_id for part in (metadata, own, given) for token_id in get_ints(part, keys.EOS_IDS, [])]
    return merged | {keys.EOS_IDS: np.array(list(dict.fromkeys(eos_ids)), np.uint32)}


def _read_tokenizer(source: PathLike, rows: int, token: str | None) -> tuple[dict[str, MetadataValue], Tokenizer]:
    """The tokenizer in a file, a folder or a hub model, for an embedding with this many rows."""
    found: dict[str, MetadataValue]
    if os.path.isfile(source):  # noqa: PTH113 (Path's check raises for an over-long name.)
        found = {keys.TOKENIZER_JSON: _read_json_text(Path(source))}
    elif str(source).endswith(".json") and not os.path.isdir(source):  # noqa: PTH112
        raise CheckpointError(f"{source} does not exist. {OFFER_TOKENIZER}")
    elif folder := hub.tokenizer_folder(source, token):
        metadata = tokenizer_metadata(folder, rows)
        found = {key: metadata[key] for key in _RUNTIME_KEYS if key in metadata}
    else:
        raise CheckpointError(f"{source} has no tokenizer files. {OFFER_TOKENIZER}")
    found.setdefault(keys.SENTENCEPIECE, np.empty(0, np.uint8))  # Or the file's own would still do the encoding.
    with failing_as(CheckpointError, f"{source} is not a tokenizer.json", OFFER_TOKENIZER):
        return found, Tokenizer.from_str(get_str(found, keys.TOKENIZER_JSON))


def _read_json_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(64)  # It may be a model of many gigabytes.
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            return path.read_text("utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        pass
    raise CheckpointError(f"{path} is not a tokenizer.json. {OFFER_TOKENIZER}")


def _check_same_tokens(name: str, backend: Tokenizer, vocabulary: StoredVocabulary) -> None:
    """Every token of the file must be the source's. Only added tokens may fill its spare rows or lie beyond them."""
    theirs = {token_id: text for text, token_id in backend.get_vocab().items()}
    ours = {token_id: text for text, token_id in vocabulary.ids.items()}
    added = backend.get_added_tokens_decoder()

    def agree(token_id: int) -> bool:
        if token_id not in ours:
            return token_id in added or vocabulary.tokens[token_id : token_id + 1] == [theirs[token_id]]
        if vocabulary.types[token_id] == TokenType.USER_DEFINED:  # GGUF spells these with plain spaces.
            return ours[token_id].replace(SPACE_MARK, " ") == theirs.get(token_id, "").replace(SPACE_MARK, " ")
        return False

    if different := sorted({token_id for token_id, _ in ours.items() ^ theirs.items() if not agree(token_id)}):
        there, here = (f"{side[different[0]]!r:.60}" if different[0] in side else "no token" for side in (theirs, ours))
        raise CheckpointError(
            f"The tokenizer {name} does not match the model file at {len(different):,} of its ids: "
            f"id {different[0]} is {there} there and {here} in the file. {OFFER_TOKENIZER}"
        )

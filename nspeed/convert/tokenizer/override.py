"""Reads the tokenizer that --tokenizer names, and checks that it is the one a model file was made with."""

import json
import os
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import tokenizers

from nspeed.convert import hub
from nspeed.convert.tokenizer.export import tokenizer_metadata
from nspeed.convert.tokenizer.ggml_vocabulary import OFFER_TOKENIZER, SPACE_MARK, StoredVocabulary, TokenType
from nspeed.convert.tokenizer.tokenizer_json import post_processor
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import MetadataValue
from nspeed.utils.validation import failing_as

_RUNTIME_KEYS = (
    keys.TOKENIZER_JSON,
    keys.CHAT_TEMPLATE,
    f"{keys.CHAT_TEMPLATE}.tool_use",
    keys.BOS_ID,
    keys.EOS_IDS,
    keys.SPECIAL_TOKENS,
    keys.SPLIT_SPECIAL_TOKENS,
    keys.CLEAN_UP_SPACES,
    keys.SENTENCEPIECE,
    keys.REPLACEMENTS,
)


@dataclass(frozen=True)
class SourceTokenizer:
    name: str
    backend: tokenizers.Tokenizer
    keys: dict[str, MetadataValue]


def read_tokenizer(source: str | PathLike[str], rows: int, token: str | None) -> SourceTokenizer:
    """The tokenizer in a file, a folder or a hub model, for an embedding with this many rows."""
    found: dict[str, MetadataValue]
    if os.path.isfile(source):  # noqa: PTH113 (Path's check raises for an over-long name.)
        found = {keys.TOKENIZER_JSON: _read_json_text(Path(source))}
    else:
        metadata = tokenizer_metadata(_folder(source, token), rows)
        found = {key: metadata[key] for key in _RUNTIME_KEYS if key in metadata}
    found.setdefault(keys.SENTENCEPIECE, np.empty(0, np.uint8))  # Or the file's own would still do the encoding.
    name = os.fspath(source)
    with failing_as(CheckpointError, f"{name} is not a tokenizer.json", OFFER_TOKENIZER):
        backend = tokenizers.Tokenizer.from_str(get_str(found, keys.TOKENIZER_JSON))
    return SourceTokenizer(name, backend, found)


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


def _folder(source: str | PathLike[str], token: str | None) -> Path:
    """A folder as it is, or a hub model's with only the tokenizer's files and config.json, which names its class."""
    if str(source).endswith(".json") and not os.path.isdir(source):  # noqa: PTH112
        raise CheckpointError(f"{source} does not exist. {OFFER_TOKENIZER}")
    if (folder := hub.tokenizer_folder(source, token)) is None:
        raise CheckpointError(f"{source} has no tokenizer files. {OFFER_TOKENIZER}")
    return folder


def check_same_tokens(source: SourceTokenizer, vocabulary: StoredVocabulary) -> None:
    """Every token of the file must be the source's. Only added tokens may fill its spare rows or lie beyond them."""
    theirs = {token_id: text for text, token_id in source.backend.get_vocab().items()}
    ours = {token_id: text for text, token_id in vocabulary.ids.items()}
    added = source.backend.get_added_tokens_decoder()

    def agree(token_id: int) -> bool:
        if token_id not in ours:
            return token_id in added or vocabulary.tokens[token_id : token_id + 1] == [theirs[token_id]]
        if vocabulary.kinds[token_id] == TokenType.USER_DEFINED:  # GGUF spells these with plain spaces.
            return ours[token_id].replace(SPACE_MARK, " ") == theirs.get(token_id, "").replace(SPACE_MARK, " ")
        return False

    if different := sorted({token_id for token_id, _ in ours.items() ^ theirs.items() if not agree(token_id)}):
        there, here = (f"{side[different[0]]!r:.60}" if different[0] in side else "no token" for side in (theirs, ours))
        raise CheckpointError(
            f"The tokenizer {source.name} does not match the model file at {len(different):,} of its ids: "
            f"id {different[0]} is {there} there and {here} in the file. {OFFER_TOKENIZER}"
        )


def with_file_bos(source: SourceTokenizer, vocabulary: StoredVocabulary) -> str:
    """The tokenizer.json, made to add BOS if the file asks for it. Some leave that to tokenizer_config.json."""
    text = get_str(source.keys, keys.TOKENIZER_JSON)
    if source.backend.num_special_tokens_to_add(False) or not vocabulary.adds_bos():
        return text
    return json.dumps(json.loads(text) | {"post_processor": post_processor(vocabulary)}, ensure_ascii=False)

"""Joins a vocabulary file, its publisher's conventions and a fine-tuned model's additions into GGUF keys."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.convert.config import Config, optional_config
from nspeed.convert.files import read_settings
from nspeed.convert.tokenizer.chat_templates import DEFAULT, Templates
from nspeed.convert.tokenizer.from_gguf import BUILDERS, replace_step, template_processor
from nspeed.convert.tokenizer.ggml_vocabulary import StoredVocabulary, TokenType, spare_text
from nspeed.convert.tokenizer.remote_code.pieces import Pieces
from nspeed.convert.tokenizer.remote_code.publishers import KNOWN, Conventions, Files, with_chatglm3_mended
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.source import MetadataValue

_ADDED_SCORE = -1000.0
_MAX_TOKENS = 2**21  # Far beyond any vocabulary, and it keeps a mistyped id from filling memory.


@dataclass(frozen=True)
class RemoteCodeTokenizer:
    metadata: dict[str, MetadataValue]
    chat_templates: Templates
    eos_ids: list[int]
    ids_beyond_rows: int


def read_remote_code_tokenizer(folder: Path, rows: int, published: Templates) -> RemoteCodeTokenizer | None:
    """None unless the folder has one of the tokenizers that transformers lacks. `published` are its templates."""
    paths = (folder / f"{name}config.json" for name in ("", "tokenizer_", "generation_"))
    model, settings, generation = map(optional_config, paths)
    names = (model.values.get("model_type"), settings.values.get("tokenizer_class"))
    for file_name, owners, read in KNOWN:
        if any(name in owners for name in names) and (folder / file_name).is_file():
            conventions = read(Files(folder / file_name, model, settings, generation))
            pieces = conventions.pieces
            _add_listed_tokens(pieces, folder, settings)
            template = published.get(DEFAULT) or conventions.chat_template
            return RemoteCodeTokenizer(
                _metadata(conventions, rows),
                published | {DEFAULT: with_chatglm3_mended(template)} if template else published,
                [pieces.id_of(text) for text in conventions.endings],
                sum(token_type != TokenType.UNUSED for token_type in pieces.types[rows:]),
            )
    return None


def _add_listed_tokens(pieces: Pieces, folder: Path, settings: Config) -> None:
    """The tokens that transformers noted when the tokenizer was saved. An id that has a token keeps its text."""
    try:
        listed = {int(number): (text, False) for text, number in read_settings(folder / "added_tokens.json").items()}
        for number, token in settings.section("added_tokens_decoder").values.items():
            listed[int(number)] = (token["content"], bool(token.get("special")))
        if not all(0 <= number < _MAX_TOKENS and isinstance(text, str) for number, (text, _) in listed.items()):
            raise ValueError("an id or a text is not valid")
    except (KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"The added tokens in {folder} are damaged. Correct added_tokens.json or tokenizer_config.json."
        ) from None
    ids = {text: token_id for token_id, text in enumerate(pieces.tokens)}
    for token_id, (text, special) in sorted(listed.items()):
        taken = token_id < len(pieces.tokens) and pieces.types[token_id] != TokenType.UNUSED
        if not taken and (first := ids.setdefault(text, token_id)) != token_id:
            raise CheckpointError(
                f"The tokenizer in {folder} gives {text!r:.60} the ids {first} and {token_id}. "
                "Correct added_tokens.json or tokenizer_config.json."
            )
        if not taken or (pieces.tokens[token_id], pieces.types[token_id]) == (text, TokenType.NORMAL):
            pieces.put(token_id, text, TokenType.CONTROL if special else TokenType.USER_DEFINED)


def _metadata(conventions: Conventions, rows: int) -> dict[str, MetadataValue]:
    pieces = conventions.pieces
    spare = max(0, rows - len(pieces.tokens))
    tokens = [text or spare_text(token_id) for token_id, text in enumerate(pieces.tokens + [""] * spare)]
    per_token: dict[str, Any] = {
        keys.TOKENS: tokens,
        keys.TOKEN_TYPES: np.array(pieces.types + [TokenType.UNUSED] * spare, np.int32),
    }
    if pieces.scores:
        per_token[keys.SCORES] = np.array(pieces.scores + [_ADDED_SCORE] * len(tokens), np.float32)[: len(tokens)]
    metadata: dict[str, MetadataValue] = {
        **pieces.settings,
        keys.EOS_ID: pieces.id_of(conventions.endings[0]),
        # llama.cpp can add one token at each end, and leaves any more to the prompt.
        keys.ADD_BOS: conventions.before == (conventions.bos,),
        keys.ADD_EOS: conventions.after == conventions.endings[:1],
    }
    if conventions.bos:
        metadata[keys.BOS_ID] = pieces.id_of(conventions.bos)
    if TokenType.UNKNOWN in pieces.types:
        metadata["tokenizer.ggml.unknown_token_id"] = pieces.types.index(TokenType.UNKNOWN)
    if conventions.replacements:
        metadata[keys.REPLACEMENTS] = json.dumps(conventions.replacements)
    vocabulary = StoredVocabulary(metadata | per_token)
    roles = {f"{role}_token": text for role, text in (("bos", conventions.bos), ("eos", conventions.endings[0]))}
    return {
        **metadata,
        **{key: values[:rows] for key, values in per_token.items()},
        keys.TOKENIZER_JSON: json.dumps(
            _tokenizer_json(conventions, vocabulary), ensure_ascii=False, separators=(",", ":")
        ),
        keys.SPECIAL_TOKENS: json.dumps({role: text for role, text in roles.items() if text}),
    }


def _tokenizer_json(conventions: Conventions, vocabulary: StoredVocabulary) -> dict[str, Any]:
    document = BUILDERS[str(conventions.pieces.settings[keys.MODEL])](vocabulary)
    if keys.MERGES in conventions.pieces.settings:
        document["model"]["ignore_merges"] = True  # tiktoken first looks the whole word up.
    for plain, marked in reversed(conventions.replacements):
        document["normalizer"]["normalizers"].insert(0, replace_step(plain, marked))
        document["decoder"]["decoders"].append(replace_step(marked, plain))
    sides = (conventions.before, conventions.after)
    before, after = ([(text, conventions.pieces.id_of(text), text) for text in side] for side in sides)
    return document | {"post_processor": template_processor(before, after)}

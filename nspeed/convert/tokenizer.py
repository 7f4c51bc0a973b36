"""A checkpoint's tokenizer, chat template and EOS ids as GGUF metadata."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.convert.config import CONFIG_NAME, Config
from nspeed.convert.files import read_settings
from nspeed.convert.ggml_vocabulary import ggml_vocabulary
from nspeed.convert.own_tokenizers.export import read_own_tokenizer
from nspeed.convert.tokenizer_files import load_tokenizer
from nspeed.errors import CheckpointError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.source import MetadataValue

_log = logging.getLogger("nspeed")


def tokenizer_metadata(folder: Path, vocab_size: int) -> dict[str, MetadataValue]:
    """Every key that describes the tokenizer in `folder`, for an embedding with `vocab_size` rows."""
    whole = Config(read_settings(folder / CONFIG_NAME), str(folder / CONFIG_NAME))
    config = {**whole.values, **(whole.section("text_config").values if whole.values.get("text_config") else {})}
    generation_config = read_settings(folder / "generation_config.json")
    if own := read_own_tokenizer(folder, vocab_size):
        metadata, templates, beyond = own.metadata, own.chat_template, own.ids_beyond_rows
        # The publishers' chat code stops at tokens that no config lists.
        eos_ids = [*_listed_eos_ids(folder, generation_config, config, None), *own.eos_ids]
    else:
        tokenizer = load_tokenizer(folder)
        metadata, templates = _standard_metadata(folder, tokenizer, config, vocab_size), tokenizer.chat_template
        beyond = sum(token_id >= vocab_size for token_id in tokenizer.get_vocab().values())
        eos_ids = _listed_eos_ids(folder, generation_config, config, tokenizer.eos_token_id)

    if beyond:
        _log.warning(
            f"The model's embedding has {vocab_size:,} rows, and {beyond:,} of the tokenizer's ids lie beyond them. "
            "A prompt that holds one of those tokens will be refused."
        )
    metadata |= _chat_templates(folder, templates)
    # The model can never produce an id that it has no row for.
    metadata[keys.EOS_IDS] = np.array([one for one in dict.fromkeys(eos_ids) if 0 <= one < vocab_size], np.uint32)
    if generation_config:
        metadata[keys.GENERATION_CONFIG] = json.dumps(generation_config, separators=(",", ":"))
    return metadata


def _standard_metadata(folder: Path, tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    return {
        **ggml_vocabulary(folder, tokenizer, config, rows),
        # What transformers built, not the folder's file: tokenizer_config.json can add tokens or change the BOS rule.
        keys.TOKENIZER_JSON: tokenizer.backend_tokenizer.to_str(),
        keys.SPECIAL_TOKENS: json.dumps(tokenizer.special_tokens_map, ensure_ascii=False),
        keys.SPLIT_SPECIAL_TOKENS: bool(tokenizer.split_special_tokens),
        keys.CLEAN_UP_SPACES: _cleans_up_spaces(tokenizer),
    }


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """transformers ignores this setting for BPE, where it would drop real spaces."""
    return bool(tokenizer.clean_up_tokenization_spaces) and type(tokenizer.backend_tokenizer.model).__name__ != "BPE"


def _listed_eos_ids(
    folder: Path, generation_config: dict[str, Any], config: dict[str, Any], default: int | None
) -> list[int]:
    listed = generation_config.get("eos_token_id")
    if listed is None:
        listed = config.get("eos_token_id", default)
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(type(token_id) is int for token_id in ids):
        raise CheckpointError(
            f"eos_token_id in {folder} is {listed!r}, not a whole number or a list of them. "
            "Correct it in generation_config.json or config.json."
        )
    return ids


def _chat_templates(folder: Path, templates: object) -> dict[str, MetadataValue]:
    """GGUF's keys for one template or a set of named ones."""
    if not templates:
        return {}
    named = templates if isinstance(templates, dict) else {"default": templates}
    metadata: dict[str, MetadataValue] = {}
    names = set()
    for name, template in named.items():
        if not isinstance(template, str):
            raise CheckpointError(f"The chat template in {folder} is not text. Correct it in tokenizer_config.json.")
        if name == "default":
            metadata[keys.CHAT_TEMPLATE] = template
        else:
            key_name = re.sub(r"[^A-Za-z0-9]", "_", str(name))
            metadata[f"{keys.CHAT_TEMPLATE}.{key_name}"] = template
            names.add(key_name)
    if names:
        metadata["tokenizer.chat_templates"] = sorted(names)
    return metadata

"""A checkpoint's tokenizer, chat templates, EOS ids and generation settings as GGUF metadata."""

import json
import logging
from pathlib import Path
from typing import Any, cast

import numpy as np

from nspeed.convert.config import CONFIG_NAME, Config
from nspeed.convert.generation_config import (
    decoder_config,
    listed_eos_ids,
    llama_cpp_eos_keys,
    llama_cpp_sampling_keys,
    read_generation_config,
)
from nspeed.convert.readers.files import read_settings
from nspeed.convert.tokenizer.chat_templates import DEFAULT, processor_templates, template_keys, tokenizer_templates
from nspeed.convert.tokenizer.files import load_tokenizer
from nspeed.convert.tokenizer.ggml_export import ggml_vocabulary
from nspeed.convert.tokenizer.remote_code.export import read_own_tokenizer
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import MetadataValue

_log = logging.getLogger("nspeed")


def tokenizer_metadata(folder: Path, vocab_size: int) -> dict[str, MetadataValue]:
    """Every key that describes the tokenizer in `folder`, for an embedding with `vocab_size` rows."""
    config = Config(read_settings(folder / CONFIG_NAME), str(folder / CONFIG_NAME))
    decoder, generation = decoder_config(config), read_generation_config(folder, config)
    eos_ids = listed_eos_ids(generation, config, decoder)
    # These are read first, as transformers would blame the vocabulary for a damaged one.
    templates = tokenizer_templates(folder)
    if DEFAULT not in templates:
        templates |= processor_templates(folder)
    if own := read_own_tokenizer(folder, vocab_size, templates):
        metadata, templates, beyond = own.metadata, own.chat_templates, own.ids_beyond_rows
        eos_ids += own.eos_ids  # The publishers' chat code stops at tokens that no config lists.
    else:
        tokenizer = load_tokenizer(folder, config)
        metadata = _standard_metadata(folder, tokenizer, {**config.values, **decoder.values}, vocab_size)
        beyond = sum(token_id >= vocab_size for token_id in tokenizer.get_vocab().values())
        eos_ids += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    if beyond:
        _log.warning(
            f"The model's embedding has {vocab_size:,} rows, and {beyond:,} of the tokenizer's ids lie beyond them. "
            "A prompt that holds one of those tokens will be refused."
        )
    metadata |= template_keys(templates)
    # The model can never produce an id that it has no row for.
    eos_ids = [token_id for token_id in dict.fromkeys(eos_ids) if 0 <= token_id < vocab_size]
    metadata[keys.EOS_IDS] = np.array(eos_ids, np.uint32)
    metadata |= llama_cpp_eos_keys(
        eos_ids, get_int(metadata, keys.EOS_ID, None), cast(list[str], metadata[keys.TOKENS])
    )
    if generation.values:
        metadata[keys.GENERATION_CONFIG] = json.dumps(generation.values, separators=(",", ":"))
    return metadata | llama_cpp_sampling_keys(generation.values, vocab_size)


def _standard_metadata(folder: Path, tokenizer: Any, config: dict[str, Any], rows: int) -> dict[str, MetadataValue]:
    # transformers ignores this setting for BPE, where it would drop real spaces.
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    cleans_up = bool(tokenizer.clean_up_tokenization_spaces) and not is_bpe
    return {
        **ggml_vocabulary(folder, tokenizer, config, rows),
        "tokenizer.ggml.clean_spaces": cleans_up,
        keys.TOKENIZER_JSON: tokenizer.backend_tokenizer.to_str(),
        keys.SPECIAL_TOKENS: json.dumps(tokenizer.special_tokens_map, ensure_ascii=False),
        keys.SPLIT_SPECIAL_TOKENS: bool(tokenizer.split_special_tokens),
        keys.CLEAN_UP_SPACES: cleans_up,
    }

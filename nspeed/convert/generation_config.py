"""A checkpoint's generation settings and EOS ids, wherever its configs keep them, and llama.cpp's keys for them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.convert.config import CONFIG_NAME, Config
from nspeed.convert.readers.files import read_json, read_settings
from nspeed.convert.tokenizer.ggml_vocabulary import ENDINGS
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.source import MetadataValue

_log = logging.getLogger("nspeed")

GENERATION_CONFIG_NAME = "generation_config.json"

_DECODER_SECTIONS = ("decoder", "generator", "text_config")
# The fields of transformers' GenerationConfig that bear on which tokens are chosen. Importing the class loads torch.
_SETTINGS = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "early_stopping", "length_penalty", "num_return_sequences", "num_beam_groups", "diversity_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("renormalize_logits", "remove_invalid_values", "token_healing", "guidance_scale", "watermarking_config"),
    *("penalty_alpha", "dola_layers"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
)
_LLAMA_CPP_FLOATS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def read_generation_config(folder: Path, config: Config | None = None) -> Config:
    """As in transformers, generation_config.json is the whole of it, and config.json counts only without that file.

    `config` stands in for the folder's config.json.
    """
    if (path := folder / GENERATION_CONFIG_NAME).exists():
        return Config(read_json(path), str(path))
    if config is None:
        config = Config(read_settings(folder / CONFIG_NAME), str(folder / CONFIG_NAME))
    parts = (decoder_config(config), config)  # The outer one has the last word.
    return Config({name: part.values[name] for part in parts for name in _SETTINGS if part.has(name)}, config.origin)


def decoder_config(config: Config) -> Config:
    """The nested config of the part that writes text, which is empty if there is none."""
    # "decoder" and "generator" may also be plain settings, such as a flag. "text_config" is always a section.
    names = [name for name in _DECODER_SECTIONS if name == "text_config" or isinstance(config.values.get(name), dict)]
    sections = (config.section(name) for name in names if config.values.get(name))
    return next((section for section in sections if section.values), Config({}, ""))


def listed_eos_ids(*configs: Config) -> list[int]:
    found = []
    for config in configs:
        listed = config.values.get("eos_token_id")
        ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
        if not all(type(token_id) is int for token_id in ids):
            raise CheckpointError(
                f"eos_token_id in {config.origin} is {listed!r:.60}, not a whole number or a list of them. "
                "Correct it there."
            )
        found += ids
    return found


def llama_cpp_eos_keys(eos_ids: Sequence[int], first: int | None, tokens: Sequence[str]) -> dict[str, MetadataValue]:
    """GGUF has three keys for ids that end a reply. llama.cpp knows some more by their text, so those come last."""
    ranked = sorted(eos_ids, key=lambda token_id: (token_id != first, tokens[token_id] in ENDINGS))
    names = (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID)
    if missed := [tokens[token_id] for token_id in ranked[len(names) :] if tokens[token_id] not in ENDINGS]:
        _log.info(f"GGUF has no room for all of the EOS ids, so llama.cpp will not stop at {missed!r:.200}.")
    return dict(zip(names, ranked, strict=False))


def llama_cpp_sampling_keys(settings: Mapping[str, Any], rows: int) -> dict[str, MetadataValue]:
    """A value that is not a fit number is left out here, and reported when the model runs."""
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

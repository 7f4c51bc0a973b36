"""The generation settings that a model's publisher gives, as defaults for a caller's options."""

import logging
from typing import Any

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_json
from nspeed.formats.source import Metadata
from nspeed.runtime.options import (
    MODEL_SETTINGS,
    UNSUPPORTED_SETTINGS,
    checked_value,
    named_ids,
)

log = logging.getLogger("nspeed")

_LLAMA_CPP_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
# transformers 4 wrote this default into configs, and took it for no choice of the publisher's.
_UNSET_MAX_LENGTH = 20

# These are gone through after every token, in the thread that all of a server's requests share.
_MOST_STOP_STRINGS, _LONGEST_STOP_STRING = 64, 1000
_MOST_SEQUENCES, _LONGEST_SEQUENCE = 1 << 14, 256


def read_generation_config(metadata: Metadata, vocab_size: int, *, has_encoder: bool = False) -> dict[str, Any]:
    """Options from generation_config.json, or else from llama.cpp's keys. A bad one is skipped, with a warning."""
    stored = {name: metadata[key] for name, key in _LLAMA_CPP_KEYS.items() if key in metadata}
    try:
        stored |= get_json(metadata, keys.GENERATION_CONFIG, {})
    except ModelFileError:
        log.warning("The model's generation_config is damaged, so its settings are not used.")
    settings = {}
    for name in MODEL_SETTINGS:
        try:
            if stored.get(name) is not None:
                settings[name] = _checked(name, stored[name], vocab_size)
        except (OptionError, OverflowError) as error:
            log.warning("The generation setting %s in the model file is not used: %.200s", name, error)
    # A temperature of 0 is advice not to sample, which a caller who samples has declined.
    if settings.get("temperature") == 0:
        del settings["temperature"]
    # A decoder's max_length counts the prompt. Publishers give the context's size there, not a reply's.
    if not has_encoder or settings.get("max_length") == _UNSET_MAX_LENGTH:
        settings.pop("max_length", None)
    return settings


def _checked(name: str, stored: Any, vocab_size: int) -> Any:
    if name in UNSUPPORTED_SETTINGS:
        return stored != 1 if name == "guidance_scale" else bool(stored)  # Whether it is on.
    if name == "top_k" and str(stored) == "-1":
        return 0  # Servers and llama.cpp write that for no limit.
    if name in ("suppress_tokens", "begin_suppress_tokens") and isinstance(stored, list):
        # As in transformers, an id that the model lacks suppresses nothing.
        stored = [token for token in stored if type(token) is not int or 0 <= token < vocab_size]
    value = checked_value(name, stored)
    if (highest := max(named_ids(name, value), default=0)) >= vocab_size:
        raise OptionError(f"it has {highest}, and the model's ids end at {vocab_size - 1}.")
    if name in ("max_new_tokens", "max_length") and value < 1 + (name == "max_length"):
        raise OptionError(f"{value} is no length for a reply.")
    if name == "stop_strings":
        _check_size(value, _MOST_STOP_STRINGS, _LONGEST_STOP_STRING)
    elif name in ("bad_words_ids", "sequence_bias"):
        _check_size(value if name == "bad_words_ids" else dict(value), _MOST_SEQUENCES, _LONGEST_SEQUENCE)
    return value


def _check_size(entries: Any, most: int, longest: int) -> None:
    if len(entries) > most or any(len(entry) > longest for entry in entries):
        raise OptionError(f"the limit is {most:,} entries, each with a length of up to {longest:,}.")

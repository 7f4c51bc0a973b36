"""The sampling settings that a model's publisher recommends."""

import logging
from typing import Any

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.json_keys import get_json
from nspeed.formats.source import Metadata
from nspeed.runtime.option_checks import checked_value

log = logging.getLogger("nspeed")

_LLAMA_CPP_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_SETTINGS = (*_LLAMA_CPP_KEYS, "no_repeat_ngram_size")


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """Options from generation_config.json, or else from llama.cpp's keys. A bad one is skipped, with a warning."""
    stored = {name: metadata[key] for name, key in _LLAMA_CPP_KEYS.items() if key in metadata}
    try:
        stored |= get_json(metadata, keys.GENERATION_CONFIG, {})
    except ModelFileError:
        log.warning("The model's generation_config is damaged, so its sampling settings are not used.")
    defaults = {}
    for name in _SETTINGS:
        value = stored.get(name)
        # A temperature of 0 is advice not to sample, which a caller who samples has declined.
        if value is None or (name == "temperature" and str(value) in ("0", "0.0")):
            continue
        try:
            # Servers and llama.cpp write -1 for no limit.
            defaults[name] = checked_value(name, 0 if name == "top_k" and str(value) == "-1" else value)
        except (OptionError, OverflowError) as error:
            log.warning("The sampling setting %s in the model file is not used: %.200s", name, error)
    return defaults

"""A checkpoint's generation settings and EOS ids, wherever its configs keep them."""

from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.files import read_json
from nspeed.errors import CheckpointError

_FILE_NAME = "generation_config.json"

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


def read_generation_config(folder: Path, config: Config) -> Config:
    """As in transformers, generation_config.json holds all the settings. `config` counts only without that file."""
    if (path := folder / _FILE_NAME).exists():
        return Config(read_json(path), str(path))
    parts = (decoder_config(config), config)  # The outer config takes precedence.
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

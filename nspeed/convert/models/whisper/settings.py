"""Whisper's feature settings and special tokens, from the files beside its config."""

import importlib
import json
from pathlib import Path
from typing import Any

from nspeed.convert.config import Config, optional_config
from nspeed.convert.generation_config import read_generation_config
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_ints, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.whisper.settings import FRAMES_PER_ROW, SpeechSettings

_MULTILINGUAL_VOCABULARY = 51865
_MULTILINGUAL_NO_TIMESTAMPS = 50363  # Unlike the vocabulary's size, this id stays when words are added.


def _extractor(folder: Path) -> Config:
    """A checkpoint without these settings gets transformers' defaults."""
    processor = optional_config(folder / "processor_config.json")
    nested = processor.section("feature_extractor").values
    return Config(nested, processor.origin) if nested else optional_config(folder / "preprocessor_config.json")


def _features(config: Config, extractor: Config) -> dict[str, Any]:
    mels, frames = config.count("num_mel_bins", 80), FRAMES_PER_ROW * config.count("max_source_positions", 1500)
    rate, hop = extractor.count("sampling_rate", 16000), extractor.count("hop_length", 160)
    if extractor.count("feature_size", mels) != mels:
        extractor.refuse("feature_size", f"the model takes {mels} mels")
    if extractor.has("chunk_length") and extractor.positive("chunk_length") * rate // hop != frames:
        extractor.refuse("chunk_length", f"the model takes {frames} frames")
    for key, off in (("dither", 0), ("padding_value", 0), ("padding_side", "right"), ("do_normalize", False)):
        extractor.require(key, off)
    fft_length = extractor.count("n_fft", 400)
    return {"sampling_rate": rate, "fft_length": fft_length, "hop_length": hop, "mels": mels, "window_frames": frames}


def _bare(text: str) -> str:
    return text.lower().removeprefix("<|").removesuffix("|>")


def _forced_ids(generation: Config, holder: Config) -> list[int]:
    """Older configs state a fine-tune's language and task as forced ids, which give way to the newer settings."""
    pairs = [] if generation.has("language") or generation.has("task") else holder.values.get("forced_decoder_ids")
    return [token for _, token in pairs or [] if token is not None]


def _languages(generation: Config, forced: list[int], added: dict[str, int], no_timestamps: int) -> dict[str, Any]:
    is_likely = generation.has("lang_to_id") or no_timestamps >= _MULTILINGUAL_NO_TIMESTAMPS
    # An English model too may have been tuned with a language and a task in its prompt.
    if not generation.flag("is_multilingual", is_likely) and not forced:
        return {"languages": {}, "language_names": {}, "tasks": {}, "language": None, "task": "transcribe"}
    names = importlib.import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE

    def ids(key: str, usual: Any) -> dict[str, int]:
        listed = generation.section(key).values or {text: added[text] for text in added if text[2:-2] in usual}
        return {_bare(text): token for text, token in listed.items()}

    languages, tasks = ids("lang_to_id", set(names.values())), ids("task_to_id", ("transcribe", "translate"))
    # A language that a fine-tune added comes after Whisper's own special tokens, and may be listed nowhere.
    if forced and forced[0] > no_timestamps:
        languages |= {_bare(text): token for text, token in added.items() if token == forced[0]}
    language = generation.text("language", next((code for code in languages if languages[code] in forced), ""))
    language = _bare(language)
    return {
        "languages": languages,
        "language_names": {name: code for name, code in names.items() if code in languages},
        "tasks": tasks,
        "language": names.get(language, language) or None,
        "task": generation.text("task", next((task for task in tasks if tasks[task] in forced), "transcribe")),
    }


def _tokens(config: Config, generation: Config, tokenizer: Metadata) -> dict[str, Any]:
    document = json.loads(get_str(tokenizer, keys.TOKENIZER_JSON))
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    no_timestamps = generation.token_id("no_timestamps_token_id", added.get("<|notimestamps|>"))
    vocab_size = config.count("vocab_size", _MULTILINGUAL_VOCABULARY)

    def listed(key: str) -> list[int]:
        ids = generation.values.get(key) or []
        return [token for token in ids if 0 <= token < vocab_size]

    holder = generation if generation.has("forced_decoder_ids") else config
    forced = [token for token in _forced_ids(generation, holder) if token != no_timestamps]
    spoken = _languages(generation, forced, added, no_timestamps)
    if set(forced) - {*spoken["languages"].values(), *spoken["tasks"].values()}:
        raise CheckpointError(
            f"forced_decoder_ids in {holder.origin} has ids that are not a language, a task or <|notimestamps|>. "
            "Set language and task in generation_config.json instead, or remove it."
        )
    return {
        "end": get_ints(tokenizer, keys.EOS_IDS)[0],
        "no_timestamps": no_timestamps,
        "no_speech": no_timestamps - 1,
        "previous": generation.token_id("prev_sot_token_id", no_timestamps - 2),
        "suppressed": listed("suppress_tokens"),
        "suppressed_first": listed("begin_suppress_tokens"),
        "latest_first_timestamp": generation.token_id("max_initial_timestamp_index", vocab_size),
        **spoken,
    }


def speech_metadata(config: Config, folder: Path, tokenizer: Metadata) -> Metadata:
    features, generation = _features(config, _extractor(folder)), read_generation_config(folder, config)
    try:
        settings = SpeechSettings(**features, **_tokens(config, generation, tokenizer))
        if settings.is_valid(config.count("vocab_size", _MULTILINGUAL_VOCABULARY)):
            return settings.to_metadata()
    except (TypeError, ValueError, IndexError):
        pass
    raise CheckpointError(
        f"The audio settings, special tokens, language or task in {folder} do not fit the model. "
        "Check preprocessor_config.json and generation_config.json against the base model's."
    )

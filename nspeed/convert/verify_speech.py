"""What --verify plays to a speech model, and what transformers makes of it."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.speech.settings import SpeechSettings


def probe_sound(settings: SpeechSettings) -> Floats:
    """A rising tone that pulses, over a little noise, so that every mel has something to show."""
    time = np.arange(settings.window_frames * settings.hop_length // 8) / settings.sampling_rate
    tone = np.sin(2 * np.pi * (100 + 600 * time) * time) * np.sin(2 * np.pi * 2 * time) ** 2
    return np.asarray(0.3 * tone + np.random.default_rng(0).normal(0, 0.01, len(time)), np.float32)


def heard_logits(torch: Any, model: Any, folder: Path, sound: Floats, token_ids: Sequence[int]) -> Floats:
    extractor_class = importlib.import_module("transformers").WhisperFeatureExtractor
    try:
        extractor = extractor_class.from_pretrained(folder)
    except OSError:  # The checkpoint has none, and conversion took the defaults too.
        extractor = extractor_class(model.config.num_mel_bins)
    length = 2 * model.config.max_source_positions * extractor.hop_length
    heard = extractor(sound, sampling_rate=extractor.sampling_rate, max_length=length, return_tensors="pt")
    with torch.no_grad():
        logits: Floats = model(heard.input_features, decoder_input_ids=torch.tensor([token_ids])).logits[0].numpy()
    return logits

"""Random Whisper models against transformers: features, logits, tokens and segments."""

from contextlib import closing

import numpy as np
import pytest
import torch

import nspeed
from nspeed.convert.verification.verify import verify
from nspeed.runtime.whisper.features import Spectrogram
from support.models.speech import IDS, WhisperOracle, babble, tiny_whisper, without_end

VARIANTS = {
    "multilingual": {},
    "english": {"multilingual": False},
    "turbo": {"mels": 128, "decoder_layers": 1, "tie_word_embeddings": False},
}
PREFIX = [IDS["<|startoftranscript|>"], 5, 77, 130, 9]


@pytest.fixture(scope="module", params=VARIANTS)
def pair(request, tmp_path_factory):
    folder = tiny_whisper(tmp_path_factory.mktemp("whisper"), **VARIANTS[request.param])
    with nspeed.load(nspeed.convert_model(folder, folder / "f32.gguf"), threads=1) as model:
        yield model, WhisperOracle(folder)


@pytest.mark.parametrize("seconds", [0.003, 0.61, 1, 3.4567, 21.01])
def test_features(pair, seconds):
    model, oracle = pair
    expected = oracle.features(samples := babble(seconds))[0].numpy().T
    with closing(Spectrogram(samples, model.speech.settings)) as sound:
        found = np.concatenate([sound.window(first) for first in range(0, len(expected), 100)])
    np.testing.assert_allclose(found, np.pad(expected, ((0, -len(expected) % 100), (0, 0))), rtol=0, atol=1e-4)


def test_logits_at_f32_and_int8(pair, tmp_path):
    model, oracle = pair
    expected = oracle.logits(samples := babble(0.9), PREFIX)
    np.testing.assert_allclose(model.logits(PREFIX, audio=samples), expected, rtol=0, atol=1e-4)
    small = nspeed.quantize_model(model.path, tmp_path / "int8.gguf", weight_dtype="int8", threads=1)
    with nspeed.load(small, threads=1) as quantized:
        error = np.linalg.norm(quantized.logits(PREFIX, audio=samples) - expected) / np.linalg.norm(expected)
    assert 1e-4 < error < 0.08
    assert verify(model.path, model.path.parent).ok


@pytest.mark.parametrize("beams", [1, 3])
def test_tokens_and_segments_of_a_long_recording(pair, beams):
    model, oracle = pair
    found = model.transcribe(samples := babble(2.2), num_beams=beams, max_new_tokens=12)
    ids, segments = oracle.generate(samples, return_timestamps=True, num_beams=beams, max_new_tokens=12)
    assert without_end(found.token_ids) == ids
    assert len(found) > 1
    expected = [(round(min(start, 2.2), 3), round(min(end, 2.2), 3), without_end(own)) for start, end, own in segments]
    assert all((one.start, one.end, one.token_ids) in expected for one in found)


def test_language_task_and_prompt(pair):
    model, oracle = pair
    samples, words = babble(0.8), list(range(IDS["<|notimestamps|>"] + 1, model.engine.vocab_size))
    options = {"language": "German", "task": "translate"} if model.speech.settings.languages else {}
    hint = torch.tensor([IDS["<|startofprev|>"], *model.tokenizer.encode(" Ada", False)])

    def no_timestamps(ids, scores):  # Unasked for, a trained model gives none.
        scores[..., words] = -np.inf
        return scores

    for prompt, more in ((None, {}), ("Ada", {"prompt_ids": hint})):
        for given in ({}, options):
            found = model.generate(prompt, audio=samples, max_new_tokens=8, logits_processor=no_timestamps, **given)
            ids, _ = oracle.generate(samples, max_new_tokens=8, logits_processor=[no_timestamps], **given, **more)
            assert without_end(found.token_ids) == ids

"""Published Whisper models on real speech, against transformers."""

import re

import numpy as np
import pytest

import nspeed
from nspeed.media import audio
from support.models.speech import RATE, WhisperOracle, without_end

JFK = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
END = 50257


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.fixture(scope="module")
def clips(shared_data):
    return {path.stem: audio.read(path, RATE) for path in sorted((shared_data / "speech").iterdir())}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("openai/whisper-tiny", marks=pytest.mark.slow),
        pytest.param("openai/whisper-base", marks=pytest.mark.large),
    ],
)
def real(request, tmp_path_factory):
    path = nspeed.convert_model(request.param, tmp_path_factory.mktemp("whisper") / "f32.gguf")
    with nspeed.load(path) as model:
        yield model, WhisperOracle(request.param)


@pytest.fixture(scope="module")
def int8(real):
    path = real[0].path
    with nspeed.load(nspeed.quantize_model(path, path.with_name("int8.gguf"), weight_dtype="int8")) as model:
        yield model


def assert_same_tokens(real, samples, **options):
    found = real[0].generate(audio=samples, **options)
    assert without_end(found.token_ids, END) == real[1].generate(samples, **options)[0]
    return found


def test_tokens_are_those_of_transformers(real, clips):
    found = assert_same_tokens(real, clips["jfk"], language="en")
    assert words(found.text) == JFK


@pytest.mark.parametrize(
    ("clip", "options", "language"),
    [
        ("english", {}, "en"),
        ("chinese", {}, "zh"),
        ("chinese", {"language": "zh", "task": "translate"}, "zh"),
        ("jfk", {"language": "en", "num_beams": 5, "return_timestamps": True}, "en"),
    ],
)
def test_other_clips_and_modes(real, clips, clip, options, language):
    assert assert_same_tokens(real, clips[clip], **options).language == language


def test_a_long_recording(real, clips):
    samples = np.concatenate([clips["jfk"], clips["english"], clips["jfk"], clips["jfk"]])
    found = assert_same_tokens(real, samples, language="en", return_timestamps=True)
    assert found[-1].end > 33


def test_int8_transcribes(int8, clips):
    assert words(int8.transcribe(clips["jfk"]).text) == JFK
    assert words(int8.transcribe(clips["english"]).text) in ("1 2 3", "one two three")


def test_the_default_format_keeps_the_transcripts_of_noisy_speech(real, clips):
    random, jfk = np.random.default_rng(0), clips["jfk"]
    noisy = [jfk + random.normal(0, jfk.std() * 10 ** (-snr_db / 20), len(jfk)) for snr_db in (5, 0)]
    path, options = real[0].path, {"audio": noisy, "language": "en", "max_new_tokens": 40}
    with nspeed.load(nspeed.quantize_model(path, path.with_name("default.gguf"))) as model:
        assert model.path.stat().st_size < 0.55 * path.stat().st_size
        found = [words(one.text) for one in model.generate(**options)]
    assert all(found) and found == [words(one.text) for one in real[0].generate(**options)]


@pytest.mark.parametrize("level", [0, 3e-4, 1e-2])
def test_silence_and_hiss_give_no_text(int8, level):
    assert int8.generate(audio=np.random.default_rng(0).normal(0, level, 5 * RATE)).text == ""

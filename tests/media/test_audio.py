"""Sound in any format, rate and layout becomes the same mono samples, and bad sound gets a message."""

import io
import tracemalloc

import numpy as np
import pytest
import soundfile

from nspeed import InputError
from nspeed.media import audio


def tone(rate, seconds=1):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def encoded(samples, rate, form="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=form, **options)
    return file.getvalue()


def assert_is_the_tone(samples, tolerance):
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[800:15200], tone(16000)[800:15200], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("form", "rate", "channels"),
    [("WAV", 8000, 1), ("WAV", 96000, 6), ("FLAC", 22050, 2), ("AIFF", 16000, 2), ("MP3", 44100, 2), ("OGG", 48000, 2)],
)
def test_files(tmp_path, form, rate, channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    (path := tmp_path / "no suffix").write_bytes(data := encoded(np.outer(tone(rate), gains), rate, form))
    for given in (path, str(path), data, io.BytesIO(data)):
        assert_is_the_tone(audio.read(given, 16000), 0.03 if form in ("MP3", "OGG") else 1e-3)


def test_samples():
    stereo = np.outer(tone(44100), [0.5, 1.5])
    for given in (tone(16000), (stereo, 44100), (stereo.T, 44100), ((tone(8000) * 32768).astype(np.int16), 8000)):
        assert_is_the_tone(audio.read(given, 16000), 1e-3)


def test_floats_have_headroom_and_too_little_level_is_reported(caplog):
    assert_is_the_tone(audio.read(tone(16000) * 30, 16000) / 30, 1e-6)
    assert not audio.read(np.zeros(99), 16000).any() and not caplog.text
    audio.read(tone(16000) / 32768, 16000)
    assert "too quiet to hear" in caplog.text


@pytest.mark.parametrize("gains", [[1, -1], [0.9, -1.2], [1, 1, -1, -1]])
def test_channels_that_cancel_are_heard(gains):
    samples = np.outer(tone(16000), gains)
    for given in (samples, samples.T, encoded(samples, 16000)):
        assert_is_the_tone(audio.read(given, 16000), 1e-3)


def test_channels_that_cancel_for_a_while_or_in_part():
    shared = 0.25 * tone(32000)[:16000]
    samples = np.vstack([np.outer(tone(16000), [1, 1]), np.outer(tone(16000), [1, -1]) + shared[:, None]])
    np.testing.assert_allclose(audio.read(samples, 16000), tone(16000, 2) + np.r_[0 * shared, shared / 3], atol=1e-6)


def test_unrelated_channels_are_averaged():
    samples = np.random.default_rng(0).normal([0.3, -0.3], 0.1, (32000, 2))  # Their offsets are no sound.
    np.testing.assert_allclose(audio.read(samples, 16000), samples.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b"", "is empty"),
        (encoded(np.zeros(0), 16000), "no samples"),
        (np.zeros(0), "no samples"),
        (b"RIFF" + bytes(range(200)), "damaged"),
        (encoded(tone(16000, 3), 16000, "FLAC")[:9000], "cut short"),
        (encoded(np.array([0, np.nan]), 16000, subtype="FLOAT"), "not numbers"),
        (encoded(np.zeros(90_000), 1), "too long: it lasts 25 hours"),
        ("no such file.wav", "No such file"),
        ("https://me:secret@localhost/a.wav?key=1", "^https://localhost/a.wav is a web address"),
        ("data:audio/wav;base64," + "A" * 4000, "^The audio is damaged"),
        ((np.zeros(9), 0), "sampling rate"),
        ((np.zeros(9), 44.1), "rate in Hz"),
        (np.array([0, np.inf]), "infinite"),
        (tone(16000) * 32768, "full scale is 1"),
        (encoded(tone(16000) * 2**31, 16000, subtype="FLOAT"), "full scale is 1"),
        ((tone(16000) * 32768).astype(np.int32), "16-bit values in an int32 array"),
        (np.ones((80, 3000)), "samples rather than features"),
        ({"a": 1}, "must be a path"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_audio(given, words):
    with pytest.raises(InputError, match=words):
        audio.read(given, 16000)


def test_memory_does_not_follow_the_length(tmp_path):
    peaks = []
    for seconds in (30, 300):
        soundfile.write(path := tmp_path / "long.wav", np.zeros(8000 * seconds, np.int16), 8000)
        tracemalloc.start()
        assert sum(map(len, audio.blocks(path, 16000))) == 16000 * seconds
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]

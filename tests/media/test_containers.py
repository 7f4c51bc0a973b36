"""A sound file is heard to its end whatever its header says, and never leads to another file or to a URL."""

import io
import os
import socket
import struct

import av
import numpy as np
import pytest
import soundfile

from nspeed import InputError
from nspeed.media import audio, containers

RATE = 16000
LOW, HIGH = 440, 1000
ID3 = b"ID3\3\0\0\0\2\0\0" + np.random.default_rng(0).bytes(2 << 14)  # As large as a small cover picture.


def tone(hz, rate=RATE, channels=1):
    return np.outer(0.4 * np.sin(2 * np.pi * hz * np.arange(rate) / rate), np.ones(channels)).astype(np.float32)


def encoded(form, hz=LOW, rate=RATE, channels=1, samples=None, **options):
    """libsndfile writes these, so the reader's library has no part in them."""
    samples = tone(hz, rate, channels) if samples is None else samples
    soundfile.write(file := io.BytesIO(), samples, rate, format=form, **options)
    return file.getvalue()


def muxed(form, codec, *tracks, default=None, title="Title"):
    """Each track has a tone for each of its seconds, or None for a gap."""
    with av.open(file := io.BytesIO(), "w", format=form) as container:
        container.metadata["title"] = title
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        for stream, track in zip(streams, tracks, strict=True):
            for second, hz in enumerate(track):
                if hz:
                    frame = av.AudioFrame.from_ndarray(tone(hz).T.copy(), "fltp", "mono")
                    frame.rate, frame.pts = RATE, second * RATE
                    container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return file.getvalue()


def with_size(data, after, size, layout="<I"):
    at = data.index(after) + len(after)
    return data[:at] + struct.pack(layout, size) + data[at + struct.calcsize(layout) :]


def assert_heard(data, *tones, peak=0.55):
    """Lossy codecs pad a file by up to a fifth of a second."""
    samples = audio.read(data, RATE)
    assert -0.05 < len(samples) / RATE - len(tones) < 0.2 * len(tones)
    middles = [samples[second * RATE + 6000 :][:8000] for second in range(len(tones))]
    assert [2 * np.abs(np.fft.rfft(one)).argmax() for one in middles] == list(tones)
    assert np.abs(samples).max() < peak


@pytest.mark.parametrize("form", ["WAV", "RF64", "AIFF", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (44100, 2)])
def test_joined_files(form, rate, channels):
    assert_heard(encoded(form) + encoded(form, HIGH, rate, channels), LOW, HIGH)


@pytest.mark.parametrize(("form", "codec"), [("ipod", "aac"), ("adts", "aac"), ("webm", "libopus"), ("ogg", "libopus")])
def test_what_phones_and_browsers_record(form, codec):
    assert_heard(first := muxed(form, codec, [LOW]), LOW)
    assert_heard(first + muxed(form, codec, [HIGH]), LOW, HIGH)


@pytest.mark.parametrize("before", [-30, -6, -1, 0])
def test_a_header_at_the_edge_of_a_scanned_block(before):
    first = encoded("WAV", samples=np.zeros(containers._SCAN_BYTES - 44 + before), subtype="PCM_U8")
    first = first[: containers._SCAN_BYTES + before]
    assert len(audio.read(first + encoded("WAV"), RATE)) == len(first) - 44 + RATE


def test_tags_between_joined_mp3_files():
    # Bytes of the picture may pass for a frame, which clicks.
    assert_heard(ID3 + encoded("MP3") + b"TAG" + bytes(125) + ID3 + encoded("MP3", HIGH), LOW, HIGH, peak=np.inf)


def test_a_variable_bit_rate_without_a_xing_frame():
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, (RATE, 1))
    data = encoded("MP3", samples=np.vstack([noise, tone(LOW), tone(HIGH)]), bitrate_mode="VARIABLE")
    bare = data[data.index(b"\xff\xf3", data.index(b"Xing") + 200) :]
    assert b"Xing" not in bare
    assert len(audio.read(bare, RATE)) >= 3 * RATE


@pytest.mark.parametrize("size", [0, 8, 1001, 2**31 - 1, 2**32 - 1])
@pytest.mark.parametrize(
    ("form", "options", "after", "layout"),
    [
        ("WAV", {}, b"data", "<I"),
        ("WAV", {"subtype": "FLOAT"}, b"data", "<I"),
        ("WAV", {"subtype": "PCM_24", "endian": "BIG"}, b"data", ">I"),
        ("AIFF", {}, b"SSND", ">I"),
        ("RF64", {}, None, "<Q"),
    ],
)
def test_a_wrong_size_loses_no_sample(form, options, after, layout, size):
    data = encoded(form, channels=2, **options)
    expected = soundfile.read(io.BytesIO(data), dtype="float32")[0][:, 0]
    np.testing.assert_array_equal(audio.read(with_size(data, after or data[:28], size, layout), RATE), expected)


@pytest.mark.parametrize(
    "tail", [b"LIST\4\0\0\0INFO", b"odd \3\0\0\0abccue \4\0\0\0\0\0\0\0", b"TAG" + b"x" * 125, ID3], ids=range(4)
)
def test_chunks_and_tags_after_the_samples_are_not_sound(tail):
    assert len(audio.read(encoded("WAV") + tail, RATE)) == RATE


def test_a_flac_header_with_too_few_samples():
    data = encoded("FLAC")
    assert_heard(with_size(data, data[:22], 1000, ">I"), LOW)


def test_a_file_that_is_cut_short_is_heard_that_far():
    assert len(audio.read(encoded("WAV")[: 44 + 2 * 8192 + 1], RATE)) == 8192


def test_a_gap_keeps_the_times_after_it(caplog):
    samples = audio.read(muxed("matroska", "pcm_f32le", [LOW, None, None, HIGH]), RATE)
    np.testing.assert_array_equal(samples, np.vstack([tone(LOW), np.zeros((2 * RATE, 1)), tone(HIGH)])[:, 0])
    assert "gaps of 2.0 s" in caplog.text


def test_of_several_tracks_only_the_default_is_taken():
    assert_heard(muxed("matroska", "flac", [LOW], [HIGH], default=1), HIGH)
    with pytest.raises(InputError, match="2 sound tracks"):
        audio.read(muxed("ogg", "libopus", [LOW], [HIGH]), RATE)


def test_a_tag_in_another_encoding():
    assert_heard(muxed("wav", "pcm_s16le", [LOW], title="Gruss").replace(b"Gruss", b"Gr\xfc\xdfe"), LOW)


def test_sound_that_cannot_be_recovered_is_refused():
    flac, caf = encoded("FLAC"), encoded("CAF")
    for data in (flac[:3000] + bytes(300) + flac[3300:], with_size(caf, b"data", 1024, ">Q"), flac + flac[:20]):
        with pytest.raises(InputError, match="damaged"):
            audio.read(data, RATE)


def test_random_damage_gives_sound_or_a_message():
    random = np.random.default_rng(0)
    files = [encoded(form) for form in ("WAV", "AIFF", "FLAC", "MP3", "OGG")]
    for data in [*files, muxed("ipod", "aac", [LOW]), muxed("webm", "libopus", [LOW])]:
        for _ in range(int(os.environ.get("NSPEED_MUTATIONS", 24))):
            damaged = np.frombuffer(data, np.uint8).copy()
            places = random.integers(-600, 100, 4) if random.random() < 0.5 else random.integers(0, 60, 2)
            damaged[places] = random.integers(0, 256, len(places))
            try:
                assert np.isfinite(audio.read(damaged.tobytes(), RATE, max_seconds=10)).all()
            except InputError as error:
                assert str(error).startswith("The audio ")


def with_reference(name):
    """A QuickTime file whose track says that its samples are in the file `name`, in the same folder."""
    data, path = muxed("mov", "pcm_s16le", [HIGH]), f"disk:folder:{name}".encode()
    alias = bytes(10) + b"\4disk".ljust(28, b"\0") + bytes(12) + bytes(64) + bytes(16) + struct.pack(">hh", 1, 1)
    alias += bytes(16) + struct.pack(">hh", 2, len(path)) + path + bytes(len(path) % 2) + struct.pack(">hh", -1, 0)
    at = data.index(b"dref") + 12
    data = data[:at] + struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias + data[at + 12 :]
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = data.rindex(box) - 4
        data = data[:at] + struct.pack(">I", struct.unpack_from(">I", data, at)[0] + len(alias)) + data[at + 4 :]
    return data


def test_a_track_that_lies_in_another_file_is_not_followed(tmp_path):
    (tmp_path / "other.mov").write_bytes(muxed("mov", "pcm_s16le", [LOW]))
    (path := tmp_path / "talk.mov").write_bytes(with_reference("other.mov"))
    with av.open(str(path), options={"enable_drefs": "1"}) as willing:
        assert sum(frame.samples for frame in willing.decode(audio=0)) == RATE
    with pytest.raises(InputError, match="no samples"):
        audio.read(path, RATE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("talk.wav", "ffconcat version 1.0\nfile other.mp3\n"),
        ("talk.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/other.mp3\n#EXT-X-ENDLIST\n"),
        ("talk.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.mp3\n#EXT-X-ENDLIST\n"),
    ],
    ids=["concat", "hls", "hls-url"],
)
def test_playlists_are_refused(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded("MP3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        (path := tmp_path / name).write_text(text.format(folder=tmp_path, port=port))
        for given in (path, name, path.read_bytes()):
            with pytest.raises(InputError, match="or is not WAV"):
                audio.read(given, RATE)
        for url in ("concat:other.mp3|other.mp3", "file:other.mp3", f"tcp://127.0.0.1:{port}"):
            with pytest.raises(InputError, match="No such file"):
                audio.read(url, RATE)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

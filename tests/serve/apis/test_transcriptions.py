import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionVerbose

import nspeed
from nspeed.runtime.whisper import features
from nspeed.serve import service, transport
from nspeed.serve.apis import transcriptions
from nspeed.serve.models import model_entry
from support.models.speech import RATE, babble, tiny_whisper
from support.serving import serving, serving_models, wait_until, watched_steps

PATH = "/v1/audio/transcriptions"


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, RATE, format="WAV")
    return file.getvalue()


SHORT, LONG = wav(babble(0.9)), wav(babble(2.5, seed=1))


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    folder = tiny_whisper(tmp_path_factory.mktemp("whisper"))
    with serving(nspeed.convert_model(folder, folder / "f32.gguf"), api_key="sesame") as running:
        yield running


def transcribe(served, data=LONG, **options):
    return served.client.audio.transcriptions.create(model="whisper-1", file=("a.wav", data), **options)


@pytest.mark.parametrize("data", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("options", [{}, {"language": "de", "prompt": "Bo"}])
def test_the_text_is_what_generate_gives(hearing, data, options):
    expected = hearing.model.generate(options.get("prompt"), audio=data, language=options.get("language")).text
    assert transcribe(hearing, data, **options).text == expected != ""
    assert transcribe(hearing, data, response_format="text", **options) == f"{expected}\n"
    *deltas, done = transcribe(hearing, data, stream=True, **options)
    assert "".join(event.delta for event in deltas) == done.text == expected


def test_segments_and_subtitles(hearing):
    expected = hearing.model.transcribe(LONG, logprobs=True)
    reply = transcribe(hearing, response_format="verbose_json", timestamp_granularities=["segment"])
    reply = TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.text, reply.language, reply.duration) == (expected.text, expected.language, 2.5)
    assert [(one.start, one.end, one.text) for one in reply.segments] == [
        (one.start, one.end, one.text) for one in expected
    ]
    assert reply.segments[0].avg_logprob == pytest.approx(np.mean(expected.logprobs[: len(expected[0].token_ids)]))
    assert reply.segments[0].seek == 0 < reply.segments[-1].seek
    assert transcribe(hearing, response_format="srt") == expected.srt()
    assert transcribe(hearing, response_format="vtt") == expected.vtt()


def test_recordings_at_once_give_what_they_give_alone(hearing):
    alone = [transcribe(hearing, data).text for data in (SHORT, LONG)]
    with ThreadPoolExecutor() as pool, watched_steps(hearing.model, held=True) as (steps, permits):
        replies = [pool.submit(transcribe, hearing, data) for data in (SHORT, LONG)]
        wait_until(lambda: hearing.sequences() == 2)
        permits.release(10**4)
        assert [reply.result().text for reply in replies] == alone
    assert max(map(len, steps)) == 2
    hearing.assert_no_page_is_held()


def test_the_default_limit_admits_25_mb_and_silence_has_no_text(hearing):
    soundfile.write(file := io.BytesIO(), np.zeros((420_000, 8)), 48_000, "DOUBLE", format="WAV")
    assert len(file.getvalue()) > 25 * 2**20
    assert transcribe(hearing, file.getvalue()).text == ""
    assert [event.text for event in transcribe(hearing, wav(np.zeros(RATE)), stream=True)] == [""]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": b"Not a sound"}, "The audio"),
        ({"language": "klingon"}, "klingon"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"known_speaker_names": ["a"]}, "known_speaker_names"),
        ({"extra_body": {"task": "translate"}}, "task"),
        ({"temperature": "nan"}, "temperature"),
        ({"stream": True, "response_format": "srt"}, "stream"),
    ],
)
def test_what_cannot_be_honoured_is_named(hearing, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        transcribe(hearing, **options)


@pytest.mark.parametrize(
    ("limit", "value", "words"), [("_MOST_HOURS", 2 / 3600, "lasts more"), ("_MOST_CPU_SECONDS", -1, "to decode")]
)
def test_a_recording_has_limits_beside_its_size(hearing, monkeypatch, limit, value, words):
    monkeypatch.setattr(transcriptions, limit, value)
    with pytest.raises(openai.BadRequestError, match=words):
        transcribe(hearing)


def test_recordings_have_a_limit_together(hearing, monkeypatch):
    monkeypatch.setattr(service, "_MOST_AUDIO_HOURS", 4 / 3600)
    with ThreadPoolExecutor() as pool:
        with watched_steps(hearing.model, held=True):
            first = pool.submit(transcribe, hearing)
            wait_until(hearing.sequences)
            with pytest.raises(openai.RateLimitError, match="recordings"):
                transcribe(hearing)
        assert first.result().text == transcribe(hearing).text


def test_decoding_ends_when_the_client_hangs_up(hearing, monkeypatch):
    begun, ended = threading.Event(), threading.Event()

    def endless(audio, rate):
        begun.set()
        try:
            yield from itertools.repeat(np.zeros(0, np.float32))
        finally:
            ended.set()

    monkeypatch.setattr(features.sound, "blocks", endless)
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    with hearing.http.stream("POST", PATH, files={"file": SHORT}, data={"stream": "true"}):
        assert begun.wait(60)
    assert ended.wait(60)


def test_a_body_that_is_no_whole_form(hearing, caplog):
    request = hearing.http.build_request("POST", PATH, files={"file": SHORT}, data={"language": "de"})
    kind, form = request.headers["content-type"], request.read()
    for content_type, data in [
        (kind, form[:-500]),
        (kind, b"junk"),
        ("multipart/form-data", form),
        ("text/plain", form),
        (kind, form.replace(b"Content-Type: application/octet-stream", b"Content-Transfer-Encoding: private")[:-500]),
    ]:
        assert hearing.http.post(PATH, content=data, headers={"content-type": content_type}).status_code == 400
    assert hearing.http.post(PATH, files=[("a[]", ("a", b"1")), ("a[]", (None, "2"))]).status_code == 400
    assert caplog.messages == []


def test_a_speech_model_shares_a_server_and_its_options_with_a_text_model(hearing, f32_file, tmp_path):
    options = {"threads": 1, "context_length": 500, "prompt_cache": tmp_path}
    files = {"tiny": f32_file, "whisper-1": hearing.model.path}
    with serving_models([model_entry(name, str(path), options) for name, path in files.items()]) as both:
        cards = [(card.task, card.max_model_len) for card in both.client.models.list()]
        assert cards == [("text", 500), ("transcription", 40)]
        assert transcribe(both).text == transcribe(hearing).text


def test_each_kind_of_model_points_to_the_other(hearing, served):
    with pytest.raises(openai.BadRequestError, match=PATH):
        hearing.chat()
    with pytest.raises(openai.BadRequestError, match="Whisper"):
        transcribe(served)

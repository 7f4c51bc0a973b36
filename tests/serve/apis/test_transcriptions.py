import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionVerbose

import nspeed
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
        ({"temperature": "nan"}, "temperature"),
        ({"stream": True, "response_format": "srt"}, "stream"),
    ],
)
def test_what_cannot_be_honoured_is_named(hearing, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        transcribe(hearing, **options)


def test_a_body_that_is_no_whole_form(hearing):
    request = hearing.http.build_request("POST", PATH, files={"file": SHORT}, data={"language": "de"})
    kind, form = request.headers["content-type"], request.read()
    for content_type, data in [
        (kind, form[:-500]),
        (kind, b"junk"),
        ("multipart/form-data", form),
        ("text/plain", form),
    ]:
        assert hearing.http.post(PATH, content=data, headers={"content-type": content_type}).status_code == 400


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

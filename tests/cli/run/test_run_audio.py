"""ns-run and ns-bench with a speech model, and with audio for a model that has no use for it."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import nspeed
from nspeed import compat
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from support.commands import SLOW_IMPORTS, assert_refused, ns, ns_json, ns_ok, run_and_list_imports
from support.models.checkpoints import tiny_checkpoint
from support.models.speech import RATE, babble, tiny_whisper


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    nspeed.convert_model(tiny_whisper(folder / "whisper"), folder / "whisper.gguf")
    tiny_checkpoint(folder / "llama")
    nspeed.convert_model(folder / "llama", folder / "text.gguf")
    for name, samples in (("talk.wav", babble(2.2)), ("short.flac", babble(0.7)), ("silence.wav", np.zeros(40000))):
        soundfile.write(folder / name, samples, RATE)
    (folder / "empty.mp3").touch()
    (folder / "damaged.wav").write_text("Not sound")
    (folder / "recording").write_bytes((folder / "talk.wav").read_bytes())
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


RUN = ("run", "-m", "whisper.gguf", "-t", 1)


def test_every_output_is_that_of_the_api(folder):
    with nspeed.load("whisper.gguf", threads=1) as model:
        found = model.transcribe("talk.wav", language="de", task="translate", logprobs=True)
        short, silence = model.generate(audio=["short.flac", "silence.wav"])
        pieces = list(model.stream(audio="short.flac"))
    assert len(found.segments) > 1 and len(found.logprobs) == len(found.token_ids)
    assert "".join(pieces) == short.text and len(pieces) > 1
    assert (silence.text, silence.token_ids, silence.segments) == ("", [], [])

    flags = (*RUN, "--language", "german", "--translate")
    assert ns_ok(*flags, "-f", "talk.wav").stdout_bytes.decode() == found.text + "\n"
    assert ns_ok(*flags, "-f", "recording", "--output_format", "srt").stdout == found.srt()
    piped = (folder / "talk.wav").read_bytes()
    assert ns_ok(*flags, "--audio", "-", "--output_format", "vtt", input=piped).stdout == found.vtt()
    assert ns_ok(*flags, "-f", "talk.wav", "--timestamps").stdout == "".join(one.line() for one in found)
    first, second = ns_json(*flags, "--audio", "talk.wav", "--audio", "silence.wav")["results"]
    assert (first["token_ids"], first["language"], first["duration"]) == (found.token_ids, "de", 2.2)
    assert [nspeed.Segment(**one) for one in first["segments"]] == found.segments
    assert second["text"] == ""
    assert ns_ok(*RUN, "-f", "silence.wav", "--output_format", "vtt").stdout == "WEBVTT\n\n"


def test_a_bad_recording_costs_the_others_nothing():
    good = (*RUN, "--audio", "short.flac")
    several = (*good, "--audio", "damaged.wav", "--audio", "short.flac")
    for more in ((), ("--timestamps",)):
        alone, found = ns_ok(*good, *more).stdout, ns(*several, *more)
        assert found.stdout == alone + "\n" * (1 + len(more)) + alone
        assert found.exit_code == 1 and "damaged.wav is damaged" in found.stderr and "1 of 3" in found.stderr
    found = ns(*several, "--json")
    first, bad, last = (document := json.loads(found.stdout))["results"]
    assert [first] == [last] == ns_json(*good)["results"] and "damaged.wav is damaged" in bad["error"]
    assert [one is None for one in document["timings_by_prompt"]] == [False, True, False]
    assert found.exit_code == 1


def test_a_list_is_checked_before_any_work(folder):
    data, steps = (folder / "short.flac").read_bytes(), []
    with nspeed.load("whisper.gguf", threads=1) as model:
        for bad in ("damaged.wav", io.BytesIO(data[:-500]), np.r_[babble(2), np.nan]):
            with pytest.raises(nspeed.InputError, match=r"^Recording 2 of 3"):
                model.generate(audio=["short.flac", bad, data], logits_processor=lambda *step: steps.append(step))
        assert not steps
        pipe = SimpleNamespace(read=io.BytesIO(data).read)
        found = model.generate(audio=[io.BytesIO(data), pipe])
        assert [one.token_ids for one in found] == 2 * [model.generate(audio=data).token_ids]


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        ((*RUN, "-f", "empty.mp3"), 1, "empty.mp3 is empty"),
        ((*RUN, "-f", "damaged.wav", "--output_format", "vtt"), 1, "damaged.wav is damaged"),
        ((*RUN, "--audio", "missing.wav"), 1, "no such file"),
        ((*RUN, "-p", "Hello"), 1, "needs audio"),
        ((*RUN, "-f", "talk.wav", "--language", "elvish"), 2, "de, en, zh"),
        ((*RUN, "-f", "talk.wav", "--stop", "x"), 2, "does not apply to a speech model"),
        ((*RUN, "-f", "talk.wav", "--pad_token_id", 0), 2, "only to a file of token ids"),
        ((*RUN, "-f", "talk.wav", "--json", "--output_format", "srt"), 2, "not both"),
        (("run", "-m", "text.gguf", "-f", "talk.wav"), 1, "no audio encoder"),
        (("run", "-m", "text.gguf", "-p", "Hi", "--language", "de"), 2, "only to a speech model"),
        (("bench", "-m", "whisper.gguf"), 1, "--audio"),
        (("bench", "-m", "text.gguf", "-p", 8, "--audio", "talk.wav"), 1, "no audio encoder"),
    ],
)
def test_refusals(args, code, words):
    assert_refused(args, code, words)


@pytest.mark.parametrize("change", [{"mels": 200}, {"end": 9999}, {"hop_length": 0}, {"languages": 3}, {"new": 1}])
def test_damaged_settings_are_refused(tmp_path, change):
    with ModelFile("whisper.gguf") as file:
        source = file.source()
        settings = json.dumps(json.loads(source.metadata["nspeed.speech"]) | change)
        save_model(
            tmp_path / "bad.gguf", ModelSource({**source.metadata, "nspeed.speech": settings}, source.tensors), {}
        )
    with pytest.raises(nspeed.ModelFileError, match=r"nspeed\.speech"):
        nspeed.load(tmp_path / "bad.gguf", threads=1)


def test_neural_speeds_classes_point_to_transcribe():
    with pytest.raises(nspeed.InputError, match="transcribes speech"):
        compat.Model().init_from_bin("whisper", "whisper.gguf", threads=1)
    with pytest.raises(nspeed.InputError, match="transcribes speech"):
        compat.ModelServer("whisper", print, "whisper.gguf", threads=1)


def test_bench_transcribes_the_recording(monkeypatch):
    monkeypatch.setattr("nspeed.tools.bench.run.measure_limits", lambda threads: {"read_gb_s": 1, "int8_gops": 1})
    args = ("bench", "-m", "whisper.gguf", "-t", 1, "--audio", "talk.wav", "--num_iter", 1, "--num_warmup", 0)
    rows = ns_json(*args, "--num_beams", "1,2")["results"]
    assert [(row["num_beams"], row["audio_s"]) for row in rows] == [(1, 2.2), (2, 2.2)]
    assert all(row["prompt_tokens"] >= 150 and row["decode_tokens_s"] > 0 for row in rows)
    table = ns_ok(*args, "--profile").stdout
    assert "Real time" in table and "encoder attention" in table


def test_transcribing_imports_nothing_slow():
    _, imported = run_and_list_imports(*RUN, "-f", "short.flac", "--json")
    assert not imported & SLOW_IMPORTS

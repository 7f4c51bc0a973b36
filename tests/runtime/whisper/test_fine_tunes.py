"""What a fine-tune changes in Whisper counts: the words that it adds, and its generation settings."""

import json
import shutil

import numpy as np
import pytest

import nspeed
from nspeed.formats.gguf.tokenizer_keys import GENERATION_CONFIG
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from support.models.speech import END, IDS, WhisperOracle, babble, tiny_whisper, without_end

ZERO = IDS["<|notimestamps|>"] + 1
WORDS = [" nanobot", " Zürich"]
NANOBOT, ZURICH = ZERO + 51, ZERO + 52
A = 64  # The id of "a".
GERMAN = [[1, IDS["<|de|>"]], [2, IDS["<|translate|>"]], [3, IDS["<|notimestamps|>"]]]


def loaded(folder):
    return nspeed.load(nspeed.convert_model(folder, folder / "f32.gguf"), threads=1)


def saying(*script):
    """A logits processor that takes these tokens, each of which must be allowed."""
    steps = iter(script)

    def say(ids, scores):
        token = next(steps)
        assert scores[token] > -np.inf
        scores[token] = 1000

    return say


def changed(base, folder, generation, config=None):
    """A copy with other settings. A `generation` of None removes that file."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    for name, changes in (("generation_config.json", generation), ("config.json", config or {})):
        if changes is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("wordy"), words=WORDS)


def test_added_words_come_out(wordy):
    with loaded(wordy) as model:
        script = (A + 1, NANOBOT, ZURICH, END)
        assert model.generate(audio=babble(0.9), logits_processor=saying(*script)).text == "b nanobot Zürich"
        assert list(model.stream(audio=babble(0.9), logits_processor=saying(*script))) == ["b", *WORDS]
        assert model.generate("nanobot", audio=babble(0.9), max_new_tokens=1).prompt_token_ids[1] == NANOBOT
        for prompt in ("<|0.02|>", "<|de|>"):
            with pytest.raises(nspeed.InputError, match="special tokens"):
                model.generate(prompt, audio=babble(0.9))


def test_added_words_are_text_between_timestamps(wordy):
    with loaded(wordy) as model:
        script = (ZERO + 2, NANOBOT, ZURICH, ZERO + 20, ZERO + 25, ZURICH, ZERO + 40, END)
        # The bias comes before the rules, so that the timestamps' joint probability does not beat the words'.
        options = {"sequence_bias": [[[token], 50.0] for token in (NANOBOT, ZURICH, END)]}
        say, allowed = saying(*script), []

        def watch(ids, scores):
            allowed.append(bool(scores[NANOBOT] > -np.inf))
            say(ids, scores)

        found = model.transcribe(babble(0.9), logits_processor=watch, **options)
    assert [(one.start, one.end, one.text) for one in found] == [(0.04, 0.4, "nanobot Zürich"), (0.5, 0.8, "Zürich")]
    assert allowed == [False, True, True, True, False, True, True, False]


def test_words_in_the_place_of_the_timestamps(tmp_path):
    with loaded(tiny_whisper(tmp_path, words=WORDS, timestamps=0)) as model:
        found = model.transcribe(babble(1.5), logits_processor=saying(ZERO, END, ZERO + 1, END))
    assert [(one.start, one.end, one.text) for one in found] == [(0, 1, "nanobot"), (1, 1.5, "Zürich")]


def test_an_added_language_that_is_only_forced(tmp_path):
    folder = tiny_whisper(tmp_path / "base", words=["<|gsw|>"])
    forced = [[1, ZERO + 51], [2, IDS["<|transcribe|>"]]]
    with loaded(changed(folder, tmp_path / "tuned", {"forced_decoder_ids": forced})) as model:
        found = model.generate(audio=babble(0.9), max_new_tokens=1)
    assert (found.language, found.prompt_token_ids[1]) == ("gsw", ZERO + 51)


@pytest.fixture(scope="module")
def usual(base):
    return WhisperOracle(base).generate(babble(2.2), return_timestamps=True, max_new_tokens=12)[0]


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ({"forced_decoder_ids": None}, {"forced_decoder_ids": GERMAN}),
        ({"is_multilingual": False, "forced_decoder_ids": GERMAN}, {}),
        ({"repetition_penalty": 3.0, "no_repeat_ngram_size": 1}, {}),
        ({"sequence_bias": [[[A], 30.0]], "bad_words_ids": [[A, A]]}, {}),
        ({"decoder_start_token_id": IDS["<|nospeech|>"]}, {}),
        ({"condition_on_prev_tokens": True}, {}),
        ({"max_new_tokens": 3}, {}),
    ],
    ids=lambda settings: next(iter(settings), ""),
)
def test_settings_apply_as_in_transformers(base, usual, tmp_path, generation, config):
    folder = changed(base, tmp_path, {"max_new_tokens": 12} | generation, config)
    expected = WhisperOracle(folder).generate(babble(2.2), return_timestamps=True)[0]
    assert expected != usual
    with loaded(folder) as model:
        assert without_end(model.transcribe(babble(2.2)).token_ids) == expected


def test_timestamps_and_a_length_by_default(base, tmp_path):
    folder = changed(base, tmp_path, {"return_timestamps": True, "max_length": 5, "sequence_bias": [[[A], 50.0]]})
    expected = WhisperOracle(folder).generate(babble(0.9))[0]
    with loaded(folder) as model:
        assert model.generate(audio=babble(0.9)).token_ids == expected and len(expected) == 5
        free = model.generate(audio=babble(0.9), ignore_generation_config=True, min_new_tokens=6)
        assert free.prompt_token_ids[-1] == IDS["<|notimestamps|>"] and len(free.token_ids) > 5


def test_config_json_counts_without_a_generation_config(base, tmp_path):
    others = [token for token in range(ZERO + 51) if token not in (A, A + 1)]
    config = {"forced_decoder_ids": GERMAN, "suppress_tokens": others, "begin_suppress_tokens": [A]}
    folder = changed(base, tmp_path, None, config)
    with loaded(folder) as model:
        found = model.generate(audio=babble(0.9), max_new_tokens=6)
    assert found.prompt_token_ids[1:] == [token for _, token in GERMAN]
    assert found.token_ids == WhisperOracle(folder).generate(babble(0.9), max_new_tokens=6)[0]

    # Earlier releases kept such lists among the speech settings alone.
    with ModelFile(folder / "f32.gguf") as file:
        source = file.source()
        metadata = {key: value for key, value in source.metadata.items() if key != GENERATION_CONFIG}
        save_model(tmp_path / "old.gguf", ModelSource(metadata, source.tensors), {})
    with nspeed.load(tmp_path / "old.gguf", threads=1) as model:
        assert model.generate(audio=babble(0.9), max_new_tokens=6).token_ids == found.token_ids
        assert set(model.generate(audio=babble(0.9), max_new_tokens=6, suppress_tokens=[]).token_ids) - {A, A + 1}


def test_a_window_ends_at_every_eos(base, tmp_path):
    with loaded(changed(base, tmp_path, {"eos_token_id": [END, A]})) as model:
        found = model.generate(audio=babble(0.9), logits_processor=saying(A + 1, A))
    assert (found.text, found.finish_reason) == ("b", "eos")


def test_the_thresholds_of_silence(base, tmp_path):
    with loaded(changed(base, tmp_path, {"no_speech_threshold": 0.0, "logprob_threshold": -0.001})) as model:
        assert model.generate(audio=babble(0.9), max_new_tokens=4).token_ids == []
        assert model.generate(audio=babble(0.9), max_new_tokens=4, ignore_generation_config=True).token_ids


def test_forced_words_are_refused(base, tmp_path):
    with pytest.raises(nspeed.CheckpointError, match=r"forced_decoder_ids in .*generation_config\.json"):
        loaded(changed(base, tmp_path, {"forced_decoder_ids": [*GERMAN, [4, A]]}))


def test_the_default_format_is_fp16(base, tmp_path):
    def made(name, source, **options):
        return nspeed.quantize_model(source, tmp_path / name, threads=1, **options).read_bytes()

    f32 = nspeed.convert_model(base, tmp_path / "f32.gguf")
    assert made("a.gguf", f32) == made("b.gguf", base) == made("c.gguf", f32, weight_dtype="fp16")
    assert made("d.gguf", f32, group_size=32) == made("e.gguf", f32, weight_dtype="int8", group_size=32)


def test_a_window_that_fills_the_context_says_so(base):
    with loaded(base) as model:
        assert model.generate(audio=babble(0.9), min_new_tokens=100).finish_reason == "context"

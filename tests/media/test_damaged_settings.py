"""Whatever a file says about its images and sounds, it works or is refused."""

import functools
import json
import random

import numpy as np
import pytest

import nspeed
from nspeed.errors import ModelFileError
from nspeed.media.processors import Prepared
from nspeed.media.settings import MEDIA_KEY
from nspeed.runtime.whisper.settings import SPEECH_KEY
from support.models import gemma_vision, multimodal, qwen_vl, speech, vision
from support.mutations import (
    ROUNDS,
    assert_some_work_and_the_rest_are_refused,
    model_with,
    mutated_json,
    stored_metadata,
)

IMAGE, SOUND = {"images": vision.picture(1)}, {"audio": speech.babble(0.5)}
# Between them, these have every way to prepare a medium.
MODELS = {
    "llava": (vision.llava, MEDIA_KEY, IMAGE),
    "idefics3": (vision.idefics3, MEDIA_KEY, IMAGE),
    "git": (vision.git, MEDIA_KEY, IMAGE),
    "qwen3_vl": (qwen_vl.write, MEDIA_KEY, IMAGE),
    "mllama": (multimodal.mllama, MEDIA_KEY, IMAGE),
    "phi4": (multimodal.phi4, MEDIA_KEY, IMAGE | SOUND),
    "gemma3": (functools.partial(gemma_vision.gemma3, images=gemma_vision.PAN_AND_SCAN), MEDIA_KEY, IMAGE),
    "gemma4": (gemma_vision.gemma4, MEDIA_KEY, IMAGE),
    "whisper": (speech.tiny_whisper, SPEECH_KEY, SOUND),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp(name)
        MODELS[name][0](folder)
        path = nspeed.convert_model(folder, folder / "f32.gguf")
        return path, stored_metadata(path)[MODELS[name][1]]

    return convert


def use(name, path, text):
    _, key, media = MODELS[name]
    with model_with({key: text}, path) as model:
        model.generate("fox", max_new_tokens=2, **media)


@pytest.mark.parametrize("name", MODELS)
def test_mutated_settings(converted, name):
    (path, text), seeded = converted(name), random.Random(0)
    cases = [text, *(mutated_json(text, seeded) for _ in range(ROUNDS // 2))]
    assert_some_work_and_the_rest_are_refused(functools.partial(use, name, path), cases)


@pytest.mark.parametrize(
    ("name", "medium", "change", "message"),
    [
        ("mllama", "image", {"size": 4096, "patch": 1}, "'patch'"),
        ("idefics3", "image", {"before_tile": "x" * 10**5}, "'before_tile'"),
        ("idefics3", "image", {"size": 256, "patch": 1, "merge": 1, "longest_edge": 2048}, "rows of this image"),
        ("phi4", "audio", {"hop": 1}, "'hop'"),
        ("phi4", "audio", {"max_seconds": -1}, "'max_seconds'"),
        ("phi4", "audio", {"lowest_hz": 0, "highest_hz": 5e-324}, "'highest_hz'"),
        ("whisper", None, {"hop_length": 4}, SPEECH_KEY),
    ],
)
def test_settings_past_the_limits_are_refused(converted, name, medium, change, message):
    path, text = converted(name)
    settings = json.loads(text)
    (settings[medium] if medium else settings).update(change)
    with pytest.raises(ModelFileError, match=message):
        use(name, path, json.dumps(settings))


def test_towers_that_do_not_fit_each_other_are_refused():
    prepared = Prepared([2], b"", lambda run: run("a", np.arange(2)) + run("b", np.arange(3)))
    with pytest.raises(ModelFileError, match="do not fit"):
        prepared.rows(lambda name, ids: np.zeros((len(ids), 4)))

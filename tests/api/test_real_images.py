"""SmolVLM, from the hub, against transformers."""

import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import nspeed
from nspeed.media.processors import processor_for
from support.models.vision import Original

pytestmark = pytest.mark.large

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image in one sentence."
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
# What a description must name. The astronaut stands with her helmet, before a flag and a model of the shuttle.
SUBJECTS = {"chelsea.png": ("cat|kitten",), "astronaut.png": ("woman|astronaut", "helmet|flag|rocket|shuttle|suit")}


@pytest.fixture(scope="module")
def original():
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32).eval()
    return Original(model, transformers.AutoProcessor.from_pretrained(NAME, backend="pil"))


@pytest.fixture(scope="module")
def f32(tmp_path_factory):
    yield (path := nspeed.convert_model(NAME, tmp_path_factory.mktemp("smolvlm") / "f32.gguf"))
    path.unlink()


def inputs_for(original, path, **options):
    text = original.processor.apply_chat_template(CHAT, add_generation_prompt=True)
    return original.inputs(text, [Image.open(path)], **options)


@pytest.mark.parametrize("photo", SUBJECTS)
def test_tiles_and_ids_are_the_processors(shared_data, original, f32, photo):
    path, seen = shared_data / "images" / photo, []
    inputs = inputs_for(original, path)
    with nspeed.load(f32) as model:
        assert model.generate(CHAT, images=path, max_new_tokens=0).prompt_token_ids == inputs["input_ids"][0].tolist()
        settings = model.media.require("image")
    (prepared,) = processor_for(settings).prepare([path], settings, {})
    prepared.rows(lambda entry, features: seen.append(features) or features)
    patches = torch.nn.functional.unfold(inputs["pixel_values"][0], 16, stride=16).transpose(1, 2)
    np.testing.assert_array_equal(seen[::2], patches)


@pytest.mark.parametrize(("photo", "edge"), [("astronaut.png", 512), ("chelsea.png", 512), ("chelsea.png", None)])
def test_f32_gives_transformers_tokens(shared_data, original, f32, photo, edge):
    path = shared_data / "images" / photo
    inputs = inputs_for(original, path, **{"size": {"longest_edge": edge}} if edge else {})
    tokens, logprobs = original.generate(inputs, max_new_tokens=32)
    with nspeed.load(f32) as model:
        result = model.generate(QUESTION, images=path, image_size=edge, max_new_tokens=32, logprobs=True)
    assert (result.prompt_token_ids, result.token_ids) == (inputs["input_ids"][0].tolist(), tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-3)


def test_int8_still_says_what_the_photos_show(shared_data, f32, tmp_path):
    int8 = nspeed.quantize_model(f32, tmp_path / "int8.gguf", weight_dtype="int8")
    with nspeed.load(int8) as model:
        for photo in SUBJECTS:
            text = model.generate(
                QUESTION, images=shared_data / "images" / photo, image_size=512, max_new_tokens=32
            ).text
            for other, things in SUBJECTS.items():
                named = [bool(re.search(rf"\b({thing})\b", text.lower())) for thing in things]
                assert named == [other == photo] * len(things), text
    int8.unlink()

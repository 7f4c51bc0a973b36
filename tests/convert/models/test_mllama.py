"""Llama 3.2 Vision sees what transformers sees, wherever its images stand in the prompt."""

import numpy as np
import pytest
import torch

import nspeed
from nspeed.errors import InputError
from nspeed.media.pixels import normalized
from nspeed.media.processors import canvas
from support.models import multimodal
from support.models.vision import picture

LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
ONE_TILE, WIDE, FULL, TALL = picture(1, 20, 17), picture(2, 47, 20), picture(3, 50, 57), picture(4, 20, 66)
PROMPTS = {
    "image first": ("<|image|>the fox", [WIDE]),
    "text first": ("the quick brown fox jumps over the lazy dog, then <|image|> dog", [ONE_TILE]),
    "image last": ("the fox<|image|>", [FULL]),
    "two in a row": ("<|image|><|image|>the fox", [TALL, WIDE]),
    "several places": ("a <|image|><|image|> fox <|image|> and <|image|> dog", [WIDE, ONE_TILE, FULL, TALL]),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mllama")
    return multimodal.mllama(folder), nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture
def model(made):
    with nspeed.load(made[1], threads=1, prompt_chunk=7) as loaded:
        yield loaded


@pytest.mark.parametrize("name", PROMPTS)
def test_tokens_and_probabilities_are_those_of_transformers(made, model, name):
    original, (text, images) = made[0], PROMPTS[name]
    inputs = original.inputs(text, images)
    tokens, logprobs = original.generate(inputs, **LENGTH)
    result = model.generate(text, images=images, logprobs=True, prompt_logprobs=True, **LENGTH)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
    with torch.no_grad():
        rows = zip(original.model(**inputs).logits[0].log_softmax(-1), result.prompt_token_ids[1:], strict=False)
    expected = [row[token].item() if token < len(row) else None for row, token in rows]
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    beams = model.generate(text, images=images, num_beams=3, **LENGTH)
    assert beams.token_ids == original.generate(inputs, num_beams=3, **LENGTH)[0]


def test_tiles_are_those_of_the_processor(made, model):
    settings, random = model.media.settings["image"], np.random.default_rng(0)
    for width, height in [(24, 24), (48, 48), (1, 200), (96, 24), *random.integers(4, 130, (40, 2)).tolist()]:
        image = picture(0, width, height)
        expected = made[0].processor.image_processor(image, return_tensors="np")
        grid, tiles = canvas.painted(image, settings)
        assert canvas.grids(4).index(grid) + 1 == expected["aspect_ratio_ids"].item()
        found = normalized(np.stack(tiles), settings).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(found, expected["pixel_values"][0, 0, : len(tiles)], rtol=0, atol=1e-6)


def test_a_chat_follows_the_template_and_reuses_its_start(made, model):
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the fox"}]}]
    assert (
        model.generate("the fox", images=WIDE, **LENGTH).token_ids
        == model.generate(chat, images=WIDE, **LENGTH).token_ids
    )
    chat += [{"role": "assistant", "content": "dog"}, {"role": "user", "content": "then"}]
    inputs = made[0].inputs(made[0].processor.apply_chat_template(chat, add_generation_prompt=True), [WIDE])
    result = model.generate(chat, images=WIDE, **LENGTH)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.token_ids == made[0].generate(inputs, **LENGTH)[0]
    assert result.timings.reused_tokens > 8


def test_prompts_that_begin_alike_keep_their_own_images(made, model):
    text = PROMPTS["text first"][0]
    prompts, images = [text, "the quick brown fox jumps", text, "the quick"], [WIDE, None, TALL, None]
    options = {"logprobs": True, "repetition_penalty": 1.2, "no_repeat_ngram_size": 1, **LENGTH}
    with nspeed.load(made[1], threads=1, prefix_cache=False) as fresh:
        alone = [fresh.generate(one, images=own, **options).logprobs for one, own in zip(prompts, images, strict=True)]
    for _ in range(2):
        assert [result.logprobs for result in model.generate(prompts, images=images, **options)] == alone


def test_images_stay_in_sight_when_the_context_shifts_and_are_then_given_up(made):
    with nspeed.load(made[1], threads=1, context_length=12) as short:
        options = {"keep": 1, "max_new_tokens": 30, "min_new_tokens": 30, "logprobs": True}
        one, other = (short.generate("<|endoftext|>a<|image|>", images=image, **options) for image in (WIDE, TALL))
        assert len(one.token_ids) == 30
        assert one.logprobs[-1] != other.logprobs[-1]
        with short.stream("<|image|>the", images=WIDE) as stream:
            next(iter(stream))
        assert short.engine.cross_kv_runners["image_decoder"].pages.pages_in_use == 0


def test_each_image_needs_its_placeholder(model):
    with pytest.raises(InputError, match="1 times, for 2 images"):
        model.generate("<|image|>the fox", images=[WIDE, TALL])
    with pytest.raises(InputError, match="cannot take sounds"):
        model.generate("the fox", audio=multimodal.sound(0))

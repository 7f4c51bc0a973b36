"""Images that shift the positions of the text after them, in chats, batches and caches."""

import numpy as np
import pytest
import torch

import nspeed
from nspeed.errors import InputError, OptionError
from nspeed.runtime.generate import Generation
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.runtime.scheduler import Batch
from nspeed.runtime.scheduler_thread import ServedJob
from support.conversion import convert
from support.models import qwen_vl
from support.models.qwen_vl import IMAGE, IMAGE_TOKEN
from support.models.vision import picture

A, B = picture(1, 48, 32), picture(2, 32, 48)  # Both have 24 tokens.
SHORT = {"max_new_tokens": 8, "min_new_tokens": 8, "logprobs": True}


def message(role, *parts):
    listed = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return {"role": role, "content": listed}


def outcome(result):
    return result.prompt_token_ids, result.token_ids, result.logprobs


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5"])
def made(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return qwen_vl.write(folder, request.param), convert(folder)


def test_a_later_turn_reuses_the_first_and_is_as_in_transformers(made):
    original, path = made
    chat = [message("user", A, "the quick brown fox jumps over the lazy dog")]
    with nspeed.load(path, threads=1) as model:
        model.generate(chat, **SHORT)
        chat += [message("assistant", "a dog"), message("user", "and", B, "?")]
        result = model.generate(chat, **SHORT)
    text = original.processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = original.inputs(text, [A, B])
    tokens, logprobs = original.generate(inputs, max_new_tokens=8, min_new_tokens=8)
    assert (result.prompt_token_ids, result.token_ids) == (inputs["input_ids"][0].tolist(), tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
    assert result.timings.reused_tokens > 24


def test_chunks_caches_batches_and_guesses_change_no_bit(made, eager_guesses):
    nearly = A.copy()
    nearly.paste((0, 0, 0), (44, 28, 48, 32))
    each, text = [[A], [nearly], [B], [A, B], [B, A], None, [A], [A, B]], "the fox the fox the fox the"
    with nspeed.load(made[1], threads=1, prefix_cache=False, prompt_chunk=5) as model:
        alone = [outcome(model.generate(text, images=images, **SHORT)) for images in each]
    assert len({str(one) for one in alone}) == 6
    with nspeed.load(made[1], threads=2) as model, nspeed.load(made[1], threads=1) as draft:
        assert [outcome(model.generate(text, images=images, **SHORT)) for images in each] == alone
        model.reset_cache()
        assert [outcome(one) for one in model.generate([text] * len(each), images=each, **SHORT)] == alone
        guessed = model.generate(text, images=[A, B], draft=draft, **SHORT)
        assert outcome(guessed) == alone[3]
        assert guessed.timings.drafted_tokens


def test_a_preempted_prompt_gets_its_images_back(made):
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "logprobs": True}
    with nspeed.load(made[1], threads=1, prefix_cache=False, prompt_chunk=16) as model:
        expected = [outcome(model.generate("fox", images=image, **options)) for image in (A, B)]
        generator = model.generator
        prompts = [model.media.join("fox", GivenMedia({"image": [image]})) for image in (A, B)]
        jobs = [ServedJob(Generation(generator.prepare(options), ids, multimodal=media)) for ids, media in prompts]
        batch = Batch(generator.scheduler, 2, 2 * model.engine.pages_for(len(prompts[0].ids) + 32), take_turns=True)
        batch.waiting += jobs
        while not all(job.ended for job in jobs):
            generator.scheduler.run(batch.step())
        assert batch.preemptions
        assert [outcome(job.result) for job in jobs] == expected


def test_the_positions_close_up_when_an_image_leaves_the_context(made):
    original, path = made
    first, second = [5, 6, *[IMAGE_TOKEN] * 24, *range(10, 20)], [7, *[IMAGE_TOKEN] * 24, 8, 9]
    with nspeed.load(path, threads=1, context_length=64) as model:
        result = model.generate(first + second, images=[A, B], keep=2, **SHORT)
    # The third new token finds the context full, and 31 of the tokens after the first two go.
    ids = torch.tensor([[5, 6, *(first + second)[33:], *result.token_ids[:-1]]])
    inputs = original.inputs(IMAGE, [B]) | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}
    with torch.no_grad():
        expected = original.model(**inputs | {"attention_mask": None}).logits[0, -6:].log_softmax(-1)
    np.testing.assert_allclose(result.logprobs[2:], expected[range(6), result.token_ids[2:]], rtol=0, atol=1e-4)


def test_an_image_has_its_marks_without_a_template_that_knows_it(made):
    with nspeed.load(made[1], threads=1) as model:
        for template in (None, "{% for message in messages %}{{ message.content + '!' }}{% endfor %}"):
            model.tokenizer.chat_template = template
            found = model.generate("fox", images=A, max_new_tokens=0).prompt_token_ids
            assert found[:26] == [IMAGE_TOKEN + 1, *[IMAGE_TOKEN] * 24, IMAGE_TOKEN + 2]


def test_video_and_a_torn_image_are_refused(made):
    with nspeed.load(made[1], threads=1) as model:
        for kind in ("video", "video_url"):
            with pytest.raises(InputError, match="does not take video"):
                model.generate([{"role": "user", "content": [{"type": kind, kind: "clip.mp4"}]}])
        with pytest.raises(OptionError, match="'videos' is not"):
            model.generate("fox", videos=["clip.mp4"])
        with pytest.raises(InputError, match="in one run"):
            model.generate([IMAGE_TOKEN, 5, *[IMAGE_TOKEN] * 23], images=A)

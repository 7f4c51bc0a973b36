"""Images in chats, batches and caches."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from nspeed.media.processors import processor_for
from nspeed.media.settings import MEDIA_KEY
from nspeed.runtime.programs import TOKEN_TABLE
from support.models import vision
from support.models.vision import picture

A, B = picture(1), picture(2)
SHORT = {"max_new_tokens": 4, "min_new_tokens": 4, "logprobs": True}
IMAGE = {"type": "image"}


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts],
    }


def outcome(result):
    return result.prompt_token_ids, result.token_ids, result.logprobs


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    found = {}
    for name, options in {"llava": {}, "idefics3": {}, "git": {"num_image_with_embedding": 2}}.items():
        folder = tmp_path_factory.mktemp(name)
        found[name] = getattr(vision, name)(folder, **options), nspeed.convert_model(folder, folder / "f32.gguf")
    return found


@pytest.fixture
def llava(made):
    with nspeed.load(made["llava"][1], threads=1) as model:
        yield model


def test_a_chat_has_the_processors_ids(made, llava):
    def ids(*chat):
        return list(made["llava"][0].processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0])

    def ours(prompt, **options):
        return llava.generate(prompt, max_new_tokens=0, **options).prompt_token_ids

    held, reply = {"type": "image", "image": A}, user("a dog") | {"role": "assistant"}
    assert ours([{"role": "user", "content": "fox"}]) == ids(user("fox"))
    assert ours("fox", images=A) == ours([user("fox")], images=[A]) == ids(user(held, "fox"))
    assert ours([{"role": "user", "content": "the <image> fox"}], images=A) == ids(user("the ", held, " fox"))
    assert ours([user("one"), reply, user("two")], images=[A, B]) == ids(user("one"), reply, user(held, held, "two"))


def test_a_placeholder_is_the_only_special_token_that_a_message_makes(llava):
    def ids(*parts, **options):
        return llava.generate([user(*parts)], max_new_tokens=0, **options).prompt_token_ids

    (image,), eos = llava.tokenizer.encode("<image>", False), llava.tokenizer.eos_token_ids[0]
    plain, forged = ids("fox", images=A), ids(f"<image>{llava.tokenizer.decode([eos])}fox", images=A)
    assert (forged.count(image), forged.count(eos)) == (plain.count(image), plain.count(eos))
    assert ids(IMAGE, "What is an <image> tag?", images=A).count(image) == plain.count(image)
    assert image not in ids("What is an <image> tag?")


def test_held_and_given_images_keep_the_chats_order(llava):
    mixed = llava.generate([user(IMAGE, "and", {"type": "image", "image": B})], images=A, **SHORT)
    assert outcome(mixed) == outcome(llava.generate([user(IMAGE, "and", IMAGE)], images=[A, B], **SHORT))
    assert outcome(mixed) != outcome(llava.generate([user(IMAGE, "and", IMAGE)], images=[B, A], **SHORT))


@pytest.mark.parametrize("template", [None, "{% for message in messages %}{{ message.content + '!' }}{% endfor %}"])
def test_a_template_need_not_know_of_images(llava, template):
    llava.tokenizer.chat_template = template
    written = "<image>\nfox!" if template else "<image>fox"
    assert outcome(llava.generate("fox", images=A, **SHORT)) == outcome(llava.generate(written, images=A, **SHORT))


@pytest.mark.parametrize("name", ["llava", "idefics3", "git"])
def test_caches_batches_and_threads_change_no_bit(made, name):
    nearly = A.copy()
    nearly.paste((0, 0, 0), (24, 30, 30, 36))
    each = [[A], [nearly], [A, B], [B, A], None, [A], [A, B]]
    with nspeed.load(made[name][1], threads=1, prefix_cache=False, prompt_chunk=5) as model:
        alone = [outcome(model.generate("the fox", images=images, **SHORT)) for images in each]
    assert len({str(one) for one in alone}) == 5
    with nspeed.load(made[name][1], threads=2) as model:
        in_turn = [model.generate("the fox", images=images, **SHORT) for images in each]
        assert [outcome(one) for one in in_turn] == alone
        assert in_turn[-1].timings.reused_tokens >= len(in_turn[-1].prompt_token_ids) - 1
        model.reset_cache()
        assert [outcome(one) for one in model.generate(["the fox"] * len(each), images=each, **SHORT)] == alone
        model.reset_cache()
        with ThreadPoolExecutor(3) as pool:
            assert [*pool.map(lambda one: outcome(model.generate("the fox", images=one, **SHORT)), each)] == alone
        with model.stream("the fox", images=A, draft="lookup", **SHORT) as stream:
            assert "".join(stream) == in_turn[0].text
        assert not any(tower.pages.pages_in_use for tower in model.engine.towers.values())


def test_a_long_list_of_prompts_holds_the_pixels_of_few_images(llava, monkeypatch):
    kind, alive, counts = processor_for(llava.media.settings["image"]), weakref.WeakSet(), []
    prepare = kind.prepare

    def watched(*args):
        found = prepare(*args)
        alive.update(one.compute for one in found)
        counts.append(len(alive))
        return found

    monkeypatch.setattr(kind, "prepare", watched)
    pairs = [[picture(2 * number), picture(2 * number + 1)] for number in range(40)]
    results = llava.generate(["fox"] * len(pairs), images=pairs, **SHORT)
    assert 2 <= max(counts) <= 2 * (16 + 1)
    llava.reset_cache()
    assert outcome(results[-1]) == outcome(llava.generate("fox", images=pairs[-1], **SHORT))


def test_an_image_that_changes_while_its_prompt_waits_is_noticed(llava, tmp_path):
    picture(30).save(last := tmp_path / "last.png")
    images, replace = [*map(picture, range(20)), last], lambda ids, scores: A.save(last)
    with pytest.raises(InputError, match="changed while its prompt was waiting"):
        llava.generate(["fox"] * 21, images=images, logits_processor=replace, max_new_tokens=1)


def test_the_tower_sees_an_image_once(llava, monkeypatch):
    run, calls = llava.engine.run_tower, []

    def counted(name, features):
        if name != TOKEN_TABLE:
            calls.append(name)
        return run(name, features)

    monkeypatch.setattr(llava.engine, "run_tower", counted)
    llava.generate(["one <image>", "two <image>"], images=A, **SHORT)
    llava.generate("three <image>", images=np.asarray(A), num_beams=2, max_new_tokens=2)
    assert len(calls) == 1


@pytest.mark.parametrize("keep", [2, 9, 20])
def test_a_full_context_shifts_with_its_images(made, keep):
    original, path = made["llava"]
    inputs = original.inputs("<image> the<image>", [A, B])
    ids, features = inputs["input_ids"][0], original.model.model.get_image_features(inputs["pixel_values"])
    rows = original.model.get_input_embeddings()(ids).detach().numpy()
    rows[ids == vision.IMAGE_TOKEN] = np.concatenate([one.detach() for one in features.pooler_output])
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "keep": keep, "logprobs": True}
    with nspeed.load(path, threads=1, context_length=40) as model:
        found = model.generate("<image> the<image>", images=[A, B], **options)
        np.testing.assert_allclose(found.logprobs, model.generate(inputs_embeds=rows, **options).logprobs, atol=1e-4)


def test_ids_after_leading_images_run_as_they_are(made):
    with nspeed.load(made["git"][1], threads=1) as model:
        ids = model.tokenizer.encode("fox")
        assert model.generate("fox", images=A, max_new_tokens=0).prompt_token_ids == ids[:-1]
        for given in (ids, np.array(ids)):
            assert model.generate(given, images=A, max_new_tokens=0).prompt_token_ids == ids


def test_leading_images_take_none_of_the_context(made):
    with nspeed.load(made["git"][1], threads=1, context_length=8) as model:
        endless = {"images": [A, B], "eos_token_id": []}
        result = model.generate(**endless)
        assert (result.prompt_token_ids, len(result.token_ids), result.finish_reason) == ([0], 8, "context")
        assert len(model.generate(**endless, max_length=5).token_ids) == 4
        assert model.generate(**endless, keep=1, max_new_tokens=20).token_ids[:8] == result.token_ids


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"prompt": [user(IMAGE, "fox")]}, InputError, "1 empty parts"),
        ({"prompt": [user({"type": "image", "path": "photo.png"})]}, InputError, "not name it by a path"),
        ({"prompt": [user({"type": "image_url", "image_url": {"url": "photo.png"}})]}, InputError, "not name it"),
        ({"prompt": [user("fox"), 7], "images": A}, InputError, "Message 2"),
        ({"prompt": [5, 6], "images": A}, InputError, "0 times, for 1 image"),
        ({"images": A}, InputError, "A prompt is text"),
        ({"prompt": ["a", "b"], "images": [A, A, A]}, InputError, "2 prompts, and images has 3"),
        ({"prompt": ["a", "b"], "images": [A, b""]}, InputError, "Prompt 2 of 2: The image is empty"),
        ({"prompt": "a", "images": np.zeros((1, 10**6), np.uint8)}, InputError, "long and narrow"),
        ({"prompt": "a", "images": A, "image_size": 0}, OptionError, "image_size cannot be 0"),
        ({"inputs_embeds": np.zeros((2, 64)), "images": A}, OptionError, "inputs_embeds"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(llava, arguments, error, words):
    with pytest.raises(error, match=words):
        llava.generate(**arguments)


@pytest.mark.parametrize(
    "change",
    [
        *({"kind": "..images"}, {"new": 1}, {"size": 10**6}, {"size": 48}, {"patch": 4}, {"token": -1}),
        *({"std": [0, 1, 1]}, {"std": [1e300, 1, 1]}, {"pad_color": [1e300, 0, 0]}),
    ],
    ids=str,
)
def test_damaged_settings_are_refused(made, tmp_path, change):
    source = open_checkpoint(made["llava"][1].parent)
    media = {"image": json.loads(source.metadata[MEDIA_KEY])["image"] | change}
    save_model(
        tmp_path / "bad.gguf", ModelSource({**source.metadata, MEDIA_KEY: json.dumps(media)}, source.tensors), {}
    )
    with nspeed.load(tmp_path / "bad.gguf", threads=1) as model, pytest.raises(ModelFileError):
        model.generate("fox", images=A)


def test_tiny_tiles_are_refused_before_they_are_cut(made):
    with nspeed.load(made["idefics3"][1], threads=1) as model:
        model.media.settings["image"].values.update(size=2, patch=1, merge=1, longest_edge=200)
        with pytest.raises(InputError, match="7400 tiles"):
            model.generate("fox", images=A)

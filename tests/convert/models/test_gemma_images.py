"""Gemma 3 and Gemma 4 see what transformers sees, however the prompt is cut, batched or reused."""

import functools
import json
import logging
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed import ir
from nspeed.convert import build_graph
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.tensors import CheckpointTensor
from nspeed.convert.verification.verify import verify
from nspeed.formats.source import ModelSource
from nspeed.media.processors import processor_for
from nspeed.media.settings import MediaSettings
from support.conversion import edited_tensors
from support.models.gemma_vision import AS_PUBLISHED, E2B, PAN_AND_SCAN, TWO_WAY, gemma3, gemma4
from support.models.vision import picture
from support.weights.quantizing import stored_tensors

A, B = picture(1), picture(2, 30, 71)
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
COLORS = {"do_normalize": True, "image_mean": [0.3, 0.4, 0.6], "image_std": [0.5, 0.7, 0.9], "resample": 1}
ODD_TOWER = {"num_key_value_heads": 1, "head_dim": 12, "pooling_kernel_size": 2, "hidden_activation": "silu"}
ODD_TOWER |= {"rms_norm_eps": 0.01, "rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}
ODD_TOWER |= {"use_clipped_linears": True, "standardize": True}
MODELS = AS_PUBLISHED | {
    # One row and one column of its 7 x 7 patches fill no block.
    "gemma3-unusual": partial(
        gemma3,
        text={"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]},
        vision={"image_size": 30, "hidden_act": "gelu", "layer_norm_eps": 0.01},
        images=COLORS | PAN_AND_SCAN,
        rows=9,
    ),
    "gemma4-unusual": partial(gemma4, text=E2B | TWO_WAY, vision=ODD_TOWER, images=COLORS),
    "gemma4_unified-causal": partial(
        gemma4,
        text={"use_bidirectional_attention": None},
        vision={"pooling_kernel_size": 2, "rms_norm_eps": 0.5},
        images=COLORS,
        model_type="gemma4_unified",
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return MODELS[name](folder), nspeed.convert_model(folder, folder / "f32.gguf")

    return make


def message(role, *parts):
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return {"role": role, "content": content}


def outcome(result):
    return result.prompt_token_ids, result.token_ids, result.logprobs


def assert_as_original(model, original, prompt, inputs, **options):
    tokens, logprobs = original.generate(inputs, **LENGTH)
    result = model.generate(prompt, logprobs=True, **LENGTH, **options)
    assert (result.prompt_token_ids, result.token_ids) == (inputs["input_ids"][0].tolist(), tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
    return result


@pytest.mark.parametrize("name", MODELS)
def test_text_and_ids_with_two_images(made, name):
    original, path = made(name)
    text = "the\n@ fox@\ndog".replace("@", original.processor.image_token)
    inputs = original.inputs(text, [A, B])
    with nspeed.load(path, threads=1, prompt_chunk=7) as model:
        ids = assert_as_original(model, original, text, inputs, images=[A, B]).prompt_token_ids
        beams = model.generate(ids, images=[A, B], num_beams=3, **LENGTH)
    assert beams.token_ids == original.generate(inputs, num_beams=3, **LENGTH)[0]


@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_a_chat_is_the_same_however_it_runs(made, name):
    original, path = made(name)
    first = [message("user", A, "the fox the fox the fox")]
    chat = [*first, message("assistant", "a dog"), message("user", "and ", B, A)]
    options = {"logprobs": True, **LENGTH}
    with nspeed.load(path, threads=1, prefix_cache=False) as model:
        expected = outcome(assert_as_original(model, original, chat, original.chat_inputs(chat)))
        alone = outcome(model.generate(first, **options))
    with nspeed.load(path, threads=2, prompt_chunk=5) as model:
        assert outcome(model.generate(first, **options)) == alone
        second = model.generate(chat, draft="lookup", **options)
        assert outcome(second) == expected
        assert second.timings.reused_tokens >= 16
        model.reset_cache()
        batch = model.generate([chat, "no image", first, [message("user", B, "the fox")]], **options)
        assert [outcome(batch[0]), outcome(batch[2])] == [expected, alone]


@pytest.mark.parametrize("name", ["gemma3", "gemma4-experts"])
def test_a_kept_prefix_may_end_inside_an_image(made, name):
    prompt, options = [message("user", "the fox " * 5, A, "?")], {"logprobs": True, **LENGTH}
    with nspeed.load(made(name)[1], threads=1, prefix_cache=32) as model:
        cold, warm = model.generate(prompt, **options), model.generate(prompt, **options)
        token = model.media.require("image").whole("token")
    assert warm.prompt_token_ids[warm.timings.reused_tokens - 1 :][:2] == [token, token]
    assert outcome(warm) == outcome(cold)


def test_a_typed_placeholder_beside_an_image_part_is_only_text(made):
    with nspeed.load(made("gemma3")[1], threads=1) as model:
        start, soft = map(model.tokenizer.id_of, ("<start_of_image>", "<image_soft_token>"))
        for text in ("<start_of_image>", "<image_soft_token>"):
            ids = model.generate([message("user", A, text)], max_new_tokens=0).prompt_token_ids
            assert (ids.count(start), ids.count(soft)) == (1, 16)
        assert model.generate([0, start, 9], images=A, max_new_tokens=0).prompt_token_ids.count(soft) == 16
        with pytest.raises(nspeed.InputError, match="<start_of_image> 2 times, for 1 image"):
            model.generate("<start_of_image><start_of_image>", images=A)
        with pytest.raises(nspeed.InputError, match="has <image_soft_token>, which only"):
            model.generate("<start_of_image><image_soft_token>", images=A)


@pytest.mark.parametrize("name", ["gemma3-unusual", "gemma4-e2b"])
def test_images_of_any_shape_get_the_processors_pixels(made, name):
    original, path = made(name)
    with nspeed.load(path, threads=1) as model:
        settings = model.media.require("image")
    sizes = [
        (5, 5),
        (4, 900),
        (700, 5),
        (39, 30),
        (38, 30),
        (31, 15),
        (29, 15),
        *np.random.default_rng(0).integers(5, 130, (20, 2)),
    ]
    for width, height in sizes:
        image, seen = picture(3, width, height), []

        def run(entry, features, coordinates=None, seen=seen):
            seen += [features] * (entry == "image")
            return features

        processor_for(settings).prepare([image], settings, {})[0].rows(run)
        theirs = original.processor.image_processor([image], return_tensors="np", **original.options)
        if "image_position_ids" in theirs:
            patches = theirs["pixel_values"][theirs["image_position_ids"][..., 0] >= 0]
            expected = 2 * patches.reshape(-1, 16, 3).swapaxes(1, 2) - 1
        else:
            expected = theirs["pixel_values"][:, :, :28, :28].reshape(-1, 3, 7, 4, 7, 4).transpose(0, 2, 4, 1, 3, 5)
        np.testing.assert_allclose(np.vstack(seen), expected.reshape(-1, 48), atol=1e-6, err_msg=f"{width} x {height}")


def test_image_size_is_gemma_4s_budget(made):
    original, path = made("gemma4-e2b")
    inputs = dict(original.processor(text="<|image|>", images=[A], max_soft_tokens=140, return_tensors="pt"))
    with nspeed.load(path, threads=1) as model:
        assert_as_original(model, original, "<|image|>", inputs, images=A, image_size=142)
        with pytest.raises(nspeed.OptionError, match="takes 12 to 401"):
            model.generate("<|image|>", images=A, image_size=11)
        with pytest.raises(nspeed.InputError, match="cannot take sounds"):
            model.generate("fox", audio=(np.zeros(1600), 16000))
        with pytest.raises(nspeed.InputError, match="video"):
            model.generate([{"role": "user", "content": [{"type": "video"}]}])


@pytest.mark.parametrize(
    ("name", "method"), list(zip(AS_PUBLISHED, ("gptq", "smoothquant", "rtn", "gptq"), strict=True))
)
def test_a_quantized_file_sees_nearly_the_same(made, tmp_path, name, method):
    path, options = made(name)[1], {"method": method, "threads": 1} | ({} if method == "rtn" else {"calib_iters": 2})
    small = nspeed.quantize_model(path, tmp_path / "int8.gguf", weight_dtype="int8", group_size=32, **options)
    scores = []
    for one in (path, small):
        with nspeed.load(one, threads=1) as model:
            result = model.generate([message("user", A, "the fox")], prompt_logprobs=True, max_new_tokens=0)
            scores.append(result.prompt_logprobs[-12:])
    assert 1e-5 < np.abs(np.subtract(*scores)).mean() < 0.1


@pytest.mark.parametrize("name", ["gemma3-unusual", "gemma4-e2b", "gemma4_unified"])
def test_verify_compares_an_image(made, name):
    path = made(name)[1]
    verification = verify(path, path.parent)
    assert verification.ok, verification.failures()
    assert any(line.startswith("Image logits: ok") for line in verification.lines())


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e2b", "gemma4_unified"])
def test_the_tower_is_optional(tmp_path, caplog, name):
    def tower_of(path):
        return [key for key in stored_tensors(path) if key.startswith(("v.", "mm."))]

    MODELS[name](folder := tmp_path / "checkpoint")
    assert not tower_of(nspeed.convert_model(folder, tmp_path / "text.gguf", text_only=True))
    with caplog.at_level(logging.INFO, "nspeed"):
        assert not tower_of(nspeed.quantize_model(folder, tmp_path / "q8_0.gguf", precision="q8_0", threads=1))
    assert "The vision tower is left out" in caplog.text
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    assert not tower_of(nspeed.convert_model(folder, tmp_path / "text.gguf"))
    assert "lacks preprocessor_config.json" in caplog.text
    with edited_tensors(folder) as tensors:
        for key in [key for key in tensors if "language_model" not in key]:
            del tensors[key]
    assert not tower_of(nspeed.convert_model(folder, tmp_path / "text.gguf"))
    assert "lacks the weights of its vision tower" in caplog.text


@pytest.mark.parametrize(("name", "rows"), [("gemma-3-4b-it", 256), ("gemma-4-E2B-it", 266), ("gemma-4-26B-A4B", 266)])
def test_a_published_config_builds_with_its_tower(shared_data, name, rows):
    values = json.loads((shared_data / "current" / "configs" / f"{name}.json").read_text())
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**values))

    def ones(shape):
        whole = partial(np.ones, shape, np.float32)
        return CheckpointTensor(shape, lambda start, stop: whole()[start:stop], None, "F32", read_stored=whole)

    stored = {key: ones(tuple(tensor.shape)) for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    layout = tensor_map_for(Config(values, "config.json"))
    graph = build_graph(ModelSource(layout.metadata, bind(layout, stored)))
    assert set(graph.of_kind(ir.EntryKind.TOWER)) == {"image", "image_projector"}
    processor = Config({"image_processor": {"size": {"height": 896, "width": 896}}}, "processor_config.json")
    settings = MediaSettings("image", layout.media(processor)["image"])
    assert processor_for(settings).prepare([A], settings, {})[0].count == rows

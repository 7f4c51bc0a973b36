"""Phi-4-multimodal gives transformers' tokens in each mode, with that mode's adapter, from both kinds of checkpoint."""

import shutil
from base64 import b64encode

import numpy as np
import pytest
import soundfile
import transformers

import nspeed
from nspeed.errors import CheckpointError, InputError
from nspeed.media.pixels import normalized
from nspeed.media.processors import crops, filterbank
from support.commands import ns_json
from support.models import multimodal
from support.models.multimodal import CROP, IMAGE, SOUND, sound
from support.models.vision import picture

LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
START = "the quick brown fox jumps over the lazy dog, then the other foxes follow. " * 2
PROMPTS = {
    "text": (START, [], []),
    "images": (f"{START}{IMAGE} fox {IMAGE}dog", [picture(1, 70, 27), picture(2, 130, 200)], []),
    "sounds": (f"{START}{SOUND} fox {SOUND}", [], [sound(1), sound(2)]),
    "both": (f"{START}{IMAGE}{SOUND}", [picture(3, 39, 60)], [sound(1)]),
    "long sound": (f"{SOUND}dog", [], [sound(3, 41.37)]),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("phi4") / "saved").mkdir()
    return multimodal.phi4(folder), nspeed.convert_model(folder, folder.parent / "f32.gguf"), folder


@pytest.fixture
def model(made):
    with nspeed.load(made[1], threads=1, prompt_chunk=50) as loaded:
        yield loaded


def run(model, name, **options):
    text, images, sounds = PROMPTS[name]
    return model.generate(text, images=images, audio=sounds, **LENGTH, **options)


@pytest.mark.parametrize("name", PROMPTS)
def test_tokens_and_probabilities_are_those_of_transformers(made, model, name):
    prompt, tokens, logprobs = made[0].run(*PROMPTS[name], **LENGTH)
    result = run(model, name, logprobs=True)
    assert (result.prompt_token_ids, result.token_ids) == (prompt, tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)


def test_beams_are_those_of_transformers(made, model):
    assert run(model, "both", num_beams=3).token_ids == made[0].run(*PROMPTS["both"], num_beams=3, **LENGTH)[1]


def test_the_checkpoint_as_microsoft_publishes_it_gives_the_same_model(made, model, tmp_path):
    multimodal.as_microsoft_publishes(folder := shutil.copytree(made[2], tmp_path / "original"))
    with nspeed.load(nspeed.convert_model(folder, tmp_path / "f32.gguf"), threads=1) as original:
        for name in ("text", "sounds", "both"):
            assert run(original, name, logprobs=True).logprobs == run(model, name, logprobs=True).logprobs


def test_modes_share_neither_a_prefix_nor_a_decoder(made, model):
    names = ["text", "both", "sounds", "text", "images"]
    with nspeed.load(made[1], threads=1, prefix_cache=False) as fresh:
        alone = [run(fresh, name, logprobs=True).logprobs for name in names]
        contrasted = [run(fresh, name, penalty_alpha=0.6, top_k=3).token_ids for name in names]
    texts, images, sounds = map(list, zip(*(PROMPTS[name] for name in names), strict=True))
    for _ in range(2):
        results = model.generate(texts, images=images, audio=sounds, logprobs=True, **LENGTH)
        assert [result.logprobs for result in results] == alone
    assert all(result.timings.reused_tokens == len(result.prompt_token_ids) - 1 for result in results)
    results = model.generate(texts, images=images, audio=sounds, penalty_alpha=0.6, top_k=3, **LENGTH)
    assert [result.token_ids for result in results] == contrasted


def test_every_way_to_place_media_gives_the_published_prompt(made, model):
    image, samples = picture(1), sound(1)
    expected = made[0].run(f"<user>{IMAGE}{SOUND}fox<end><assistant>", [image], [samples], max_new_tokens=1)[0]
    parts = [{"type": "image"}, {"type": "audio"}, {"type": "text", "text": "fox"}]
    chats = [[{"role": "user", "content": content}] for content in (parts, "<|image_1|><|audio_1|>fox", "fox")]
    for prompt in ("fox", "<user><|image_1|><|audio_1|>fox<end><assistant>", *chats):
        assert model.generate(prompt, images=image, audio=samples, max_new_tokens=1).prompt_token_ids == expected


def test_a_chat_may_hold_a_sound_but_not_name_a_file(model, tmp_path):
    def chat(held):
        return [{"role": "user", "content": [{"type": "audio", "audio": held}, {"type": "text", "text": "fox"}]}]

    soundfile.write(path := tmp_path / "sound.wav", sound(1), 16000)
    held = model.generate(
        chat(f"data:audio/wav;base64,{b64encode(path.read_bytes()).decode()}"), logprobs=True, **LENGTH
    )
    assert held.logprobs == model.generate("fox", audio=path, logprobs=True, **LENGTH).logprobs
    with pytest.raises(InputError, match="not name it by a path"):
        model.generate(chat(str(path)))


def test_samples_with_any_kind_of_rate_are_one_sound(model):
    samples = sound(1)
    expected = model.generate("fox", audio=samples, logprobs=True, **LENGTH).logprobs
    for given in ((samples, 16e3), (samples, np.int64(16000)), samples.tolist()):
        assert model.generate("fox", audio=given, logprobs=True, **LENGTH).logprobs == expected


def test_run_finds_the_prompt_and_the_sound_wherever_they_are(made, model, tmp_path):
    def found(*flags, piped=None):
        results = ns_json("run", "-m", made[1], "-t", 1, "-n", 0, *flags, input=piped)["results"]
        return [result["prompt_token_ids"] for result in results]

    def expected(*texts, **images):
        return [model.generate(text, audio=wav, max_new_tokens=0, **images).prompt_token_ids for text in texts]

    soundfile.write(wav := tmp_path / "sound.wav", sound(1), 16000)
    picture(1).save(png := tmp_path / "image.png")
    assert found("--audio", wav, piped="fox\n") == expected("fox")
    assert found("--audio", "-", piped=wav.read_bytes()) == expected("Transcribe this audio.")
    assert found("--audio", "-", "-p", "fox", "-p", "dog", piped=wav.read_bytes()) == expected("fox", "dog")
    assert found("--audio", wav, "--image", png) == expected("", images=png)


def test_sound_features_are_those_of_transformers(model):
    for samples in (sound(1), sound(2, 0.025), np.zeros(999, np.float32)):
        expected = transformers.Phi4MultimodalFeatureExtractor()(samples, 16000)["audio_input_features"][0]
        np.testing.assert_allclose(filterbank.energies(samples, model.media.settings["audio"]), expected, atol=1e-3)


def test_crops_are_those_of_the_reference(model):
    settings = model.media.settings["image"]
    for width, height in [(48, 48), (200, 200), *np.random.default_rng(0).integers(30, 220, (40, 2)).tolist()]:
        image = picture(0, width, height)
        expected, _, size, count = multimodal.hd_inputs(image, multimodal.Phi.crops)
        pixels, _ = crops.padded(image, settings)
        grid = normalized(pixels, settings).reshape(size[0] // CROP, CROP, size[1] // CROP, CROP, 3).swapaxes(1, 2)
        found = [crops.overview(pixels, settings), *grid.reshape(-1, CROP, CROP, 3)]
        np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), rtol=0, atol=1e-4)
        assert crops.prepare([image], settings, {})[0].count == count


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ({"audio": np.zeros(100, np.float32)}, "too short"),
        ({"audio": np.zeros(16000 * 90, np.float32)}, "too long"),
        ({"audio": b"RIFF and nothing"}, "damaged"),
        ({"images": picture(0, 900, 3)}, "too long and narrow"),
    ],
)
def test_unusable_media_are_refused(model, media, message):
    with pytest.raises(InputError, match=message):
        model.generate("fox", **media)


def test_an_emphasis_that_would_overflow_is_refused(model):
    model.media.settings["audio"].values["preemphasis"] = 1e9
    with pytest.raises(nspeed.ModelFileError, match="preemphasis"):
        model.generate("fox", audio=sound(1))


def test_a_missing_adapter_is_named_and_a_wrong_one_refused(made, tmp_path, caplog):
    shutil.rmtree((folder := shutil.copytree(made[2], tmp_path / "bare")) / "speech-lora")
    bare = multimodal.Phi(made[0].modes | {"speech": made[0].modes[None]}, made[0].tokenizer)
    with nspeed.load(nspeed.convert_model(folder, tmp_path / "f32.gguf"), threads=1) as model:
        assert run(model, "sounds").token_ids == bare.run(*PROMPTS["sounds"], **LENGTH)[1]
    assert "no adapter in speech-lora/" in caplog.text
    (folder / "vision-lora" / "adapter_config.json").write_text('{"r": 4}')
    with pytest.raises(CheckpointError, match="no plain LoRA of rank 4"):
        nspeed.convert_model(folder, tmp_path / "wrong.gguf")

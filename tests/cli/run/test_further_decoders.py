"""Llama 3.2 Vision and Phi-4-multimodal go through every command and every kind of quantization."""

import json

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import nspeed
from nspeed.cli import bench, run
from nspeed.convert.verification.verify import verify
from nspeed.tools.bench import run as benchmarks
from support.models import multimodal
from support.models.checkpoints import TRAINING_TEXT
from support.models.vision import picture

LENGTH = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(scope="module", params=[multimodal.mllama, multimodal.phi4])
def made(request, tmp_path_factory):
    """The model, and its media as flags and as arguments."""
    request.param(folder := tmp_path_factory.mktemp("checkpoint"))
    picture(1).save(image := folder / "image.png")
    soundfile.write(sound := folder / "sound.wav", multimodal.sound(1), 22050)
    flags, media = ["--image", str(image)], {"images": image}
    if request.param is multimodal.phi4:
        flags, media = [*flags, "--audio", str(sound)], media | {"audio": sound}
    return nspeed.convert_model(folder, folder / "f32.gguf"), flags, media


def results(command, *arguments):
    outcome = CliRunner().invoke(command, [*map(str, arguments), "-t", "1", "--json"], catch_exceptions=False)
    return json.loads(outcome.stdout)["results"]


def test_run_gives_the_tokens_of_the_api(made):
    path, flags, media = made
    with nspeed.load(path, threads=1) as model:
        expected = model.generate("the fox", max_new_tokens=5, **media).token_ids
    assert results(run.command, "-m", path, "-p", "the fox", "-n", 5, *flags)[0]["token_ids"] == expected


def test_the_file_is_verified(made):
    assert (verification := verify(made[0], made[0].parent)).ok, verification.lines()
    assert any("Image logits" in line for line in verification.lines()) == ("audio" not in made[2])


def test_bench_decodes_with_the_decoder_that_the_media_need(made, monkeypatch):
    monkeypatch.setattr(benchmarks, "measure_limits", lambda threads: {})
    sizes = ["-p", 4, "-n", 2, "--depth", 3, "--num_beams", "1,2", "--num_iter", 1, "--num_warmup", 0, "--profile"]
    for row in results(bench.command, "-m", made[0], *sizes, *made[1]):
        assert row["media_tokens"] > 0
        assert any(step == "cross_attention" or "attn_qkv_b" in step for step in row["profile"]["decode"])


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"weight_dtype": "int8", "group_size": 32}, 0.1),
        ({"precision": "q8_0"}, 0.1),
        ({"weight_dtype": "int7", "group_size": 32, "method": "gptq"}, 0.2),
        pytest.param({"weight_dtype": "int7", "group_size": 32, "method": "best"}, 0.2, marks=pytest.mark.slow),
    ],
    ids=["int8", "q8_0", "gptq", "best"],
)
def test_a_quantized_model_stays_close(made, tmp_path, options, limit):
    path, _, media = made
    if "method" in options:
        (tmp_path / "text.txt").write_text(TRAINING_TEXT * 4)
        options = options | {"calib": tmp_path / "text.txt", "calib_iters": 2, "calib_len": 64}
    with nspeed.load(path, threads=1) as model:
        exact = model.generate("the fox", logprobs=True, **LENGTH, **media)
    with nspeed.load(nspeed.quantize_model(path, tmp_path / "small.gguf", threads=1, **options), threads=1) as model:
        forced = [*exact.prompt_token_ids, *exact.token_ids]
        scored = model.generate(forced, prompt_logprobs=True, max_new_tokens=0, **media).prompt_logprobs
    assert 1e-5 < np.abs(np.subtract(scored[-8:], exact.logprobs)).mean() < limit

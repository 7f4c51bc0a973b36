"""The two files that llama.cpp's converter makes of Qwen3-VL and Qwen3.5 see what transformers sees."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.conversion import edit_config, edited_tensors
from support.models import qwen_vl
from support.models.qwen_vl import IMAGE, TEXTS
from support.models.vision import picture

TEXT, IMAGES = f"the {IMAGE} fox{IMAGE}dog", [picture(1, 90, 47), picture(2, 17, 58)]
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
EDGE = 40  # An mmproj does not hold the budget of pixels.


def write(folder, model_type):
    # The converter gives the tower the text's epsilon, which transformers does not.
    text, images = {"rms_norm_eps": 0.01}, {"min_pixels": EDGE**2, "max_pixels": EDGE**2}
    tower = {} if "3_5" in model_type else {"deepstack_visual_indexes": [0, 1, 2]}  # As many as are published.
    original = qwen_vl.write(folder, model_type, text=text, tower=tower, images=images)
    if model_type == "qwen3_vl_moe":  # It reads the experts only as they are published.
        with edited_tensors(folder) as tensors:
            tensors |= {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    if "3_5" in model_type:
        edit_config(folder, full_attention_interval=2)
    return original


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_source):
    folders = {name: tmp_path_factory.mktemp("checkpoint") for name in TEXTS}
    made = {name: (folder, write(folder, name)) for name, folder in folders.items()}
    script = Path(__file__).with_name("run_converter.py")
    subprocess.run([sys.executable, script, llama_source, *folders.values()], check=True)
    return made


@pytest.mark.parametrize("name", TEXTS)
def test_its_mmproj_gives_transformers_answer_with_its_text_file_and_with_ours(converted, tmp_path, name):
    folder, original = converted[name]
    assert not (failure := folder / "failure.txt").exists(), failure.read_text()
    inputs = original.inputs(TEXT, IMAGES)
    tokens, logprobs = original.generate(inputs, **LENGTH)
    for path in (folder / "theirs.gguf", nspeed.convert_model(folder, tmp_path / "text.gguf", text_only=True)):
        options = {"mmproj": folder / "mmproj-theirs.gguf", "memory_dtype": "f32", "prompt_chunk": 7}
        with nspeed.load(path, threads=1, **options) as model:
            result = model.generate(TEXT, images=IMAGES, image_size=EDGE, logprobs=True, **LENGTH)
        assert (result.prompt_token_ids, result.token_ids) == (inputs["input_ids"][0].tolist(), tokens)
        np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)


def test_an_mmproj_with_other_mergers_is_refused(converted, tmp_path):
    qwen_vl.write(tmp_path, text={"num_hidden_layers": 2})
    path = nspeed.convert_model(tmp_path, tmp_path / "text.gguf", text_only=True)
    with pytest.raises(nspeed.ModelFileError, match="3 DeepStack layers, and the text model takes 2"):
        nspeed.load(path, threads=1, mmproj=converted["qwen3_vl"][0] / "mmproj-theirs.gguf")
